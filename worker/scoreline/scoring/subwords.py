"""Score text with a transformer: encode it into windows, group the windows into runs, and average their outputs."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring.packing import pack_windows
from scoreline.scoring.scores import (
    InferenceFunction,
    Scores,
    TokenizedBatch,
    compute_log_probabilities,
    compute_softmax,
)
from scoreline.scoring.subword_encoder import SubwordEncoder
from scoreline.scoring.vocabulary import NO_KNOWN_WORD
from scoreline.scoring.wordpiece import TokenSequences
from scoreline_schema.string_array import StringArray

if TYPE_CHECKING:  # imports the int8 kernels, which a pure ONNX model does not need
    from scoreline.scoring.encoder.layers import Int8Encoder

FIRST_TOKENS_INPUT = "first_tokens"

# "padded": a window's width depends only on its own length, since int8 quantization amplifies rounding differences.
# "fixed": the same, with a fixed row count for each width, since cuBLAS selects its fp16 kernels by shape.
# "packed": no padding, for a graph that takes the inputs of `pack_windows`.
Batching = Literal["padded", "fixed", "packed"]

# A transformer's activations are wider than a word model's, so its token budget is divided by this.
_BUDGET_DIVISOR = 4
# Padded widths are multiples of these. "fixed" batching fills every call to the budget, so it uses fewer widths.
_WIDTH_MULTIPLE, _FIXED_WIDTH_MULTIPLE = 4, 64


class SubwordLayout:
    """Inputs are `input_ids` and `attention_mask`, both int64 [windows, tokens] and right-padded.

    With `int8_encoder`, the graph is only the classification head, and takes `first_tokens`, float32 [windows, width].
    """

    def __init__(
        self, encoder: SubwordEncoder, int8_encoder: Int8Encoder | None = None, batching: Batching = "padded"
    ) -> None:
        self.settings = encoder.settings
        self._encoder = encoder
        self._int8_encoder = int8_encoder
        self._batching = batching

    def fill_scores(self, batch: TokenizedBatch, run_inference: InferenceFunction, scores: Scores) -> None:
        """A review's log probabilities are the mean of its windows'."""
        windows, window_counts = self._encoder.encode_windows(batch.texts, scores.rejections)
        for row in np.flatnonzero(window_counts == 0).tolist():
            scores.rejections.setdefault(row, NO_KNOWN_WORD)
        if len(rows := np.flatnonzero(window_counts)):
            outputs = np.empty((window_counts.sum(), scores.probabilities.shape[1]), np.float32)
            self._score_windows(windows, run_inference, batch.token_budget // _BUDGET_DIVISOR, outputs)
            sums = np.add.reduceat(compute_log_probabilities(outputs), (window_counts.cumsum() - window_counts)[rows])
            scores.probabilities[rows] = compute_softmax(sums / window_counts[rows, None])

    def encode_single_text(self, text: bytes) -> list[NDArray[np.int32]]:
        """Return the windows of one text. The list is empty if the text is unreadable."""
        return self._encoder.encode_windows(StringArray.from_bytes([text]))[0].tolist()

    def pad_windows(self, windows: Sequence[NDArray[np.int32]], width: int) -> dict[str, NDArray[np.int64]]:
        mask = np.arange(width) < np.array([len(window) for window in windows])[:, None]
        ids = np.full(mask.shape, self.settings.pad, np.int64)
        ids[mask] = np.concatenate(windows)
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}

    def _score_windows(
        self, windows: TokenSequences, run_inference: InferenceFunction, token_budget: int, outputs: NDArray[np.float32]
    ) -> None:
        if self._int8_encoder:
            outputs[:] = self._int8_encoder.score_windows(
                windows.tolist(), lambda first_states: run_inference({FIRST_TOKENS_INPUT: first_states})
            )
        elif self._batching == "packed":
            for rows, inputs in pack_windows(windows, self.settings.window):
                outputs[rows] = run_inference(inputs)[: rows.stop - rows.start]
        else:
            arrays = windows.tolist()
            for group, row_count, width in self._group_by_width(windows.lengths, token_budget):
                padded_inputs = self.pad_windows([arrays[index] for index in np.resize(group, row_count)], width)
                outputs[group] = run_inference(padded_inputs)[: len(group)]

    def _group_by_width(
        self, lengths: NDArray[np.int64], token_budget: int
    ) -> Iterator[tuple[NDArray[np.int64], int, int]]:
        """Yield each run's window indices, row count and width."""
        is_fixed = self._batching == "fixed"
        multiple = _FIXED_WIDTH_MULTIPLE if is_fixed else _WIDTH_MULTIPLE
        widths = np.minimum(-(-lengths // multiple) * multiple, self.settings.window)
        for width in np.unique(widths).tolist():
            indices, row_count = np.flatnonzero(widths == width), max(token_budget // width, 1)
            for start in range(0, len(indices), row_count):
                group = indices[start : start + row_count]
                yield group, row_count if is_fixed else len(group), width
