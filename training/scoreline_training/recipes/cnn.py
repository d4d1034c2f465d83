"""Two convolutions over word embeddings, each with a max pool, then a dense layer on both outputs."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from scoreline_training.trainers.embeddings import EmbeddingSettings, initialize_embeddings
from scoreline_training.trainers.layers import WordEmbedding, drop_features
from scoreline_training.trainers.ngrams import add_pseudo_labels
from scoreline_training.trainers.training_data import TrainingData, TrainingResult
from scoreline_training.trainers.word_dataset import SequenceSettings, WordDataset, train_word_network


@dataclass(frozen=True, kw_only=True)
class Settings(EmbeddingSettings, SequenceSettings):
    embedding: int = 64
    filters: int = 128
    kernel: int = 5
    pool: int = 4
    pooling: Literal["max-and-mean", "flatten"] = "max-and-mean"
    dense: int = 128
    dropout: float = 0.2
    word_dropout: float = 0.15
    excerpts: int = 50
    batch_size: int = 64
    patience: int = 1
    averaging: float = 1.0


PUBLISHED = {
    "max_vocab": 3_000,
    "max_tokens": 500,
    "embedding": 50,
    "filters": 256,
    "pooling": "flatten",
    "dropout": 0.5,
    "word_dropout": 0,
    "excerpts": 0,
    "sentences": 0,
    "negations": 0,
    "epochs": 3,
    "batch_size": 128,
    "patience": 0,
    "averaging": 0,
}


class Network(nn.Module):
    """Padded positions are zeroed between layers, so that they match a convolution's own zero padding."""

    def __init__(self, embeddings: nn.Parameter, settings: Settings, label_count: int) -> None:
        super().__init__()
        self.settings, filters = settings, settings.filters
        self.words = WordEmbedding(embeddings, settings.word_dropout)
        # Conv2d with a height of 1 has faster kernels than Conv1d.
        widths = embeddings.shape[1], filters
        self.convolutions = nn.ModuleList(
            nn.Conv2d(width, filters, (1, settings.kernel | 1), padding=(0, settings.kernel // 2)) for width in widths
        )
        pooled_length = -(-(settings.max_tokens + 1) // settings.pool**2)
        self.features_per_filter = pooled_length if settings.pooling == "flatten" else 4
        self.rest = nn.Sequential(
            nn.Dropout(settings.dropout),
            nn.Linear(filters * self.features_per_filter, settings.dense),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Linear(settings.dense, label_count),
        )

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        settings = self.settings
        # Pad, so that both pooling layers cover the last tokens.
        ids, mask = (functional.pad(tensor, (0, settings.pool**2)) for tensor in (ids, mask))
        values, mask = (self.words(ids) * mask.unsqueeze(2)).unsqueeze(1).permute(0, 3, 1, 2), mask[:, None, None]
        features = []
        for convolution in self.convolutions:
            values = convolution(drop_features(values, settings.dropout, self.training, token_dim=3))
            values = functional.max_pool2d(values * mask.to(values.dtype), (1, settings.pool)).relu()
            mask = functional.max_pool2d(mask, (1, settings.pool))
            features += [values.amax(3), (values * mask).sum(3) / mask.sum(3).sqrt()]
        if settings.pooling == "flatten":
            features = [functional.pad(values, (0, self.features_per_filter))[..., : self.features_per_filter]]
        logits: Tensor = self.rest(torch.cat(features, dim=1).flatten(1))
        return logits


def train(data: TrainingData, settings: Settings) -> TrainingResult:
    dataset = WordDataset(add_pseudo_labels(data, settings.excerpts), settings)
    return train_word_network(Network(initialize_embeddings(dataset, settings), settings, dataset.label_count), dataset)
