"""Write a model directory, with a manifest that records the exported model's outputs and throughput."""

import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from scoreline.errors import InputError, ModelError
from scoreline.scoring.model import Model
from scoreline.scoring.model_directory import MANIFEST_FILE_NAME, ModelDirectory, compute_checksum, read_manifest
from scoreline.scoring.vocabulary import Vocabulary
from scoreline_schema.manifest import Encoder, Manifest, Name, PackedGraph, Precision, Sample, Tokenizer
from scoreline_schema.string_array import StringArray

# A subdirectory of the output directory. It is deleted once the model is written.
CHECKPOINT_DIRECTORY = ".checkpoints"

# Together these exercise every tokenizer rule. `finalize_model` adds a sample in the model's own vocabulary.
_SAMPLE_TEXTS = (
    "This was not good at all, and I don’t want another.",
    "<p>I LOVED it &amp; it was a<b>maz</b>ing&#33;<br />Café 10/10 :) 👍🏽</p>",
    "It started well, but the rest was slow and far too long. " * 3 + "Even so, we liked the end, and I <3 the music.",
    "Some of it is good and some of it is not.",
    "Ce n'est pas du tout ce que je voulais, et je ne le recommande pas.",
    "<br />",
)
# The size limit of a protocol buffer.
_MAX_GRAPH_BYTES = 2**31 - 1
_MIN_TIMING_SECONDS = 0.2
# One character of a script without word separators, or a run of other letters and their combining marks.
_WORD_PATTERN = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|(?:[^\W\d\u0e00-\u0e7f\u3040-\u9fff]|[\u0900-\u0dff])+")


@dataclass(frozen=True, slots=True, eq=False)
class ExportBundle:
    """An exported graph, with the tokenizer and other files that `write_model` stores beside it."""

    graph: onnx.ModelProto
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    files: dict[str, bytes] = field(default_factory=dict)  # content by file name
    precision: Precision = "fp32"
    encoder: Encoder | None = None
    packed: PackedGraph | msgspec.UnsetType = msgspec.UNSET


def check_output_directory(output_directory: Path, name: str) -> None:
    """Fail before training if the model's name is invalid or `output_directory` is unusable."""
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError:
        raise InputError(f"{name!r} is not a valid model name. Set --name to 1 to 200 printable characters.") from None
    with _translate_write_errors(output_directory):
        entries = {path.name for path in output_directory.iterdir()} if output_directory.is_dir() else set()
        if entries - {CHECKPOINT_DIRECTORY} and not _list_model_files(output_directory):
            raise InputError(
                f"{output_directory} contains files that are not a model's. "
                "Set --out to a new directory, or to a model to replace."
            )
        ancestors = output_directory, *output_directory.absolute().parents
        tempfile.TemporaryFile(dir=next(path for path in ancestors if path.exists())).close()


