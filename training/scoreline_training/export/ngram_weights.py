"""Convert an `ngram` model's quantized weights to and from its ONNX graph."""

from typing import NamedTuple

import numpy as np
import onnx
import torch

from scoreline.scoring.model_directory import ModelDirectory
from scoreline.scoring.ngrams import ROW_WIDTH, NgramFeatures
from scoreline_schema.manifest import NgramTokenizer
from scoreline_training.export.graphs import build_ngram_graph


class NgramWeights(NamedTuple):
    """The weights of one submodel, for long texts or for short texts."""

    weights: torch.Tensor  # [columns, features]; integer values in the int8 range
    gains: torch.Tensor
    biases: torch.Tensor

    @classmethod
    def from_floats(cls, weights: torch.Tensor, biases: torch.Tensor, label_count: int) -> NgramWeights:
        """Quantize `weights`. For two labels, its one column scores the second label against the first."""
        scale, padding = weights.abs().max().clamp(min=1e-6) / 127, (label_count - len(weights), 0)
        pad = torch.nn.functional.pad
        return cls((weights / scale).round_(), pad(scale.repeat(len(weights)), padding), pad(biases.float(), padding))

    def compute_logits(self, features: NgramFeatures) -> torch.Tensor:
        return compute_ngram_scores(self.weights, features) * self.gains + self.biases


def compute_ngram_scores(weights: torch.Tensor, features: NgramFeatures) -> torch.Tensor:
    """Return each text's weight sum divided by the square root of its feature count, with shape [texts, columns]."""
    indices = torch.from_numpy(features.rows[1:].ravel())
    offsets = torch.from_numpy(features.row_offsets[:-1] * ROW_WIDTH).int()
    sums = [torch.nn.functional.embedding_bag(indices, column[:, None], offsets, mode="sum") for column in weights]
    return torch.cat(sums, dim=1) / torch.from_numpy(features.counts).clamp(min=1).sqrt()[:, None]


def export_ngram_weights(long_weights: NgramWeights, short_weights: NgramWeights) -> onnx.ModelProto:
    return build_ngram_graph(
        torch.cat([long_weights.weights, short_weights.weights[:, 1:]], dim=1).numpy().astype(np.int8),
        torch.stack([long_weights.gains, short_weights.gains]).numpy(),
        torch.stack([long_weights.biases, short_weights.biases]).numpy(),
    )


def load_ngram_weights(
    directory: ModelDirectory, vocabulary_size: int
) -> tuple[NgramTokenizer, NgramWeights, NgramWeights]:
    """Return the tokenizer and the long and short weights, with zero weights for new ids up to `vocabulary_size`."""
    manifest, tokenizer = directory.manifest, directory.manifest.tokenizer
    assert isinstance(tokenizer, NgramTokenizer)
    graph = onnx.load_from_string((directory.path / manifest.network).read_bytes()).graph
    tensors = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    column_names = (f"weights_{column}" for column in range(len(tensors)))
    weights = torch.stack([tensors[name] for name in column_names if name in tensors]).float()
    unigram_count = (weights.shape[1] - 1 - tokenizer.buckets - tokenizer.short_buckets) // 2
    sizes = [1, unigram_count, tokenizer.buckets, unigram_count, tokenizer.short_buckets]
    padding, long_unigrams, long_buckets, short_unigrams, short_buckets = torch.split(weights, sizes, dim=1)
    new_unigrams = torch.zeros(len(weights), 2 * vocabulary_size - unigram_count)
    long_table = torch.cat([padding, long_unigrams, new_unigrams, long_buckets], 1)
    short_table = torch.cat([padding, short_unigrams, new_unigrams, short_buckets], 1)
    gains, biases = tensors["gains"], tensors["biases"]
    return tokenizer, NgramWeights(long_table, gains[0], biases[0]), NgramWeights(short_table, gains[1], biases[1])
