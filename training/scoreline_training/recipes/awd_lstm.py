"""ULMFiT (Howard and Ruder, 2018): a language model of the reviews, then a classifier on its encoder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from scoreline.scoring.word_inputs import group_by_length
from scoreline_training.trainers.classifier import ClassifierTrainer
from scoreline_training.trainers.encoders import ENCODER_FILE, load_encoder, serialize_encoder
from scoreline_training.trainers.language_model import LanguageModelTrainer
from scoreline_training.trainers.layers import AwdLstmEncoder, pool_outputs
from scoreline_training.trainers.optimizer import ParameterGroup
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.trainers.word_dataset import SequenceSettings, WordDataset, export_word_network


@dataclass(frozen=True, kw_only=True)
class Settings(SequenceSettings):
    """The defaults are sized for a CPU."""

    marks_capitals: ClassVar[bool] = True

    max_vocab: int = 30_000
    min_freq: int = 3
    max_tokens: int = 1_400
    embedding: int = 192
    hidden: int = 384
    layers: int = 2
    dense: int = 50
    dropout: float = 0.5
    encoder: Path | None = None
    language_epochs: int = 2
    language_rate: float = 6e-3
    language_dropout: float = 0.1
    steps: int = 72
    samples: int = 384
    epochs: int = 3
    patience: int = 0
    batch_size: int = 64
    learning_rate: float = 1e-2
    weight_decay: float = 0.03
    schedule: Literal["constant", "one-cycle"] = "one-cycle"


PUBLISHED = GPU_DEFAULTS = {
    "max_vocab": 60_000,
    "embedding": 400,
    "hidden": 1_152,
    "layers": 3,
    "language_epochs": 15,
    "language_rate": 3e-3,
    "language_dropout": 0.5,
    "samples": 0,
    "learning_rate": 5e-3,
    "batch_size": 128,
    "weight_decay": 0.1,
}

# Dropout probabilities, multiplied by `language_dropout` and by `dropout` respectively.
_LANGUAGE_DROPOUTS = {"embedding": 0.02, "input": 0.25, "weight": 0.2, "hidden": 0.15, "output": 0.1}
_DROPOUTS = {"embedding": 0.05, "input": 0.4, "weight": 0.5, "hidden": 0.3, "output": 0.4}
# Discriminative fine-tuning: each layer's learning rate is that of the layer above, divided by this.
_LAYER_RATE_DIVISOR = 2.6
_SAMPLE_TOKENS = 80_000


class Network(nn.Module):
    # The pooled features' mean and smoothed standard deviation, under their checkpoint keys.
    centre: Tensor
    spread: Tensor

    def __init__(self, encoder: AwdLstmEncoder, settings: Settings, label_count: int) -> None:
        super().__init__()
        self.encoder, width = encoder, 3 * settings.embedding
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.head = nn.Sequential(
            nn.Dropout(_DROPOUTS["output"] * settings.dropout),
            nn.Linear(width, settings.dense),
            nn.LayerNorm(settings.dense),
            nn.ReLU(),
            nn.Linear(settings.dense, label_count),
        )

    def compute_features(self, ids: Tensor, mask: Tensor) -> Tensor:
        return pool_outputs(self.encoder(ids.T)[0], mask)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        logits: Tensor = self.head((self.compute_features(ids, mask) - self.centre) / self.spread)
        return logits

    @torch.no_grad()
    def fit_feature_scaling(self, dataset: WordDataset) -> None:
        """Replaces batch normalization, whose statistics would be biased by length-sorted batches."""
        sample, device = dataset.training.sample_texts(_SAMPLE_TOKENS), dataset.data.run.device
        self.to(device).eval()
        batches = (dataset.build_inputs(sample[rows]) for rows in group_by_length(sample.lengths, _SAMPLE_TOKENS // 10))
        features = torch.cat([self.compute_features(ids.to(device), mask.to(device)) for ids, mask in batches])
        self.centre, self.spread = features.mean(0), features.std(0) + features.std(0).mean() / 2


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    dataset = WordDataset(data, settings)
    encoder = AwdLstmEncoder(dataset.id_count, settings.embedding, settings.hidden, settings.layers)
    if settings.encoder:
        load_encoder(encoder, dataset, settings.encoder)
    metrics = {}
    if settings.language_epochs:
        encoder.dropouts = {name: base * settings.language_dropout for name, base in _LANGUAGE_DROPOUTS.items()}
        language_settings = replace(
            settings, epochs=settings.language_epochs, learning_rate=settings.language_rate, averaging=0
        )
        language_trainer = LanguageModelTrainer(encoder, dataset, language_settings, settings.steps, settings.samples)
        metrics["language_model"] = language_trainer.train_network()
    extra_files = {ENCODER_FILE: serialize_encoder(encoder, dataset)}

    encoder.dropouts = {name: base * settings.dropout for name, base in _DROPOUTS.items()}
    network = Network(encoder, settings, dataset.label_count)
    network.fit_feature_scaling(dataset)
    modules, layer_count = [network.head, *reversed(encoder.layers), encoder.embedding], len(encoder.layers)
    groups: list[ParameterGroup] = [
        (list(module.parameters()), _LAYER_RATE_DIVISOR**-depth) for depth, module in enumerate(modules)
    ]
    for unfrozen_count in range(layer_count):  # gradual unfreezing
        scope = f"top {unfrozen_count} of {layer_count} layers" if unfrozen_count else "head only"
        trainer = ClassifierTrainer(network, replace(settings, epochs=1), dataset, groups[: unfrozen_count + 1])
        trainer.train_network(f"Classifier, {scope}")
    trainer = ClassifierTrainer(network, settings, dataset, groups).train_network("Classifier, all layers")
    return replace(export_word_network(trainer, dataset), metrics=metrics, extra_files=extra_files)
