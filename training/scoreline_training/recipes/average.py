"""The mean of a review's word embeddings, then a dense layer."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from scoreline_training.trainers.embeddings import EmbeddingSettings, initialize_embeddings
from scoreline_training.trainers.layers import WeightedEmbeddingBag, drop_words
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.trainers.word_dataset import BagSettings, WordDataset, train_word_network


@dataclass(frozen=True, kw_only=True)
class Settings(EmbeddingSettings, BagSettings):
    pairs: int = 50_000
    embedding: int = 50
    dense: int = 64
    dropout: float = 0.5
    word_dropout: float = 0.3
    epochs: int = 40
    learning_rate: float = 2e-3
    averaging: float = 1.0


PUBLISHED = {
    "max_vocab": 3_000,
    "pairs": 0,
    "max_tokens": 500,
    "word_dropout": 0,
    "epochs": 10,
    "patience": 0,
    "learning_rate": 1e-3,
    "averaging": 0,
}


class Network(nn.Module):
    def __init__(self, embeddings: nn.Parameter, settings: Settings, label_count: int) -> None:
        super().__init__()
        self.word_dropout, self.words = settings.word_dropout, WeightedEmbeddingBag(embeddings)
        self.rest = nn.Sequential(
            nn.Linear(embeddings.shape[1], settings.dense),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.dense, label_count),
        )

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        counts = drop_words(counts, self.word_dropout, self.training)
        logits: Tensor = self.rest(self.words(ids, counts) / counts.sum(1, keepdim=True).clamp(min=1))
        return logits


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    # A word-vector file has no bigrams, so their frozen embeddings would stay at zero.
    dataset = WordDataset(data, replace(settings, pairs=0) if settings.freeze else settings)
    return train_word_network(Network(initialize_embeddings(dataset, settings), settings, dataset.label_count), dataset)
