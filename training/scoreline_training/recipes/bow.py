"""A linear model on the counts of the most frequent words."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn, zeros

from scoreline_training.trainers.layers import WeightedEmbeddingBag, drop_words
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.trainers.word_dataset import BagSettings, WordDataset, train_word_network


@dataclass(frozen=True, kw_only=True)
class Settings(BagSettings):
    counts: Literal["raw", "log"] = "log"
    word_dropout: float = 0.3
    epochs: int = 30
    learning_rate: float = 2e-3
    averaging: float = 1.0


PUBLISHED = {"max_vocab": 3_000, "max_tokens": 500, "keep": "start", "counts": "raw", "word_dropout": 0, "averaging": 0}


class Network(nn.Module):
    def __init__(self, id_count: int, settings: Settings, label_count: int) -> None:
        super().__init__()
        self.settings = settings
        self.words = WeightedEmbeddingBag(nn.Parameter(zeros(id_count, label_count)))
        self.bias = nn.Parameter(zeros(label_count))

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        features = (1 + counts).log() if self.settings.counts == "log" else counts
        logits: Tensor = self.words(ids, drop_words(features, self.settings.word_dropout, self.training)) + self.bias
        return logits


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    dataset = WordDataset(data, settings)
    return train_word_network(Network(dataset.id_count, settings, dataset.label_count), dataset)
