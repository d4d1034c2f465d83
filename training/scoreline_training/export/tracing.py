"""Trace a PyTorch network to an ONNX graph with dynamic batch and sequence dimensions."""

import logging
import warnings
from collections.abc import Mapping

import onnx
import torch
from torch import Tensor, nn

from scoreline.errors import ModelError
from scoreline.scoring.onnx_model import OUTPUT_NAME, format_error_line
from scoreline.scoring.word_inputs import UNKNOWN_ID
from scoreline_schema.manifest import BagTokenizer, WordTokenizer
from scoreline_training.export.calibration import Calibration

# Supported by every supported onnxruntime version.
_OPSET = 20
# The exporter would specialize the graph on a size of 0 or 1, or on two equal sizes.
EXAMPLE_SHAPE = 3, 37


class _CalibratedNetwork(nn.Module):
    def __init__(self, network: nn.Module, calibration: Calibration | None, is_left_padded: bool) -> None:
        super().__init__()
        self.network, self.is_left_padded = network, is_left_padded
        self.gain = float(calibration.gains) if calibration else 1.0
        self.biases: Tensor | float = calibration.biases if calibration else 0.0

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        if self.is_left_padded:  # the networks expect right padding
            mask = counts.flip(1).long()
            indices = (torch.arange(ids.shape[1]) + (1 - mask).sum(1, keepdim=True)) * mask
            ids, counts = ids.gather(1, indices) * mask, mask.float()
        return torch.softmax(self.network(ids, counts) * self.gain + self.biases, 1)


def trace_word_network(
    network: nn.Module, calibration: Calibration, tokenizer: WordTokenizer | BagTokenizer
) -> onnx.ModelProto:
    example_inputs = {"input_ids": torch.full(EXAMPLE_SHAPE, UNKNOWN_ID), "counts": torch.ones(EXAMPLE_SHAPE)}
    is_left_padded = isinstance(tokenizer, WordTokenizer) and tokenizer.padding == "before"
    return trace_network(network, calibration, example_inputs, is_left_padded)


def trace_network(
    network: nn.Module,
    calibration: Calibration | None,
    example_inputs: Mapping[str, Tensor],
    is_left_padded: bool = False,
) -> onnx.ModelProto:
    """`network` maps two inputs of shape [texts, tokens] to logits."""
    for library in "torch.onnx", "torch.export", "onnxscript", "onnx_ir":
        logging.getLogger(library).setLevel(logging.ERROR)
    dynamic_dims = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _CalibratedNetwork(network, calibration, is_left_padded).eval(),
                tuple(example_inputs.values()),
                input_names=list(example_inputs),
                output_names=[OUTPUT_NAME],
                dynamic_shapes=[dynamic_dims, dynamic_dims],
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(
            f"PyTorch cannot export this network: {format_error_line(error.__cause__ or error)[:400]}"
        ) from error
    assert program
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # The exporter's metadata includes stack traces, which contain local file paths.
    for proto in graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info:
        proto.ClearField("metadata_props")
    return model