@contextmanager
def stage_output_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory. Unless the block raises, its files replace the model in `output_directory`."""
    with tempfile.TemporaryDirectory() as staging_directory:
        yield Path(staging_directory)
        with _translate_write_errors(output_directory):
            _replace_model_files(Path(staging_directory), output_directory)


def write_model(
    directory: Path, bundle: ExportBundle, name: str, labels: Sequence[str], probe_texts: StringArray | None = None
) -> Model:
    """Throughput is measured on `probe_texts`. Add the training details and metrics with `amend_manifest`."""
    if (graph_bytes := bundle.graph.ByteSize()) > _MAX_GRAPH_BYTES:
        raise ModelError(f"The graph has {graph_bytes:,} bytes, over the 2 GB limit of an ONNX file.")
    manifest = build_draft_manifest(
        name,
        labels,
        tokenizer=bundle.tokenizer,
        encoder=bundle.encoder,
        packed=bundle.packed,
        precision=bundle.precision,
    )
    graph_content = bundle.graph.SerializeToString()
    with _translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, content in {manifest.network: graph_content, **bundle.files}.items():
            (directory / file_name).write_bytes(content)
        bundle.vocabulary.write_file(directory / bundle.tokenizer.file)
    extras = [file_name for file_name in bundle.files if file_name not in manifest.files]
    return finalize_model(directory, msgspec.structs.replace(manifest, extras=extras), probe_texts)


def build_draft_manifest(name: str, labels: Sequence[str], **manifest_fields: Any) -> Manifest:
    """Return a manifest with placeholder samples and throughput, for `finalize_model` to complete."""
    samples = [Sample("", [0.0] * len(labels))]
    return Manifest(name=name, labels=list(labels), bytes_per_second=1e8, samples=samples, **manifest_fields)


def finalize_model(
    directory: Path, manifest: Manifest, probe_texts: StringArray | None, extra_samples: Sequence[str] = ()
) -> Model:
    """Write the manifest for the files in `directory`, with the model's sample outputs and measured throughput."""
    model = Model(ModelDirectory(directory, manifest, "", manifest.files), verify_samples=False)
    vocabulary_samples = [_join_frequent_words(probe_texts)] if probe_texts else []
    texts = list(dict.fromkeys([*_SAMPLE_TEXTS, *extra_samples, *vocabulary_samples]))
    rows = (
        model.score_texts(StringArray.from_bytes([text.encode() for text in texts]))
        .probabilities.astype(np.float64)
        .round(7)
    )
    samples = [Sample(text, None if np.isnan(row[0]) else row.tolist()) for text, row in zip(texts, rows, strict=True)]
    throughput = _measure_bytes_per_second(model, probe_texts) if probe_texts else manifest.bytes_per_second
    model.directory = amend_manifest(model.directory, samples=samples, bytes_per_second=throughput)
    return model


def amend_manifest(directory: ModelDirectory, **changes: Any) -> ModelDirectory:
    """Rewrite the manifest with `changes` and current checksums, and reopen the model directory."""
    manifest = msgspec.structs.replace(directory.manifest, **changes)
    manifest = msgspec.structs.replace(
        manifest,
        measured={
            group: {name: round(value, 4) for name, value in metrics.items()}
            for group, metrics in manifest.measured.items()
        },
        checksums={name: compute_checksum(directory.path / name) for name in manifest.files},
    )
    (directory.path / MANIFEST_FILE_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    return ModelDirectory.from_path(directory.path)


def _replace_model_files(source_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    old_names, checkpoint_directory = _list_model_files(output_directory), output_directory / CHECKPOINT_DIRECTORY
    # Copy every file before replacing any, so that a full disk leaves the old model intact.
    copy_directory = shutil.copytree(source_directory, checkpoint_directory / "staged", dirs_exist_ok=True)
    new_names = sorted((path.name for path in source_directory.iterdir()), key=lambda name: name == MANIFEST_FILE_NAME)
    for name in new_names:
        (copy_directory / name).replace(output_directory / name)
    for name in set(old_names) - set(new_names):
        (output_directory / name).unlink(missing_ok=True)
    shutil.rmtree(checkpoint_directory, ignore_errors=True)


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write the model to {directory}: {error.strerror or error}.") from None


def _list_model_files(directory: Path) -> tuple[str, ...]:
    """Return the manifest's file names without verifying them, or () if manifest.json is not a model manifest."""
    try:
        return read_manifest(directory / MANIFEST_FILE_NAME).files
    except ModelError, OSError:
        return ()


def _join_frequent_words(texts: StringArray) -> str:
    """Build a sample text in the model's language that discloses no training review."""
    distinct_words = (dict.fromkeys(_WORD_PATTERN.findall(text.decode()[:1_000])) for text in texts.tolist())
    counts = Counter(word for words in distinct_words for word in words)
    return " ".join(word for word, count in counts.most_common(12) if count > 1)


def _measure_bytes_per_second(model: Model, texts: StringArray) -> float:
    """The result has one significant digit, because timings on a loaded machine are no more precise."""
    text_count = 8
    while True:
        batch, started_at = texts.slice(0, min(text_count, len(texts))), time.perf_counter()
        model.score_texts(batch)
        if (seconds := time.perf_counter() - started_at) > _MIN_TIMING_SECONDS or text_count >= len(texts):
            return float(f"{max(len(batch.data), 1) / seconds:.0e}")
        text_count *= 4
