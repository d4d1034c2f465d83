"""Small dense layers on a multi-hot vector of the words that occur."""

from dataclasses import dataclass

from torch import Tensor, nn, randn, zeros

from scoreline_training.trainers.layers import WeightedEmbeddingBag, drop_words
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.trainers.word_dataset import BagSettings, WordDataset, train_word_network


@dataclass(frozen=True, kw_only=True)
class Settings(BagSettings):
    pairs: int = 50_000
    dense: int = 16
    layers: int = 2
    dropout: float = 0.2
    word_dropout: float = 0.5
    epochs: int = 20
    averaging: float = 1.0


PUBLISHED = {
    "max_vocab": 10_000,
    "pairs": 0,
    "dropout": 0,
    "word_dropout": 0,
    "optimizer": "rmsprop",
    "learning_rate": 1e-3,
    "batch_size": 512,
    "patience": 0,
    "averaging": 0,
    "validation": 0.4,
}


class Network(nn.Module):
    def __init__(self, id_count: int, settings: Settings, label_count: int) -> None:
        super().__init__()
        self.word_dropout = settings.word_dropout
        # A dense layer on a multi-hot vector is equivalent to an embedding bag.
        self.words = WeightedEmbeddingBag(nn.Parameter(randn(id_count, settings.dense) * 0.003))
        self.bias = nn.Parameter(zeros(settings.dense))
        widths = [*[settings.dense] * (settings.layers - 1), label_count]
        layers = ((nn.ReLU(), nn.Dropout(settings.dropout), nn.Linear(settings.dense, width)) for width in widths)
        self.rest = nn.Sequential(*(module for layer in layers for module in layer))

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        multi_hot = drop_words(counts.clamp(max=1), self.word_dropout, self.training)
        logits: Tensor = self.rest(self.words(ids, multi_hot) + self.bias)
        return logits


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    dataset = WordDataset(data, settings)
    return train_word_network(Network(dataset.id_count, settings, dataset.label_count), dataset)
