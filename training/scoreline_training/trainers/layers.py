"""Layers that recipes share. In all of them, a real token's output is independent of padding.

The attribute names of parameters and submodules are `state_dict` keys, stored in checkpoints and in `encoder.npz`.
"""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from scoreline.scoring.word_inputs import PADDING_ID, UNKNOWN_ID

# Weight dropout allocates new weights at each step, so cuDNN has to compact them anyway.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")

# The hidden and cell state of each LSTM layer.
type LstmState = list[tuple[Tensor, Tensor]]


class WeightedEmbeddingBag(nn.Module):
    """The weighted sum of each text's embeddings. Maps ids and weights of shape [texts, tokens] to [texts, width]."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor, weights: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # embedding_bag would export as a loop over the texts
            return (weights.unsqueeze(1) @ functional.embedding(ids, self.weight)).squeeze(1)
        if self.weight.shape[1] <= 4:  # faster than embedding_bag, whose backward pass sorts the ids
            sums = [(column.gather(0, ids.flatten()).view_as(ids) * weights).sum(1) for column in self.weight.T]
            return torch.stack(sums, 1)
        mask = weights != 0
        offsets = functional.pad(mask.sum(1).cumsum(0)[:-1], (1, 0))
        return functional.embedding_bag(ids[mask], self.weight, offsets, mode="sum", per_sample_weights=weights[mask])


def drop_words(counts: Tensor, probability: float, training: bool) -> Tensor:
    """Apply inverted dropout to a bag's word counts."""
    if not (training and probability):
        return counts
    return counts * (torch.rand_like(counts) >= probability) / (1 - probability)


class WordEmbedding(nn.Module):
    """An embedding lookup that, in training, replaces each word by `UNKNOWN_ID` with probability `dropout`."""

    def __init__(self, weight: nn.Parameter, dropout: float) -> None:
        super().__init__()
        self.weight, self.dropout = weight, dropout

    def forward(self, ids: Tensor) -> Tensor:
        if self.training:
            ids = ids.masked_fill(
                (torch.rand(ids.shape, device=ids.device) < self.dropout) & (ids > UNKNOWN_ID), UNKNOWN_ID
            )
        return functional.embedding(ids, self.weight)


def drop_features(values: Tensor, probability: float, training: bool, token_dim: int = 0) -> Tensor:
    """Apply variational dropout: all of a text's tokens share one mask."""
    if not (training and probability):
        return values
    return values * functional.dropout(torch.ones_like(values.narrow(token_dim, 0, 1)), probability)


def select_last_token(outputs: Tensor, mask: Tensor) -> Tensor:
    """Map `outputs` of shape [tokens, texts, width] and `mask` of shape [texts, tokens] to [texts, width]."""
    return outputs[mask.sum(1).long() - 1, torch.arange(mask.shape[0], device=mask.device)]


def pool_outputs(outputs: Tensor, mask: Tensor) -> Tensor:
    """Concatenate the last, mean and maximum LSTM output over each text's real tokens."""
    token_mask = mask.T.unsqueeze(2).to(outputs.dtype)
    masked = outputs * token_mask
    # LSTM outputs are at least -1, so padding set to -1 cannot change the maximum.
    padded = masked + (token_mask - 1)
    maximum = padded.max(0).values if outputs.requires_grad else padded.amax(0)
    return torch.cat(
        [select_last_token(outputs, mask), masked.sum(0, dtype=mask.dtype) / mask.sum(1, keepdim=True), maximum], 1
    )


class WeightDropLstm(nn.LSTM):
    """One LSTM layer over right-padded [tokens, texts, width], with dropout on its hidden-to-hidden weights."""

    def run_sequence(
        self, inputs: Tensor, state: tuple[Tensor, Tensor] | None, dropout: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs, the hidden state and the cell state. During export, the states are placeholders."""
        weight_ih, weight_hh, *biases = self.parameters()
        if torch.compiler.is_exporting():
            outputs = self._emit_onnx_node(inputs, weight_ih, weight_hh, biases)
            return outputs, outputs, outputs
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        dropped_hh = functional.dropout(weight_hh, dropout, self.training)
        weights = [weight.to(inputs.dtype) for weight in (weight_ih, dropped_hh, *biases)]
        zeros = inputs.new_zeros(1, inputs.shape[1], self.hidden_size)
        return torch.lstm(inputs, state or (zeros, zeros), weights, True, 1, 0.0, self.training, False, False)

    def _emit_onnx_node(self, inputs: Tensor, weight_ih: Tensor, weight_hh: Tensor, biases: Sequence[Tensor]) -> Tensor:
        """Emit the ONNX LSTM operator. Tracing `torch.lstm` can hard-code the example's sequence length."""

        def reorder_gates(weights: Tensor) -> Tensor:
            input_gate, forget_gate, cell_gate, output_gate = weights.chunk(4)
            return torch.cat([input_gate, output_gate, forget_gate, cell_gate]).unsqueeze(0)

        weights = reorder_gates(weight_ih), reorder_gates(weight_hh)
        arguments = [inputs, *weights, torch.cat(list(map(reorder_gates, biases)), 1)]
        shape = [inputs.shape[0], 1, inputs.shape[1], self.hidden_size]
        attributes: dict[str, Any] = {"hidden_size": self.hidden_size}
        return torch.onnx.ops.symbolic("::LSTM", arguments, attributes, dtype=inputs.dtype, shape=shape).squeeze(1)


class AwdLstmEncoder(nn.Module):
    """An AWD-LSTM (Merity, Keskar and Socher, 2017). Its output width is `embedding_size`, to allow weight tying."""

    def __init__(self, id_count: int, embedding_size: int, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(id_count, embedding_size, padding_idx=PADDING_ID)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        widths = pairwise([embedding_size, *[hidden_size] * (layer_count - 1), embedding_size])
        self.layers = nn.ModuleList(WeightDropLstm(*pair) for pair in widths)
        self.dropouts = dict.fromkeys(("embedding", "input", "weight", "hidden", "output"), 0.0)

    def forward(self, ids: Tensor, state: LstmState | None = None) -> tuple[Tensor, LstmState]:
        """Map `ids` of shape [tokens, texts] to outputs of shape [tokens, texts, embedding_size]."""
        values, next_state = self.embedding(ids), []
        if self.training:  # embedding dropout removes every occurrence of a word
            word_mask = functional.dropout(values.new_ones(self.embedding.num_embeddings), self.dropouts["embedding"])
            values = values * word_mask[ids].unsqueeze(2)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, WeightDropLstm)
            values = drop_features(values, self.dropouts["hidden" if index else "input"], self.training)
            values, hidden, cell = layer.run_sequence(values, state[index] if state else None, self.dropouts["weight"])
            next_state.append((hidden, cell))
        return values, next_state

    def drop_outputs(self, outputs: Tensor) -> Tensor:
        return drop_features(outputs, self.dropouts["output"], self.training)
