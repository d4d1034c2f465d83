"""A recipe's inputs (settings and tokenized data) and its result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.vocabulary import Vocabulary
from scoreline_schema.string_array import StringArray
from scoreline_training.data.corpus import Corpus
from scoreline_training.data.splits import Split
from scoreline_training.export.model_writer import ExportBundle
from scoreline_training.trainers.loop import TrainingRun


@dataclass(frozen=True, kw_only=True)
class RecipeSettings:
    """The base class of each recipe's `Settings`.

    Each field is a command-line option, described in `commands.settings`. The fields' names and order are hashed into
    the checkpoint key.
    """

    marks_capitals: ClassVar[bool] = False
    validation: float = 0.1

    @property
    def min_word_count(self) -> int:
        """Words with fewer occurrences are excluded from the vocabulary."""
        return 2

    @property
    def starting_model(self) -> ModelDirectory | None:
        """The model to continue training from. The new vocabulary extends its vocabulary."""
        return None

    @property
    def negations_per_review(self) -> float:
        """The number of synthetic negations to generate per labelled review."""
        return 0


@dataclass(frozen=True, slots=True, eq=False)
class TrainingData:
    labels: list[str]
    texts: list[StringArray]  # every tokenized text; texts[0] contains the labelled ones
    labelled_indices: NDArray[np.int64]  # the index in texts[0] of each text of `labelled`
    vocabulary: Vocabulary
    labelled: Corpus
    split: Split  # indices into `labelled`
    unlabelled: Corpus  # its targets are placeholders
    # The next three are for training only, never for validation.
    synthetic: Corpus  # generated from templates, or real texts with pseudo-labels
    llm_generated: Corpus
    negations: Corpus  # synthetic, and limited to words that occur in the real texts
    balance: bool  # calibrate as if the labels were equally frequent
    run: TrainingRun

    @property
    def training(self) -> Corpus:
        return self.labelled[self.split.training]

    @property
    def held_out(self) -> Corpus:
        return self.labelled[self.split.held_out]

    def split_sentences(self, corpus: Corpus, short_tokens: int) -> Corpus:
        """Split each text of more than `short_tokens` tokens into sentences, which inherit its target."""
        ends_sentence = np.zeros(len(self.vocabulary), np.bool_)
        ends_sentence[self.vocabulary.encode_texts(StringArray.from_bytes([b".!?"])).ids] = True
        ends_sentence[0] = False  # the unknown token
        return corpus.split_into_sentences(ends_sentence, short_tokens)


@dataclass(frozen=True, slots=True, eq=False)
class TrainingResult:
    bundle: ExportBundle
    predict: Callable[[StringArray], NDArray[np.float32]]  # the PyTorch reference for the parity check
    held_out_probabilities: NDArray[np.float32]  # from weights that were not trained on the held-out rows
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    extra_files: dict[str, bytes] = field(default_factory=dict)  # for later training runs; not in the manifest
