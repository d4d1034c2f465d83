"""Evaluate and compare models on labelled reviews, using the same scoring code as the workers."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from scoreline.errors import InputError
from scoreline.files.columns import format_names
from scoreline.scoring.model import Model
from scoreline.scoring.scores import Scores
from scoreline_schema.manifest import Manifest
from scoreline_schema.string_array import StringArray
from scoreline_training.data.examples import Examples
from scoreline_training.metrics import compute_mcnemar_p_value, compute_metrics, predict_label_indices

_SIGNIFICANCE_LEVEL = 0.05
_MAX_QUOTED_CHARACTERS = 200
_TARGET_CHUNK_SECONDS = 5


@dataclass(frozen=True, slots=True, eq=False)
class Evaluation:
    """One model's metrics, and its predictions for the labelled rows."""

    metrics: dict[str, Any]
    predicted_labels: NDArray[np.str_]  # "rejected" for a rejection
    is_correct: NDArray[np.bool_]
    confidence: NDArray[np.float32]


def score_in_chunks(model: Model, texts: StringArray, cache_directory: Path | None = None) -> Scores:
    """Score `texts` with a progress bar. Each chunk's probabilities are cached in `cache_directory`, if it is set."""
    scores = Scores.create_empty(len(texts), len(model.directory.manifest.labels))
    chunk_size = max(
        int(_TARGET_CHUNK_SECONDS * model.directory.manifest.bytes_per_second * len(texts) / (len(texts.data) + 1)), 16
    )
    name = model.directory.manifest.name
    with tqdm(desc=name, total=len(texts), leave=False, unit=" reviews", delay=1, disable=None) as progress_bar:
        for start in range(0, len(texts), chunk_size):
            chunk = texts.slice(start, start + chunk_size)
            cache_path = cache_directory and cache_directory / f"{start}.npy"
            if cache_path and cache_path.exists():
                scores.probabilities[start : start + chunk_size] = np.load(cache_path)
            else:
                scores.assign_rows(start, model.score_texts(chunk))
                if cache_path:
                    cache_path.parent.mkdir(parents=True, exist_ok=True)
                    temporary_path = cache_path.with_name("partial.npy")
                    np.save(temporary_path, scores.probabilities[start : start + chunk_size])
                    temporary_path.replace(cache_path)
            progress_bar.update(len(chunk))
    return scores


def map_labels_to_columns(manifest: Manifest, examples: Examples) -> NDArray[np.int64]:
    """Return the column of the model's probabilities for each of `examples.labels`. Matching ignores case."""
    model_labels = [label.lower() for label in manifest.labels]
    if unknown_labels := [label for label in examples.labels if label.lower() not in model_labels]:
        raise InputError(
            f"{examples.name} has labels that the model lacks: {format_names(unknown_labels)}. {manifest.name} has "
            f"{format_names(manifest.labels)}.\nChoose another column with --label-column or --rating-column."
        )
    return np.array([model_labels.index(label.lower()) for label in examples.labels])


def evaluate_model(model: Model, examples: Examples) -> Evaluation:
    manifest, rows = model.directory.manifest, np.flatnonzero(examples.label_indices >= 0)
    label_indices = map_labels_to_columns(manifest, examples)[examples.label_indices[rows]]
    texts = examples.texts if len(rows) == len(examples.texts) else examples.texts.take(rows)
    start_time = time.perf_counter()
    scores = score_in_chunks(model, texts)
    elapsed_seconds = time.perf_counter() - start_time
    reasons = (
        examples.rejections.get(int(rows[row]), rejection).reason.value for row, rejection in scores.rejections.items()
    )
    metrics = {
        "model": manifest.name,
        "model_id": model.directory.id,
        "data": examples.name,
        **compute_metrics(scores.probabilities, label_indices),
        "reviews_per_second": len(rows) / elapsed_seconds,
        "truncated": int(scores.truncated.sum()),
        "rejections": dict(Counter(reasons)),
        "unlabelled": len(examples.texts) - len(rows),
    }
    predicted_indices = predict_label_indices(scores.probabilities)
    predicted_labels = np.array([*manifest.labels, "rejected"])[predicted_indices]
    return Evaluation(
        metrics, predicted_labels, predicted_indices == label_indices, np.nan_to_num(scores.probabilities).max(axis=1)
    )


def compare_models(
    evaluations: Sequence[Evaluation], examples: Examples, disagreement_count: int
) -> list[dict[str, Any]]:
    """Compare each pair of models, and list the `disagreement_count` most confident disagreements of each pair."""
    rows, comparisons = np.flatnonzero(examples.label_indices >= 0), []
    for first, second in combinations(evaluations, 2):
        only_correct_counts = (
            int((first.is_correct & ~second.is_correct).sum()),
            int((second.is_correct & ~first.is_correct).sum()),
        )
        p_value = compute_mcnemar_p_value(*only_correct_counts)
        disagreeing_rows = np.flatnonzero(
            np.char.lower(first.predicted_labels) != np.char.lower(second.predicted_labels)
        )
        min_confidences = np.minimum(first.confidence, second.confidence)[disagreeing_rows]
        top_rows = disagreeing_rows[np.argsort(-min_confidences, kind="stable")[:disagreement_count]]
        disagreements = [
            {
                "row": int(rows[row]) + 1,
                "text": text.decode()[:_MAX_QUOTED_CHARACTERS],
                "label": examples.labels[examples.label_indices[rows[row]]],
                "given": [str(evaluation.predicted_labels[row]) for evaluation in (first, second)],
                "probabilities": [float(evaluation.confidence[row]) for evaluation in (first, second)],
            }
            for row, text in zip(top_rows, examples.texts.take(rows[top_rows]).tolist(), strict=True)
        ]
        comparisons.append(
            {
                "models": [first.metrics["model"], second.metrics["model"]],
                "disagree": len(disagreeing_rows),
                "only_right": list(only_correct_counts),
                "p_value": p_value,
                "significant": p_value < _SIGNIFICANCE_LEVEL,
                "disagreements": disagreements,
            }
        )
    return comparisons
