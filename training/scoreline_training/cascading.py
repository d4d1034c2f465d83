"""Build a cascade: fit the margin threshold below which the slow model runs, and the blend of the two outputs."""

import shutil
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from scoreline.errors import InputError
from scoreline.files.columns import format_names
from scoreline.scoring.cascade import CascadeModel
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.scores import Scores, compute_log_probabilities, compute_logit_margin
from scoreline_schema.manifest import Cascade, Manifest, PackedGraph, SubwordTokenizer, Training
from scoreline_training.data.examples import Examples
from scoreline_training.evaluate import map_labels_to_columns, score_in_chunks
from scoreline_training.export.model_writer import (
    amend_manifest,
    build_draft_manifest,
    finalize_model,
    stage_output_directory,
)
from scoreline_training.metrics import compute_metrics
from scoreline_training.trainers.calibration import fit_calibration

# The minimum number of low-margin reviews to fit the blend on.
_MIN_BLEND_ROWS = 10
# Data leakage is assumed if the fast model makes `_LEAKAGE_ERROR_RATIO` times fewer errors than its validation
# accuracy predicts. The check applies only if at least `_MIN_EXPECTED_ERRORS` errors are expected.
_LEAKAGE_ERROR_RATIO, _MIN_EXPECTED_ERRORS = 10, 20


def build_cascade(
    fast: Model, slow: Model, examples: Examples, slow_fraction: float, output_directory: Path, name: str
) -> ModelDirectory:
    fast_manifest, slow_manifest = fast.directory.manifest, slow.directory.manifest
    if set(fast_manifest.labels) != set(slow_manifest.labels):
        raise InputError(
            f"The models' labels differ: FAST has {format_names(fast_manifest.labels)}, and SLOW has "
            f"{format_names(slow_manifest.labels)}."
        )
    rows = np.flatnonzero(examples.label_indices >= 0)
    texts = examples.texts.take(rows)
    label_indices = map_labels_to_columns(fast_manifest, examples)[examples.label_indices[rows]]
    fast_scores = score_in_chunks(fast, texts)
    _check_data_leakage(fast_manifest, compute_metrics(fast_scores.probabilities, label_indices), examples.name)
    margins = compute_logit_margin(fast_scores.probabilities)
    threshold = float(np.nanquantile(margins, slow_fraction)) if np.isfinite(margins).any() else 0.0
    low_margin_rows = np.flatnonzero(margins < threshold)
    slow_scores = score_in_chunks(slow, texts.take(low_margin_rows))
    is_scored = ~np.isnan(slow_scores.probabilities[:, 0])
    if is_scored.sum() < _MIN_BLEND_ROWS:
        raise InputError(
            f"The slow model would score {is_scored.sum()} reviews at --share {slow_fraction:g}, but fitting the "
            f"blend needs at least {_MIN_BLEND_ROWS}. Add reviews, or raise --share."
        )
    columns = [slow_manifest.labels.index(label) for label in fast_manifest.labels]
    model_probabilities = fast_scores.probabilities[low_margin_rows], slow_scores.probabilities[:, columns]
    blend = fit_calibration(
        [
            torch.from_numpy(compute_log_probabilities(probabilities[is_scored]))
            for probabilities in model_probabilities
        ],
        label_indices[low_margin_rows[is_scored]],
        expected_gain=0.5,
    )

    with stage_output_directory(output_directory) as staging_directory:
        cascade = Cascade(
            fast=_copy_model_files(fast.directory, staging_directory, "fast"),
            slow=_copy_model_files(slow.directory, staging_directory, "slow"),
            threshold=threshold,
            gains=(float(blend.gains[0]), float(blend.gains[1])),
            biases=blend.biases.tolist(),
        )
        model = finalize_model(
            staging_directory,
            build_draft_manifest(name, fast_manifest.labels, cascade=cascade),
            None,
            [sample.text for sample in fast_manifest.samples],
        )
        fast_scores_copy = Scores(fast_scores.probabilities.copy(), fast_scores.truncated, {})
        cascade_model = CascadeModel(cascade, fast_manifest.labels, lambda _: fast_scores_copy, lambda _: slow_scores)
        blended_scores = cascade_model.score_texts(texts)
        measured = {
            "fast_model": compute_metrics(fast_scores.probabilities, label_indices),
            "cascade": compute_metrics(blended_scores.probabilities, label_indices),
        }
        measured["cascade"]["slow_share"] = len(low_margin_rows) / len(texts)
        # Scoring timeouts derive from the throughput, and any batch may consist entirely of low-margin reviews.
        # Assuming a fraction of at least 0.1 keeps the timeout long enough for such a batch.
        slow_seconds_per_byte = max(slow_fraction, 0.1) / slow_manifest.bytes_per_second
        amend_manifest(
            model.directory,
            bytes_per_second=1 / (1 / fast_manifest.bytes_per_second + slow_seconds_per_byte),
            training=Training(
                "cascade",
                examples.name,
                len(texts),
                {"share": slow_fraction, "fast": fast.directory.id, "slow": slow.directory.id},
            ),
            measured=measured,
        )
    return ModelDirectory.from_path(output_directory)


def _check_data_leakage(manifest: Manifest, metrics: dict[str, float], dataset_name: str) -> None:
    validation_accuracy = manifest.measured.get("validation", {}).get("accuracy", 1)
    expected_errors = (1 - validation_accuracy) * metrics["reviews"]
    actual_errors = (1 - metrics["accuracy"]) * metrics["reviews"]
    if expected_errors >= _MIN_EXPECTED_ERRORS and actual_errors * _LEAKAGE_ERROR_RATIO < expected_errors:
        raise InputError(
            f"{manifest.name} has {metrics['accuracy']:.1%} accuracy on {dataset_name} but {validation_accuracy:.1%} "
            "on its validation set, so it was probably trained on these reviews. Use reviews that it has not seen."
        )


def _copy_model_files(source_directory: ModelDirectory, staging_directory: Path, role: str) -> Manifest:
    """Copy a model's files with the prefix `role`, since a model directory is flat. Return the updated manifest."""
    manifest = replace(source_directory.manifest, extras=[], checksums={})
    for file in manifest.files:
        shutil.copyfile(source_directory.path / file, staging_directory / f"{role}-{file}")
    return _prefix_file_names(manifest, role)


def _prefix_file_names(manifest: Manifest, role: str) -> Manifest:
    if cascade := manifest.cascade:
        return replace(
            manifest,
            cascade=replace(
                cascade, fast=_prefix_file_names(cascade.fast, role), slow=_prefix_file_names(cascade.slow, role)
            ),
        )
    assert manifest.tokenizer
    tokenizer = replace(manifest.tokenizer, file=f"{role}-{manifest.tokenizer.file}")
    if isinstance(tokenizer, SubwordTokenizer):
        tokenizer = replace(tokenizer, subwords=f"{role}-{tokenizer.subwords}")
    encoder = manifest.encoder and replace(manifest.encoder, file=f"{role}-{manifest.encoder.file}")
    packed = manifest.packed and PackedGraph(
        network=f"{role}-{manifest.packed.network}", weights=f"{role}-{manifest.packed.weights}"
    )
    return replace(manifest, tokenizer=tokenizer, encoder=encoder, packed=packed, network=f"{role}-{manifest.network}")
