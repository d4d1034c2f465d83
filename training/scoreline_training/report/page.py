"""Compute the contents of the training report, and render them with the template `page.html`."""

from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from scoreline.scoring.model import Model
from scoreline_schema.manifest import BagTokenizer, WordTokenizer
from scoreline_schema.string_array import StringArray
from scoreline_training.data.splits import Split
from scoreline_training.metrics import (
    compute_calibration_bins,
    compute_confusion_matrix,
    compute_mcnemar_p_value,
    compute_metrics,
    format_metric,
)
from scoreline_training.recipes import tfidf
from scoreline_training.report import charts
from scoreline_training.trainers.classifier import ClassifierTrainer
from scoreline_training.trainers.loop import TrainingRun
from scoreline_training.trainers.training_data import TrainingData
from scoreline_training.trainers.word_dataset import WordDataset
from scoreline_training.vectors.models import read_embeddings

REPORT_FILE = "report.html"

# Limits the training time of the baseline to seconds.
_MAX_BASELINE_ROWS = 100_000
_MAX_QUOTED_CHARACTERS = 600
# Of the `_MAP_CANDIDATE_COUNT` most frequent words, the embedding map shows the `_MAP_WORD_COUNT` most predictive and
# the `_MAP_WORD_COUNT` most frequent.
_MAP_CANDIDATE_COUNT, _MAP_WORD_COUNT = 2_000, 250
# The word-boundary prefixes of byte-level BPE and SentencePiece tokens.
_WORD_BOUNDARY_MARKERS = "Ġ▁"


def render_report(
    model: Model, data: TrainingData, probabilities: NDArray[np.float32], elapsed_seconds: float, mistake_count: int
) -> str:
    """Return the report as HTML. `probabilities` are the model's predictions for `data.held_out`."""
    manifest, label_indices = model.directory.manifest, data.held_out.label_indices
    assert manifest.training
    is_baseline = manifest.training.recipe == "tfidf"
    baseline_probabilities = probabilities if is_baseline else _train_baseline(data)
    is_correct = probabilities.argmax(axis=1) == label_indices
    is_baseline_correct = baseline_probabilities.argmax(axis=1) == label_indices
    only_model_correct = int((is_correct & ~is_baseline_correct).sum())
    only_baseline_correct = int((is_baseline_correct & ~is_correct).sum())
    bins = compute_calibration_bins(probabilities.max(axis=1), is_correct)
    bin_sizes, confidence_sums, correct_counts = bins[:, bins[0] > 0]
    tokenizer = manifest.tokenizer
    max_tokens = tokenizer.max_tokens if isinstance(tokenizer, WordTokenizer | BagTokenizer) else None
    label_counts = [
        np.bincount(part.label_indices, minlength=len(data.labels)) for part in (data.training, data.held_out)
    ]
    template = (files(__package__) / "page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(
        manifest=manifest,
        format_metric=format_metric,
        elapsed_seconds=elapsed_seconds,
        device=data.run.device.type,
        metrics=compute_metrics(probabilities, label_indices),
        baseline_metrics=None if is_baseline else compute_metrics(baseline_probabilities, label_indices),
        baseline_row_count=min(len(data.split.training), _MAX_BASELINE_ROWS),
        only_model_correct=only_model_correct,
        only_baseline_correct=only_baseline_correct,
        p_value=compute_mcnemar_p_value(only_model_correct, only_baseline_correct),
        class_balance=list(zip(data.labels, *label_counts, np.add(*label_counts) / np.sum(label_counts), strict=True)),
        length_histogram=charts.render_length_histogram(data.labelled.lengths, max_tokens),
        max_tokens=max_tokens,
        truncated_fraction=float((data.labelled.lengths > (max_tokens or np.inf)).mean()),
        stage_charts=_render_stage_charts(data.run),
        confusion_matrix=compute_confusion_matrix(probabilities, label_indices)[:, :-1].tolist(),
        reliability_diagram=charts.render_reliability_diagram(confidence_sums / bin_sizes, correct_counts / bin_sizes),
        mistakes=_find_confident_mistakes(data, probabilities, mistake_count),
        embedding_map=_render_embedding_map(model),
        series_color_count=charts.SERIES_COLOR_COUNT,
    )


