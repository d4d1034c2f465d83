"""Inputs for a packed graph, in which the windows of a run are concatenated instead of padded to one width.

cuBLAS selects its kernel, and so its summation order, by matrix shape. Every run therefore has the same token count
and first-token count, which keeps a window's fp16 result independent of the other windows.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring.wordpiece import TokenSequences

# Amortizes kernel launches, while activations stay at a few hundred MB at the size of BERT-base.
TOKENS_PER_RUN = 16_384
# After the last attention, only this many rows are computed.
WINDOWS_PER_RUN = 1_024
# The attention kernel's tile height. Shorter filler windows would only add tiles.
_FILLER_LENGTH = 128


def pack_windows(windows: TokenSequences, max_length: int) -> Iterator[tuple[slice, dict[str, NDArray[np.int32]]]]:
    """Yield each run's slice of `windows` and its inputs. `max_length` is the model's window size."""
    token_count, start = max(TOKENS_PER_RUN, max_length), 0
    while start < len(windows.offsets) - 1:
        offsets = windows.offsets[start : start + WINDOWS_PER_RUN + 1]
        offsets = offsets[: offsets.searchsorted(offsets[0] + token_count, "right")]
        ids = np.zeros(token_count, np.int32)
        ids[: offsets[-1] - offsets[0]] = windows.ids[offsets[0] : offsets[-1]]
        stop = start + len(offsets) - 1
        yield slice(start, stop), _build_inputs(ids, offsets - offsets[0], min(_FILLER_LENGTH, max_length))
        start = stop


def _build_inputs(
    ids: NDArray[np.int32], offsets: NDArray[np.int64], filler_length: int
) -> dict[str, NDArray[np.int32]]:
    """The ids after `offsets[-1]` form filler windows, whose outputs are not read."""
    first_tokens = np.zeros(WINDOWS_PER_RUN, np.int32)
    first_tokens[: len(offsets) - 1] = offsets[:-1]
    offsets = np.concatenate([offsets[:-1], np.arange(offsets[-1], len(ids), filler_length), [len(ids)]])
    lengths = np.diff(offsets)
    mask = np.arange(lengths.max()) < lengths[:, None]
    return {
        "input_ids": ids,
        "position_ids": (np.arange(len(ids)) - np.repeat(offsets[:-1], lengths)).astype(np.int32),
        "window_offsets": offsets.astype(np.int32),
        # PackedMultiHeadAttention's `token_offset`: each token's index in the padded layout, then the padding's.
        "padded_indices": np.r_[np.flatnonzero(mask), np.flatnonzero(~mask)].astype(np.int32).reshape(mask.shape),
        "first_token_indices": first_tokens,
    }
