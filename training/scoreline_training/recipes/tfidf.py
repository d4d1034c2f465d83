"""Logistic regression on TF-IDF: the baseline for the other recipes."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn, zeros

from scoreline_training.trainers.layers import WeightedEmbeddingBag
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.trainers.word_dataset import BagSettings, WordDataset, train_word_network


@dataclass(frozen=True, kw_only=True)
class Settings(BagSettings):
    pairs: int = 200_000
    counts: Literal["raw", "log"] = "log"
    epochs: int = 10
    patience: int = 1
    batch_size: int = 256
    learning_rate: float = 2e-2


PUBLISHED = {"max_vocab": 20_000, "max_tokens": 80, "pairs": 0, "counts": "raw"}


class Network(nn.Module):
    rarity: Tensor  # inverse document frequencies, under their checkpoint key

    def __init__(self, document_frequencies: Tensor, settings: Settings, label_count: int) -> None:
        super().__init__()
        self.uses_log_counts = settings.counts == "log"
        self.register_buffer("rarity", 1 - document_frequencies.log())
        self.words = WeightedEmbeddingBag(nn.Parameter(zeros(len(document_frequencies), label_count)))
        self.bias = nn.Parameter(zeros(label_count))

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        frequency = counts.clamp(max=1) + counts.clamp(min=1).log() if self.uses_log_counts else counts
        features = frequency * self.rarity.gather(0, ids.flatten()).view_as(ids)
        l2_norm = (features * features).sum(1, keepdim=True).clamp(min=1e-12).sqrt()
        logits: Tensor = self.words(ids, features) / l2_norm + self.bias
        return logits


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    dataset = WordDataset(data, settings)
    return train_word_network(Network(dataset.compute_document_frequencies(), settings, dataset.label_count), dataset)
