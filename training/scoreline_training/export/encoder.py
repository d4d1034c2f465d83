"""Export a BERT-family classifier for the numba engine: its layers as int8 arrays, and its head as an ONNX graph."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from scoreline.scoring.encoder.weights import QuantizedLinear, supports_dimensions
from scoreline.scoring.onnx_model import OUTPUT_NAME
from scoreline.scoring.subwords import FIRST_TOKENS_INPUT
from scoreline_schema.manifest import Encoder
from scoreline_training.export.calibration import Calibration
from scoreline_training.export.graphs import assemble_graph
from scoreline_training.export.quantization import quantize_weights

# The npz key prefixes of a layer's matrices. "mix" is the attention output projection.
_LINEAR_KEYS = "queries", "keys", "values", "mix", "up", "down"


class _Family(NamedTuple):
    """The submodule paths of one Hugging Face architecture."""

    layers_path: str
    linear_paths: tuple[str, ...]  # in the order of `_LINEAR_KEYS`
    norm_paths: tuple[str, str]
    head: tuple[str, str, str]  # the hidden layer's path, its ONNX activation operator, and the output layer's path


_BERT = _Family(
    "encoder.layer",
    (
        *(f"attention.self.{name}" for name in ("query", "key", "value")),
        *(f"{name}.dense" for name in ("attention.output", "intermediate", "output")),
    ),
    ("attention.output.LayerNorm", "output.LayerNorm"),
    ("bert.pooler.dense", "Tanh", "classifier"),
)
_ROBERTA = _BERT._replace(head=("classifier.dense", "Tanh", "classifier.out_proj"))
_DISTILBERT = _Family(
    "transformer.layer",
    (*(f"attention.{name}_lin" for name in ("q", "k", "v", "out")), "ffn.lin1", "ffn.lin2"),
    ("sa_layer_norm", "output_layer_norm"),
    ("pre_classifier", "Relu", "classifier"),
)
FAMILIES = {
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}


def build_encoder_config(model: Any) -> Encoder | None:
    """Return None if the numba engine does not support this Hugging Face classifier."""
    config, family = model.config, FAMILIES.get(model.config.model_type)
    if family is None or get_activation(config) not in ("gelu", "gelu_new") or getattr(config, "is_decoder", False):
        return None
    layers = model.base_model.get_submodule(family.layers_path)
    inner_width, width = layers[0].get_submodule(family.linear_paths[4]).weight.shape
    if not supports_dimensions(width, inner_width, config.num_attention_heads, len(layers)):
        return None
    epsilon = model.base_model.embeddings.LayerNorm.eps
    return Encoder(
        layers=len(layers), heads=config.num_attention_heads, width=width, inner_width=inner_width, epsilon=epsilon
    )


@torch.no_grad()
def serialize_encoder_weights(model: Any, positions: slice, sample_windows: Sequence[torch.Tensor]) -> bytes:
    """Return the content of the encoder's npz file.

    Hidden states are centred on their mean over `sample_windows`, which would otherwise use much of the int8 range.
    The biases of the following layers compensate for that.
    """
    family, embeddings = FAMILIES[model.config.model_type], model.base_model.embeddings
    layers = model.base_model.get_submodule(family.layers_path)
    linears_by_layer = [
        dict(zip(_LINEAR_KEYS, map(layer.get_submodule, family.linear_paths), strict=True)) for layer in layers
    ]
    measured_modules = [linears[name] for linears in linears_by_layer for name in ("queries", "up")]
    means = _measure_mean_inputs(model, measured_modules, sample_windows)
    means.append(torch.zeros(()))  # the head takes uncentred states
    words, word_scales = quantize_weights(_center_rows(embeddings.word_embeddings.weight), axis=1, max_value=127)
    arrays = {
        "words": words,
        "word_scales": word_scales,
        "positions": _center_rows(get_position_embeddings(model, positions)),
        "norm": _stack_norm_parameters(embeddings.LayerNorm, means[0]),
    }
    for index, (layer, linears) in enumerate(zip(layers, linears_by_layer, strict=True)):
        input_mean, attention_mean, output_mean = means[2 * index : 2 * index + 3]
        biases = {
            "queries": linears["queries"](input_mean),
            "keys": torch.zeros_like(input_mean),  # a key bias cancels in the softmax
            "values": linears["values"](input_mean),
            "mix": linears["mix"].bias + input_mean,
            "up": linears["up"](attention_mean),
            "down": linears["down"].bias + attention_mean,
        }
        for name, module in linears.items():
            weights = module.weight.T if module is linears_by_layer[-1]["keys"] else module.weight
            arrays |= QuantizedLinear.from_floats(weights.numpy(), biases[name].numpy()).to_arrays(f"{name}_{index}")
        attention_norm, output_norm = map(layer.get_submodule, family.norm_paths)
        arrays[f"norms_{index}"] = np.stack(
            [_stack_norm_parameters(attention_norm, attention_mean), _stack_norm_parameters(output_norm, output_mean)]
        )
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def build_head_graph(model: Any, calibration: Calibration | None) -> onnx.ModelProto:
    nodes, constants = build_head(model, calibration)
    width, label_count = constants["weights"].shape
    inputs = [helper.make_tensor_value_info(FIRST_TOKENS_INPUT, TensorProto.FLOAT, ["texts", width])]
    return assemble_graph(nodes, inputs, constants, label_count)


@torch.no_grad()
def build_head(model: Any, calibration: Calibration | None) -> tuple[list[onnx.NodeProto], dict[str, Any]]:
    """Return the fp32 nodes from `FIRST_TOKENS_INPUT` to `OUTPUT_NAME`, and their constants by name."""
    hidden_path, activation, output_path = FAMILIES[model.config.model_type].head
    hidden, output = model.get_submodule(hidden_path), model.get_submodule(output_path)
    gain, biases = (calibration.gains, calibration.biases) if calibration else (1, 0)
    constants = {
        "hidden_weights": hidden.weight.T,
        "hidden_biases": hidden.bias,
        "weights": output.weight.T * gain,
        "biases": output.bias * gain + biases,
    }
    nodes = [
        helper.make_node("Gemm", [FIRST_TOKENS_INPUT, "hidden_weights", "hidden_biases"], ["hidden"]),
        helper.make_node(activation, ["hidden"], ["activated"]),
        helper.make_node("Gemm", ["activated", "weights", "biases"], ["logits"]),
        helper.make_node("Softmax", ["logits"], [OUTPUT_NAME], axis=1),
    ]
    return nodes, {name: value.numpy() for name, value in constants.items()}


def get_position_embeddings(model: Any, positions: slice) -> torch.Tensor:
    """Return the embeddings of `positions`, plus that of token type 0 where the model has token types."""
    embeddings = model.base_model.embeddings
    token_types = getattr(embeddings, "token_type_embeddings", None)
    table: torch.Tensor = embeddings.position_embeddings.weight[positions]
    return table + (token_types.weight[0] if token_types else 0)


def get_activation(config: Any) -> str:
    return str(config.activation if config.model_type == "distilbert" else config.hidden_act)


def _measure_mean_inputs(model: Any, modules: Sequence[Any], windows: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return each module's mean input, or zeros if `windows` is empty: a tokenizer may know none of the sample text."""
    sums = {module: torch.zeros(module.in_features) for module in modules}

    def accumulate_input(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        sums[module] += inputs[0].sum((0, 1))

    hooks = [module.register_forward_pre_hook(accumulate_input) for module in modules]
    for ids in windows:
        model(input_ids=ids[None])
    for hook in hooks:
        hook.remove()
    return [total / max(sum(map(len, windows)), 1) for total in sums.values()]


def _center_rows(rows: torch.Tensor) -> Any:
    """Subtract each row's mean, which the following LayerNorm would remove anyway."""
    return (rows - rows.mean(1, keepdim=True)).numpy()


def _stack_norm_parameters(norm: Any, output_mean: Any) -> Any:
    return torch.stack([norm.weight, norm.bias - output_mean]).numpy()
