"""One LSTM over word embeddings."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from scoreline_training.trainers.embeddings import EmbeddingSettings, initialize_embeddings
from scoreline_training.trainers.layers import (
    WeightDropLstm,
    WordEmbedding,
    drop_features,
    pool_outputs,
    select_last_token,
)
from scoreline_training.trainers.ngrams import add_pseudo_labels
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.trainers.word_dataset import SequenceSettings, WordDataset, train_word_network


@dataclass(frozen=True, kw_only=True)
class Settings(EmbeddingSettings, SequenceSettings):
    max_vocab: int = 20_000
    embedding: int = 64
    hidden: int = 64
    pooling: Literal["all", "last"] = "all"
    dropout: float = 0.3
    word_dropout: float = 0.2
    batch_size: int = 64
    learning_rate: float = 2e-3
    averaging: float = 1.0


PUBLISHED = {
    "max_tokens": 80,
    "padding": "before",
    "embedding": 128,
    "hidden": 128,
    "pooling": "last",
    "dropout": 0.2,
    "word_dropout": 0,
    "sentences": 0,
    "negations": 0,
    "batch_size": 32,
    "learning_rate": 1e-3,
    "averaging": 0,
}


class Network(nn.Module):
    def __init__(self, embeddings: nn.Parameter, settings: Settings, label_count: int) -> None:
        super().__init__()
        self.settings, self.words = settings, WordEmbedding(embeddings, settings.word_dropout)
        self.lstm = WeightDropLstm(embeddings.shape[1], settings.hidden)
        width = settings.hidden * (3 if settings.pooling == "all" else 1)
        self.rest = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(width, label_count))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        settings = self.settings
        inputs = drop_features(self.words(ids.T), settings.dropout, self.training)
        outputs, _, _ = self.lstm.run_sequence(inputs, None, settings.dropout)
        logits: Tensor = self.rest((pool_outputs if settings.pooling == "all" else select_last_token)(outputs, mask))
        return logits


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    dataset = WordDataset(add_pseudo_labels(data), settings)
    return train_word_network(Network(initialize_embeddings(dataset, settings), settings, dataset.label_count), dataset)
