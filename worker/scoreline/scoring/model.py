"""A loaded model, verified against the samples in its manifest."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import DeviceError, ModelError
from scoreline.scoring.cascade import CascadeModel, ScoreFunction
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.onnx_model import OnnxModel, format_error_line, get_graph_device
from scoreline.scoring.scores import Scores
from scoreline_schema.manifest import Manifest
from scoreline_schema.review import Reviews
from scoreline_schema.string_array import StringArray

# Absolute tolerance against the manifest's sample probabilities, which were computed on a CPU.
TOLERANCE = {"cpu": 1e-5, "cuda": 1e-3}
# A CPU runs most of an fp16 graph in fp32, and a GPU does not.
_FP16_TOLERANCE = 1e-2

# Texts are scored in chunks whose tokens fit the CPU cache, which also bounds memory use.
_CHUNK_BYTES = 1 << 19
_CHUNK_TEXT_COUNT = 4_096
# On CUDA, chunks are this many times larger, so that few inference calls are partly filled.
_CUDA_CHUNK_SCALE = 4
# While one chunk is tokenized, a second runs on the GPU and a third is queued.
_CUDA_CONCURRENT_CHUNKS = 3


class Model:
    """Thread-safe. Create it after any fork, because an onnxruntime session does not survive one."""

    def __init__(
        self, directory: ModelDirectory, device: str = "cpu", thread_count: int = 1, *, verify_samples: bool = True
    ) -> None:
        self.directory = directory
        self._stages = _load_stages(directory.path, directory.manifest, device, thread_count)
        self._score_chunk = self._stages[0][1]
        leaf_manifests = [manifest for manifest, _ in self._stages if not manifest.cascade]
        self.device = (
            "cuda" if any(get_graph_device(manifest, device) == "cuda" for manifest in leaf_manifests) else "cpu"
        )
        precisions = {manifest.precision for manifest in leaf_manifests}
        self.device_warning = (
            f"The model {directory.manifest.name} is int8, which runs on the CPU, so the GPU is not used. "
            "Import or train it again with --precision fp16."
            if device == "cuda" and "int8" in precisions
            else None
        )
        self._tolerance = _FP16_TOLERANCE if self.device == "cuda" and "fp16" in precisions else TOLERANCE[self.device]
        if verify_samples:
            self.check_samples()

    def check_samples(self) -> None:
        """Raise `ModelError` unless the manifest's samples score within tolerance of their stored probabilities."""
        for manifest, score_texts in self._stages:
            try:
                scores = score_texts(StringArray.from_bytes([sample.text.encode() for sample in manifest.samples]))
            except DeviceError:
                raise
            except Exception as error:
                raise ModelError(
                    f"The model in {self.directory.path} fails on its own samples: {format_error_line(error)}"
                ) from error
            for sample, row in zip(manifest.samples, scores.probabilities, strict=True):
                if not np.allclose(row, sample.probabilities or np.nan, 0, self._tolerance, equal_nan=True):
                    raise ModelError(
                        f"The model in {self.directory.path} gives {row.tolist()} for its sample {sample.text[:40]!r}, "
                        f"but its manifest says {sample.probabilities}. "
                        "Copy the model again, or train or import it on this machine."
                    )

    def score_reviews(self, reviews: Reviews) -> Scores:
        """Inference errors propagate unchanged, so that the caller can isolate the review that caused them."""
        scores = self.score_texts(reviews.build_input_texts())
        if reviews.encoded_rejections.data.size:
            rejections = reviews.decode_rejections()
            scores.rejections.update(rejections)
            scores.probabilities[list(rejections)] = np.nan
            scores.truncated[list(rejections)] = False
        return scores

    def score_texts(self, texts: StringArray) -> Scores:
        scale = _CUDA_CHUNK_SCALE if self.device == "cuda" else 1
        if 0 < len(texts) <= scale * _CHUNK_TEXT_COUNT and len(texts.data) <= scale * _CHUNK_BYTES:
            return self._score_chunk(texts)
        scores = Scores.create_empty(len(texts), len(self.directory.manifest.labels))

        def score_chunk(indexed_chunk: tuple[int, StringArray]) -> None:
            start, chunk = indexed_chunk
            scores.assign_rows(start, self._score_chunk(chunk))

        if self.device == "cuda":
            with ThreadPoolExecutor(_CUDA_CONCURRENT_CHUNKS) as pool:
                list(pool.map(score_chunk, split_into_chunks(texts, scale)))
        else:
            list(map(score_chunk, split_into_chunks(texts)))
        return scores


def split_into_chunks(texts: StringArray, scale: int = 1) -> Iterator[tuple[int, StringArray]]:
    """Yield `(start, chunk)` for consecutive chunks that are bounded in bytes and in text count."""
    offsets: NDArray[np.int64] = texts.offsets
    start = 0
    while start < len(texts):
        stop = int(offsets.searchsorted(offsets[start] + scale * _CHUNK_BYTES))
        stop = min(stop, start + scale * _CHUNK_TEXT_COUNT, len(texts))
        yield start, texts.slice(start, stop)
        start = stop


def _load_stages(
    path: Path, manifest: Manifest, device: str, thread_count: int
) -> list[tuple[Manifest, ScoreFunction]]:
    """Return the manifest and score function of the model, followed by those of its cascade stages."""
    if cascade := manifest.cascade:
        fast, slow = (
            _load_stages(path, stage_manifest, device, thread_count) for stage_manifest in (cascade.fast, cascade.slow)
        )
        return [(manifest, CascadeModel(cascade, manifest.labels, fast[0][1], slow[0][1]).score_texts), *fast, *slow]
    return [(manifest, OnnxModel(path, manifest, device, thread_count).score_texts)]
