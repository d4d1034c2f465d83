"""Classification and calibration metrics."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CALIBRATION_BIN_COUNT = 10
_PERCENTAGE_METRICS = ("accuracy", "macro_f1", "share")
# Clipping keeps the log loss finite when the true label has probability 0.
_MIN_PROBABILITY = 1e-7


def compute_metrics(probabilities: NDArray[np.floating], label_indices: NDArray[np.int64]) -> dict[str, float]:
    """A row of NaN is a rejection. It counts as incorrect, and is excluded from log loss and calibration error."""
    is_scored = ~np.isnan(probabilities[:, 0])
    is_correct = is_scored & (probabilities.argmax(axis=1) == label_indices)
    metrics = {
        "reviews": len(label_indices),
        "rejected": int((~is_scored).sum()),
        "accuracy": float(is_correct.mean()),
        "balanced_accuracy": float(
            np.mean([is_correct[label_indices == label_index].mean() for label_index in np.unique(label_indices)])
        ),
        "macro_f1": _compute_macro_f1(compute_confusion_matrix(probabilities, label_indices)),
    }
    if is_scored.any():
        true_label_probabilities = probabilities[is_scored, label_indices[is_scored]].clip(_MIN_PROBABILITY)
        metrics["log_loss"] = float(-np.log(true_label_probabilities, dtype=np.float64).mean())
        metrics["calibration_error"] = compute_calibration_error(
            probabilities[is_scored].max(axis=1), is_correct[is_scored]
        )
    return metrics


def compute_calibration_error(confidence: NDArray[np.floating], is_correct: NDArray[np.bool_]) -> float:
    """Return the expected calibration error (ECE), over `_CALIBRATION_BIN_COUNT` equal-width confidence bins."""
    _, confidence_sums, correct_counts = compute_calibration_bins(confidence, is_correct)
    return float(np.abs(confidence_sums - correct_counts).sum() / len(is_correct))


def compute_calibration_bins(confidence: NDArray[np.floating], is_correct: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return three arrays with one entry per bin: row count, sum of confidence, and correct prediction count."""
    bins = np.minimum((confidence * _CALIBRATION_BIN_COUNT).astype(np.int64), _CALIBRATION_BIN_COUNT - 1)
    return np.array(
        [np.bincount(bins, weights, _CALIBRATION_BIN_COUNT) for weights in (None, confidence, is_correct)], np.float64
    )


def predict_label_indices(probabilities: NDArray[np.floating]) -> NDArray[np.int64]:
    """Return each row's predicted label index, or `label_count` for a rejection."""
    return np.asarray(np.where(np.isnan(probabilities[:, 0]), probabilities.shape[1], probabilities.argmax(axis=1)))


def compute_confusion_matrix(
    probabilities: NDArray[np.floating], label_indices: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Rows are true labels and columns are predicted labels. An extra last column counts rejections."""
    label_count = probabilities.shape[1]
    cells = np.bincount(
        label_indices * (label_count + 1) + predict_label_indices(probabilities),
        minlength=label_count * (label_count + 1),
    )
    return cells.reshape(label_count, label_count + 1)


def compute_mcnemar_p_value(only_first_correct: int, only_second_correct: int) -> float:
    """Return the two-sided p-value of McNemar's exact test, given the counts of the discordant predictions."""
    discordant_count = only_first_correct + only_second_correct
    successes = np.arange(1, min(only_first_correct, only_second_correct) + 1)
    log_binomials = np.concatenate([[0.0], np.log((discordant_count - successes + 1) / successes).cumsum()])
    return min(2 * float(np.exp(log_binomials - discordant_count * math.log(2)).sum()), 1.0)


def _compute_macro_f1(confusion_matrix: NDArray[np.int64]) -> float:
    """Average F1 over the labels that occur as a true or a predicted label."""
    denominators = confusion_matrix.sum(axis=1) + confusion_matrix.sum(axis=0)[:-1]
    return float(np.mean(2 * confusion_matrix.diagonal()[denominators > 0] / denominators[denominators > 0]))


def format_metric(name: str, value: Any) -> str:
    """Format a metric for display. `name` determines whether it is a percentage."""
    if isinstance(value, Mapping):
        return ", ".join(f"{count:,} {reason}" for reason, count in value.items()) or "none"
    if isinstance(value, str):
        return value
    if any(word in name for word in _PERCENTAGE_METRICS):
        return f"{value:.2%}"
    return f"{value:,.0f}" if value % 1 == 0 or value >= 100 else f"{value:.4f}"
