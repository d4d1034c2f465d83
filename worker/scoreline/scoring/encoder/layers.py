"""Score windows of token ids with the int8 encoder, on one or more threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, repeat
from pathlib import Path

import numpy as np

from scoreline.scoring.encoder.forward import ClassifierFunction, ForwardPass, Windows
from scoreline.scoring.encoder.matmul import FloatArray
from scoreline.scoring.encoder.weights import EncoderWeights
from scoreline_schema.manifest import Encoder

# Tokens per forward pass. A larger pass shares more embedding projections between repeated words, but uses more memory.
_TOKENS_PER_PASS = 3_000


class Int8Encoder:
    """Thread-safe."""

    def __init__(self, directory: Path, settings: Encoder, window_size: int, thread_count: int) -> None:
        self._weights = EncoderWeights.from_directory(directory, settings, window_size)
        self._thread_count = thread_count
        self._idle_passes = list[ForwardPass]()  # reused: new buffers cost a page fault per 4 KB

    def score_windows(self, windows: Windows, classify: ClassifierFunction) -> FloatArray:
        """Score `windows` in chunks of similar token counts. The chunk count is a multiple of the thread count."""
        ends = np.cumsum([len(window) for window in windows])
        chunk_count = -(-int(ends[-1]) // (_TOKENS_PER_PASS * self._thread_count)) * self._thread_count
        boundaries = np.unique([0, *ends.searchsorted(ends[-1] * np.arange(1, chunk_count + 1) // chunk_count) + 1])
        chunks = [windows[start:stop] for start, stop in pairwise(boundaries)]
        with ThreadPoolExecutor(self._thread_count) as pool:
            map_chunks = pool.map if min(self._thread_count, len(chunks)) > 1 else map
            return np.concatenate(list(map_chunks(self._score_chunk, chunks, repeat(classify))))

    def _score_chunk(self, windows: Windows, classify: ClassifierFunction) -> FloatArray:
        try:
            forward_pass = self._idle_passes.pop()
        except IndexError:
            forward_pass = ForwardPass(self._weights, _TOKENS_PER_PASS + len(self._weights.position_embeddings))
        probabilities = forward_pass.score_windows(windows, classify)
        self._idle_passes.append(forward_pass)
        return probabilities