def _train_baseline(data: TrainingData) -> NDArray[np.float32]:
    """Train the `tfidf` recipe on the same split, and return its probabilities for the held-out rows."""
    training_rows = np.random.default_rng(0).permutation(data.split.training)[:_MAX_BASELINE_ROWS]
    baseline_data = replace(
        data,
        split=Split(training_rows, data.split.held_out),
        synthetic=data.synthetic[:0],
        run=TrainingRun(data.run.device, data.run.seed, quiet=True),
    )
    settings = tfidf.Settings(min_freq=1)
    dataset = WordDataset(baseline_data, settings)
    network = tfidf.Network(dataset.compute_document_frequencies(), settings, dataset.label_count)
    return ClassifierTrainer(network, settings, dataset).train_network("").calibrate_network()[1]


def _render_stage_charts(run: TrainingRun) -> dict[str, tuple[Markup, Markup]]:
    """Return the loss chart and the accuracy chart of each training stage that has validation metrics."""

    def render_chart(stage: str, metric: str, y_format: str) -> Markup:
        keys = {f"training {metric}": metric, f"held-out {metric}": f"held_out_{metric}"}
        series = {name: [epoch[key] for epoch in run.history[stage]] for name, key in keys.items()}
        return charts.render_epoch_curves(f"{stage}: {metric}", series, y_format)

    return {
        stage: (render_chart(stage, "loss", ".2f"), render_chart(stage, "accuracy", ".1%"))
        for stage, epochs in run.history.items()
        if "held_out_loss" in epochs[0]
    }


def _find_confident_mistakes(
    data: TrainingData, probabilities: NDArray[np.float32], count: int
) -> list[dict[str, Any]]:
    """Return the `count` misclassified held-out reviews with the highest confidence."""
    label_indices, predictions = data.held_out.label_indices, probabilities.argmax(axis=1)
    wrong_rows = np.flatnonzero(predictions != label_indices)
    top_rows = wrong_rows[np.argsort(-probabilities[wrong_rows, predictions[wrong_rows]], kind="stable")[:count]]
    source_rows = data.labelled_indices[data.split.held_out[top_rows]]
    return [
        {
            "row": source_row + 1,
            "text": text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:_MAX_QUOTED_CHARACTERS]}…",
            "label": data.labels[label_indices[row]],
            "prediction": data.labels[predictions[row]],
            "probability": probabilities[row, predictions[row]],
        }
        for row, source_row, text in zip(
            top_rows, source_rows, data.texts[0].take(source_rows).decode_texts(), strict=True
        )
    ]


def _render_embedding_map(model: Model) -> Markup | None:
    """Plot the first two principal components, colouring the most predictive words by the label that they favour."""
    if (vectors := read_embeddings(model.directory)) is None:
        return None
    is_word = [token.strip(_WORD_BOUNDARY_MARKERS).isalpha() and not token.startswith("xx") for token in vectors.words]
    rows = np.flatnonzero(is_word)[:_MAP_CANDIDATE_COUNT]
    words = [vectors.words[row].strip(_WORD_BOUNDARY_MARKERS) for row in rows]
    if len(rows) < 3:
        return None
    probabilities = model.score_texts(StringArray.from_bytes([word.encode() for word in words])).probabilities
    mean_probabilities = np.nan_to_num(probabilities).sum(axis=0) / max(np.isfinite(probabilities[:, 0]).sum(), 1)
    deviations = np.nan_to_num(probabilities - mean_probabilities)
    most_predictive = np.argsort(-deviations, axis=0, kind="stable").ravel()[:_MAP_WORD_COUNT]
    selected = np.array(list(dict.fromkeys([*most_predictive.tolist(), *range(min(_MAP_WORD_COUNT, len(words)))])))
    centered = vectors.table[rows[selected]] - vectors.table[rows[selected]].mean(axis=0)
    coordinates = np.linalg.svd(centered, full_matrices=False)[0][:, :2]
    label_indices = [int(deviations[index].argmax()) if index in most_predictive else None for index in selected]
    return charts.render_embedding_map([words[index] for index in selected], coordinates, label_indices)
