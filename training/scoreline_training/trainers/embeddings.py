"""Initialize a network's word embeddings, randomly or from a word-vector file."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from scoreline.errors import InputError
from scoreline.scoring.word_inputs import UNKNOWN_ID
from scoreline_training.data.detokenization import look_up_token_ids
from scoreline_training.trainers.word_dataset import WordDataset
from scoreline_training.vectors.files import read_vectors

log = logging.getLogger("scoreline.training")

# Small, so that a rare word's barely trained embedding has little effect on the output.
_INITIAL_STD = 0.03


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings:
    embedding: int
    vectors: Path | None = None
    freeze: bool = False

    def __post_init__(self) -> None:
        if self.freeze and not self.vectors:
            raise InputError("--freeze requires pretrained word vectors. Pass their file with --vectors.")


def initialize_embeddings(dataset: WordDataset, settings: EmbeddingSettings) -> torch.nn.Parameter:
    """With `settings.vectors`, the file sets the width, and a word missing from it gets the mean vector."""
    if not settings.vectors:
        return torch.nn.Parameter(torch.randn(dataset.id_count, settings.embedding) * _INITIAL_STD)
    vectors, word_count = read_vectors(settings.vectors), dataset.layout.settings.words
    # Where several spellings map to one id, use the file's first, which is the most frequent.
    ids, rows = np.unique(look_up_token_ids(dataset.vocabulary, vectors.words), return_index=True)
    in_vocabulary = (ids > 0) & (ids <= word_count)
    if not in_vocabulary.any():
        raise InputError(f"{settings.vectors} contains none of the {word_count:,} vocabulary words. Check --vectors.")
    log.info("%s contains %d of the %d vocabulary words.", settings.vectors.name, in_vocabulary.sum(), word_count)
    pretrained = torch.from_numpy(vectors.table[rows[in_vocabulary]])
    table = torch.zeros(dataset.id_count, pretrained.shape[1])
    table[UNKNOWN_ID + ids[in_vocabulary].astype(np.int64)] = pretrained - pretrained.mean(0)
    return torch.nn.Parameter(table, requires_grad=not settings.freeze)
