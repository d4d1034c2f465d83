"""Export a BERT-family classifier with fp16 weights as two graphs that share one weights file.

The packed graph computes in fp16, without padding. Its attention operator exists only on CUDA, so the padded graph
serves the CPU, in fp32. Both are built from onnxruntime's fused operators.
"""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from scoreline.scoring.subwords import FIRST_TOKENS_INPUT
from scoreline_training.export.calibration import Calibration
from scoreline_training.export.encoder import FAMILIES, build_head, get_activation, get_position_embeddings
from scoreline_training.export.graphs import assemble_graph, extract_weights

_FUSED_DOMAIN = "com.microsoft"
_PACKED_INPUT_SHAPES = {
    "input_ids": ["tokens"],
    "position_ids": ["tokens"],
    "window_offsets": ["offsets"],
    "padded_indices": ["windows", "width"],
    "first_token_indices": ["texts"],
}


@torch.no_grad()
def build_fp16_graphs(
    model: Any, positions: slice, calibration: Calibration | None
) -> tuple[onnx.ModelProto, onnx.ModelProto, bytes]:
    """Return the padded graph, the packed graph, and the content of their weights file."""
    padded, packed = (
        builder(model).build_graph(positions, calibration) for builder in (_PaddedBuilder, _PackedBuilder)
    )
    weights = extract_weights(padded)
    assert extract_weights(packed) == weights
    return padded, packed, weights


class _GraphBuilder:
    """Subclasses supply the steps that depend on the input layout."""

    def __init__(self, model: Any) -> None:
        self._model, self._family = model, FAMILIES[model.config.model_type]
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Any] = {}

    def build_graph(self, positions: slice, calibration: Calibration | None) -> onnx.ModelProto:
        embeddings = self._model.base_model.embeddings
        inputs, position_ids = self._add_inputs()
        words = self._add_lookup(embeddings.word_embeddings.weight, "input_ids")
        position_states = self._add_lookup(get_position_embeddings(self._model, positions), position_ids)
        states = self._add_norm(words, position_states, embeddings.LayerNorm)
        layers = self._model.base_model.get_submodule(self._family.layers_path)
        for layer in layers:
            states = self._add_layer(states, layer, is_last=layer is layers[-1])
        self._nodes.append(
            helper.make_node("Cast", [self._flatten_states(states)], [FIRST_TOKENS_INPUT], to=TensorProto.FLOAT)
        )
        head_nodes, head_constants = build_head(self._model, calibration)
        label_count = head_constants["weights"].shape[1]
        graph = assemble_graph(self._nodes + head_nodes, inputs, self._constants | head_constants, label_count)
        graph.opset_import.append(helper.make_opsetid(_FUSED_DOMAIN, 1))
        return graph

    def _add_layer(self, states: str, layer: Any, *, is_last: bool) -> str:
        """The key bias cancels in the softmax, and the value bias is folded into the output projection's."""
        query, key, value, output, up, down = map(layer.get_submodule, self._family.linear_paths)
        attention_norm, output_norm = map(layer.get_submodule, self._family.norm_paths)
        queries = self._add_node("Add", self._add_matmul(states, query), self._add_weight(query.bias))
        context = self._add_attention(queries, self._add_matmul(states, key), self._add_matmul(states, value))
        if is_last:  # the classifier reads only each window's first token
            context, states = self._select_first_tokens(context), self._select_first_tokens(states)
        states = self._add_norm(self._add_matmul(context, output), states, attention_norm, output(value.bias))
        gelu = "BiasGelu" if get_activation(self._model.config) == "gelu" else "FastGelu"
        hidden = self._add_node(gelu, self._add_matmul(states, up), self._add_weight(up.bias), domain=_FUSED_DOMAIN)
        return self._add_norm(self._add_matmul(hidden, down), states, output_norm, down.bias)

    def _add_norm(self, states: str, residual: str, norm: Any, *bias: torch.Tensor) -> str:
        weights = map(self._add_weight, (norm.weight, norm.bias, *bias))
        return self._add_node(
            "SkipLayerNormalization", states, residual, *weights, epsilon=norm.eps, domain=_FUSED_DOMAIN
        )

    def _add_matmul(self, states: str, linear: Any) -> str:
        return self._add_node("MatMul", states, self._add_weight(linear.weight.T))

    def _add_lookup(self, table: torch.Tensor, indices: str) -> str:
        return self._cast_weight(self._add_node("Gather", self._add_constant(table.half().numpy()), indices))

    def _add_weight(self, weight: torch.Tensor) -> str:
        return self._cast_weight(self._add_constant(weight.half().numpy()))

    def _add_constant(self, value: Any) -> str:
        self._constants[name := f"constant_{len(self._constants)}"] = value
        return name

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [name := f"node_{len(self._nodes)}"], **attributes))
        return name

    def _add_inputs(self) -> tuple[list[onnx.ValueInfoProto], str]:
        """Return the graph's inputs, and the name of the position ids."""
        raise NotImplementedError

    def _add_attention(self, queries: str, keys: str, values: str) -> str:
        raise NotImplementedError

    def _select_first_tokens(self, states: str) -> str:
        raise NotImplementedError

    def _cast_weight(self, weight: str) -> str:
        """Convert an fp16 weight to the type that the graph computes in."""
        return weight

    def _flatten_states(self, first_tokens: str) -> str:
        """Reshape the first tokens' states to [windows, width]."""
        return first_tokens


class _PackedBuilder(_GraphBuilder):
    """States are [tokens, width]. `scoreline.scoring.packing` builds the inputs."""

    def _add_inputs(self) -> tuple[list[onnx.ValueInfoProto], str]:
        shapes = _PACKED_INPUT_SHAPES.items()
        return [helper.make_tensor_value_info(name, TensorProto.INT32, shape) for name, shape in shapes], "position_ids"

    def _add_attention(self, queries: str, keys: str, values: str) -> str:
        inputs = queries, keys, values, "", "padded_indices", "window_offsets"
        head_count = self._model.config.num_attention_heads
        return self._add_node("PackedMultiHeadAttention", *inputs, num_heads=head_count, domain=_FUSED_DOMAIN)

    def _select_first_tokens(self, states: str) -> str:
        return self._add_node("Gather", states, "first_token_indices")


class _PaddedBuilder(_GraphBuilder):
    """States are [windows, tokens, width]."""

    def _add_inputs(self) -> tuple[list[onnx.ValueInfoProto], str]:
        names = "input_ids", "attention_mask"
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["texts", "tokens"]) for name in names]
        self._mask = self._add_node("Cast", "attention_mask", to=TensorProto.INT32)
        return inputs, self._add_node("CumSum", "attention_mask", self._add_constant(np.array(1)), exclusive=1)

    def _add_attention(self, queries: str, keys: str, values: str) -> str:
        inputs, head_count = (queries, keys, values, "", self._mask), self._model.config.num_attention_heads
        return self._add_node("MultiHeadAttention", *inputs, num_heads=head_count, domain=_FUSED_DOMAIN)

    def _select_first_tokens(self, states: str) -> str:
        return self._add_node("Gather", states, self._add_constant(np.array([0])), axis=1)

    def _cast_weight(self, weight: str) -> str:
        return self._add_node("Cast", weight, to=TensorProto.FLOAT)

    def _flatten_states(self, first_tokens: str) -> str:
        return self._add_node("Flatten", first_tokens)
