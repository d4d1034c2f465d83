"""Label reviews with a teacher model, for knowledge distillation."""

from pathlib import Path

import numpy as np
import xxhash

from scoreline.errors import InputError
from scoreline.scoring.model import Model
from scoreline.scoring.scores import compute_log_probabilities, compute_softmax
from scoreline_schema.string_array import StringArray
from scoreline_training.data.examples import Examples
from scoreline_training.evaluate import score_in_chunks
from scoreline_training.export.model_writer import CHECKPOINT_DIRECTORY

# A transformer's probabilities are close to 0 or 1. Temperature scaling exposes the differences in confidence.
_TEMPERATURE = 2.5


def label_with_teacher(teacher: Model, texts: StringArray, dataset_name: str, output_directory: Path) -> Examples:
    """Return `texts` with soft labels. Scoring dominates the run time, so it is checkpointed in `output_directory`."""
    hasher = xxhash.xxh3_64(texts.data.data)
    hasher.update(texts.offsets.data)
    cache_directory = output_directory / CHECKPOINT_DIRECTORY / f"{teacher.directory.id}-{hasher.hexdigest()}"
    probabilities = score_in_chunks(teacher, texts, cache_directory).probabilities
    is_scored = ~np.isnan(probabilities[:, 0])
    if not is_scored.any():
        raise InputError(
            f"{teacher.directory.manifest.name} rejects every review in {dataset_name}. Check --text-column."
        )
    labels = sorted(teacher.directory.manifest.labels)
    targets = probabilities[is_scored][:, [teacher.directory.manifest.labels.index(label) for label in labels]]
    texts = texts if is_scored.all() else texts.take(np.flatnonzero(is_scored))
    targets = compute_softmax(compute_log_probabilities(targets) / _TEMPERATURE)
    return Examples(
        dataset_name, texts, {}, labels, targets.argmax(axis=1), np.full(len(texts), np.nan), targets=targets
    )
