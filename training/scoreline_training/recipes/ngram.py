"""A linear model on words and hashed 2- and 3-grams, with one set of weights for long texts and one for short."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from scoreline.errors import InputError
from scoreline.scorer import find_model
from scoreline.scoring.model_directory import ModelDirectory
from scoreline_schema.manifest import NgramTokenizer
from scoreline_schema.string_array import StringArray
from scoreline_training.export.model_writer import ExportBundle
from scoreline_training.export.ngram_weights import export_ngram_weights
from scoreline_training.metrics import compute_metrics
from scoreline_training.trainers.ngrams import DEFAULT_EPOCHS, NgramTrainer
from scoreline_training.trainers.training_data import RecipeSettings, TrainingData, TrainingResult


@dataclass(frozen=True, kw_only=True)
class Settings(RecipeSettings):
    validation: float = 0.15
    epochs: int = DEFAULT_EPOCHS
    negations: float = 1.0
    start: str | None = None

    @cached_property
    def starting_model(self) -> ModelDirectory | None:
        directory = find_model(self.start) if self.start else None
        if directory and not isinstance(directory.manifest.tokenizer, NgramTokenizer):
            raise InputError(f"--start {self.start} is not an ngram model. Pass an ngram model, or omit --start.")
        return directory

    @property
    def negations_per_review(self) -> float:
        return self.negations


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    """Calibrate and evaluate a model trained without the held-out rows, then retrain on all rows."""
    trainer, held_out = NgramTrainer(data, settings.epochs, settings.starting_model), data.held_out.pack_token_ids()
    held_out_probabilities = trainer.predict_probabilities(trainer.train_submodels(data.training), *held_out)
    submodels = trainer.train_submodels(data.labelled)

    def predict_probabilities(texts: StringArray) -> NDArray[np.float32]:
        tokens = data.vocabulary.encode_texts(texts)
        return trainer.predict_probabilities(submodels, tokens.ids, tokens.offsets)

    metrics = {}
    if trainer.initial_weights:
        initial_probabilities = trainer.predict_probabilities(trainer.initial_weights, *held_out)
        metrics["starting_model"] = compute_metrics(initial_probabilities, data.held_out.label_indices)
    bundle = ExportBundle(export_ngram_weights(*submodels), trainer.tokenizer, data.vocabulary)
    return TrainingResult(bundle, predict_probabilities, held_out_probabilities, metrics)
