"""The training pipeline: preprocess, run a recipe, export, check parity and write the report."""

import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from scoreline.scoring.model_directory import ModelDirectory, compute_checksum
from scoreline_schema.manifest import Training
from scoreline_schema.string_array import StringArray
from scoreline_training import recipes
from scoreline_training.data.examples import Examples
from scoreline_training.export.model_writer import (
    CHECKPOINT_DIRECTORY,
    amend_manifest,
    stage_output_directory,
    write_model,
)
from scoreline_training.export.parity import check_parity
from scoreline_training.metrics import compute_metrics
from scoreline_training.preprocessing import TrainingOptions, build_training_data
from scoreline_training.report.page import REPORT_FILE, render_report
from scoreline_training.trainers.encoders import ENCODER_FILE
from scoreline_training.trainers.loop import TrainingRun
from scoreline_training.trainers.optimizer import limit_threads
from scoreline_training.trainers.training_data import RecipeSettings, TrainingResult

# The manifest key of a distilled model's metrics, which use the teacher's labels as ground truth.
TEACHER_AGREEMENT_KEY = "against_the_teacher"
# The maximum number of texts for the parity check.
_MAX_PROBE_COUNT = 500


@dataclass(frozen=True, slots=True)
class TrainingRequest:
    """The configuration of one training run."""

    recipe: str
    settings: RecipeSettings
    options: TrainingOptions
    output_directory: Path
    name: str
    device: torch.device
    mistake_count: int  # the number of misclassified reviews that the report quotes
    teacher: ModelDirectory | None = None  # the model that produced the labels, in distillation


def train_model(request: TrainingRequest, examples: Examples, unlabelled: StringArray | None = None) -> ModelDirectory:
    """Train a model, and write it to `request.output_directory` only if it passes the parity check."""
    start_time, unlabelled = time.monotonic(), unlabelled or StringArray.create_empty(0)
    limit_threads()
    torch.manual_seed(request.options.seed)
    checkpoint_key = _compute_checkpoint_key(request, examples, unlabelled)
    run = TrainingRun(
        request.device, request.options.seed, request.output_directory / CHECKPOINT_DIRECTORY / checkpoint_key
    )
    with stage_output_directory(request.output_directory) as staging_directory:
        data = build_training_data(examples, unlabelled, request.settings, request.options, run)
        result: TrainingResult = recipes.load_recipe(request.recipe).train(data, request.settings)
        probes = examples.texts.take(data.labelled_indices[:: -(-len(data.labelled_indices) // _MAX_PROBE_COUNT)])
        model = write_model(staging_directory, result.bundle, request.name, examples.labels, probes)
        check_parity(model, result.predict, probes)

        recorded_options = {
            **asdict(request.settings),
            **asdict(request.options),
            "unlabelled_rows": len(data.unlabelled),
        }
        recorded_options |= (
            {"teacher": f"{request.teacher.manifest.name} ({request.teacher.id})"} if request.teacher else {}
        )
        metrics_key = TEACHER_AGREEMENT_KEY if request.teacher else "validation"
        model.directory = amend_manifest(
            model.directory,
            training=Training(request.recipe, examples.name, len(data.labelled), _strip_directories(recorded_options)),
            measured={
                metrics_key: compute_metrics(result.held_out_probabilities, data.held_out.label_indices),
                **result.metrics,
            },
        )
        elapsed_seconds = time.monotonic() - start_time + run.resumed_seconds
        report_html = render_report(model, data, result.held_out_probabilities, elapsed_seconds, request.mistake_count)
        for name, content in {REPORT_FILE: report_html.encode(), **result.extra_files}.items():
            (staging_directory / name).write_bytes(content)
        amend_manifest(model.directory, extras=[*model.directory.manifest.extras, REPORT_FILE])
    return ModelDirectory.from_path(request.output_directory)


def _compute_checkpoint_key(request: TrainingRequest, examples: Examples, unlabelled: StringArray) -> str:
    """Hash the data and the configuration, so that only an identical run resumes from a checkpoint."""
    hasher = xxhash.xxh3_64(_format_checkpoint_identity(request, examples.labels).encode())
    input_paths = (
        path
        for value in asdict(request.settings).values()
        if isinstance(value, Path)
        for path in (value, value / ENCODER_FILE)
    )
    starting_model = request.settings.starting_model
    hasher.update(
        repr(
            [starting_model and starting_model.id, *(compute_checksum(path) for path in input_paths if path.is_file())]
        ).encode()
    )
    text_arrays = examples.texts.data, examples.texts.offsets, unlabelled.data, unlabelled.offsets
    for array in *text_arrays, examples.label_indices, examples.ratings, examples.groups, examples.targets:
        hasher.update(b"" if array is None else np.ascontiguousarray(array).data)
    return hasher.hexdigest()


def _format_checkpoint_identity(request: TrainingRequest, labels: list[str]) -> str:
    """The literal text is a stored format, independent of Python names. Append a new option only when it is set.

    A recipe setting is listed under its field name, which is public: it is also the setting's command-line flag.
    """
    settings = (
        f"{field.name}={getattr(request.settings, field.name)!r}" for field in fields(request.settings) if field.repr
    )
    options = request.options
    return (
        f"({request.recipe!r}, Settings({', '.join(settings)}), Options(everyday={options.everyday}, "
        f"balance={options.balance}, split={options.split!r}, seed={options.seed}), {labels!r})"
    )


def _strip_directories(options: dict[str, Any]) -> dict[str, Any]:
    """Reduce local paths to their base names, because the manifest is copied to other hosts."""
    paths = {name: Path(value) for name, value in options.items() if isinstance(value, Path | str) and value}
    return options | {name: path.absolute().name for name, path in paths.items() if path.exists()}
