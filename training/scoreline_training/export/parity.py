"""Check an exported model against its PyTorch network, on text lengths and batch sizes that the export did not use."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import ModelError
from scoreline.scoring.device import select_device
from scoreline.scoring.model import TOLERANCE, Model
from scoreline_schema.string_array import StringArray

_BATCH_SIZES = (64, 7, 2, 1)
# By precision, the tolerances for the maximum and the mean absolute difference from PyTorch's probabilities.
_TOLERANCES = {"fp32": (1e-4, 1e-5), "fp16": (0.03, 0.005), "int8": (0.5, 0.04)}
# The check uses as much text as the model scores in this time. The minimum is long enough to need several windows.
_BUDGET_SECONDS, _MIN_BUDGET_BYTES, _MAX_BUDGET_BYTES = 0.3, 3_000, 100_000


type ReferenceFunction = Callable[[StringArray], NDArray[np.float32]]


def check_parity(model: Model, predict_reference: ReferenceFunction, texts: StringArray) -> None:
    """`model` runs on the CPU. An fp16 model computes differently on CUDA, so it is also checked there if possible."""
    _check_on_device(model, predict_reference, texts)
    if model.directory.manifest.precision == "fp16" and select_device("auto").device == "cuda":
        _check_on_device(Model(model.directory, "cuda"), predict_reference, texts)


def _check_on_device(model: Model, predict_reference: ReferenceFunction, texts: StringArray) -> None:
    manifest = model.directory.manifest
    byte_budget = int(np.clip(manifest.bytes_per_second * _BUDGET_SECONDS, _MIN_BUDGET_BYTES, _MAX_BUDGET_BYTES))
    text_count = min(len(texts), max(_BATCH_SIZES), int(texts.offsets.searchsorted(byte_budget)))
    reviews = [text[:byte_budget].decode(errors="ignore") for text in texts.slice(0, text_count).tolist()]
    prefixes = [text[:length] for text in reviews[:4] for length in (1, 9, 60, 61, 400)]
    long_text = (" ".join(reviews) + " ") * (byte_budget // sum(map(len, reviews), 1) + 1)
    probe_texts = StringArray.from_bytes([text.encode() for text in (*reviews, *prefixes, long_text[:byte_budget])])

    def score_in_batches(batch_size: int) -> NDArray[np.float32]:
        batches = (probe_texts.slice(start, start + batch_size) for start in range(0, len(probe_texts), batch_size))
        try:
            return np.concatenate([model.score_texts(batch).probabilities for batch in batches])
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise ModelError(f"The exported model fails at batch size {batch_size}: {error}") from error

    probabilities = score_in_batches(_BATCH_SIZES[0])
    is_scored = ~np.isnan(probabilities[:, 0])
    if is_scored[:text_count].mean() < 0.5:
        rejected_count = np.count_nonzero(~is_scored[:text_count])
        raise ModelError(
            f"The exported model rejects {rejected_count} of {text_count} sample reviews. Check their language."
        )
    differences = np.abs(probabilities - predict_reference(probe_texts))[is_scored]
    max_tolerance, mean_tolerance = _TOLERANCES[manifest.precision]
    if differences.size and not (differences.max() <= max_tolerance and differences.mean() <= mean_tolerance):
        advice = "" if manifest.precision == "fp32" else " Try --precision fp32."
        raise ModelError(
            f"The exported model differs from the trained one by up to {differences.max():.2g}, and by "
            f"{differences.mean():.2g} on average. The {manifest.precision} tolerances are {max_tolerance:g} and "
            f"{mean_tolerance:g}.{advice}"
        )
    for batch_size in _BATCH_SIZES[1:]:
        difference = np.abs(score_in_batches(batch_size) - probabilities)[is_scored].max(initial=0)
        if not difference <= TOLERANCE[model.device]:
            raise ModelError(
                f"The exported model's probabilities differ by {difference:.2g} between batch sizes "
                f"{_BATCH_SIZES[0]} and {batch_size} on {model.device}."
            )
