"""Convert a Hugging Face text classifier to a model directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scoreline.errors import InputError
from scoreline.files.columns import format_names
from scoreline.scoring.model_directory import ModelDirectory
from scoreline_schema.manifest import Precision, Training
from scoreline_schema.string_array import StringArray
from scoreline_training.data.labels import encode_labels
from scoreline_training.data.synthetic_reviews import load_llm_generated_reviews
from scoreline_training.export.model_writer import amend_manifest, stage_output_directory, write_model
from scoreline_training.export.parity import check_parity
from scoreline_training.export.pretrained_bundle import (
    Engine,
    build_pretrained_bundle,
    resolve_english_only,
    resolve_numba_encoder,
    resolve_precision,
)
from scoreline_training.export.pretrained_language import Language
from scoreline_training.export.pretrained_model import load_pretrained_model
from scoreline_training.trainers.optimizer import limit_threads

# The approximate number of texts for the parity check and language detection.
_PROBE_COUNT = 100


@dataclass(frozen=True, slots=True)
class ImportOptions:
    precision: Precision | Literal["auto"]
    engine: Engine
    window: int
    language: Language
    labels: Sequence[str] = ()  # overrides the model's label names


def import_model(source: str, options: ImportOptions, output_directory: Path, name: str) -> ModelDirectory:
    limit_threads()
    pretrained = load_pretrained_model(source, options.window)
    labels = _resolve_labels(source, pretrained.labels, options.labels)
    reviews = load_llm_generated_reviews()
    probes = StringArray.from_bytes([text.encode() for text, _ in reviews[:: len(reviews) // _PROBE_COUNT]])
    english_only = resolve_english_only(pretrained, options.language, probes)
    precision = resolve_precision(options.precision, options.engine)
    numba_encoder = resolve_numba_encoder(pretrained, precision, options.engine)
    bundle = build_pretrained_bundle(pretrained, None, precision, numba_encoder, english_only=english_only)
    with stage_output_directory(output_directory) as staging_directory:
        model = write_model(staging_directory, bundle, name, labels, probes)
        check_parity(model, pretrained.predict_probabilities, probes)
        source_name = Path(source).absolute().name if Path(source).exists() else source
        amend_manifest(
            model.directory,
            training=Training("import", source_name, 0, {"language": "english" if english_only else "any"}),
        )
    return ModelDirectory.from_path(output_directory)


def _resolve_labels(source: str, model_labels: Sequence[str], override_labels: Sequence[str]) -> list[str]:
    if override_labels and len(override_labels) != len(model_labels):
        raise InputError(f"{source} has {len(model_labels)} labels, but --labels lists {len(override_labels)}.")
    names, name_indices = encode_labels(override_labels or model_labels)
    if len(names) < len(model_labels) or not all(0 < len(label) <= 200 and label.isprintable() for label in names):
        raise InputError(
            f"The labels {format_names(override_labels or model_labels)} must be distinct and have 1 to 200 printable "
            "characters. Set --labels."
        )
    return [names[index] for index in name_indices]
