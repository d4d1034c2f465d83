"""Build ONNX graphs node by node, where a traced graph would be slower. This module does not import torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from scoreline.scoring.device import WEIGHTS_LOCATION
from scoreline.scoring.ngrams import ROW_WIDTH
from scoreline.scoring.onnx_model import OUTPUT_NAME

# Supported by every supported onnxruntime version.
_OPSET, _IR_VERSION = 17, 8


def assemble_graph(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    constants: Mapping[str, Any],
    label_count: int,
) -> onnx.ModelProto:
    output = helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ["texts", label_count])
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "scoreline", inputs, [output], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


def extract_weights(model: onnx.ModelProto) -> bytes:
    """Make the graph's matrices external initializers, and return the content of their file."""
    content = bytearray()
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2:
            external_data_helper.set_external_data(tensor, WEIGHTS_LOCATION, len(content), len(tensor.raw_data))
            content += tensor.raw_data
            tensor.ClearField("raw_data")
    return bytes(content)


def build_ngram_graph(
    weights: NDArray[np.int8], gains: NDArray[np.float32], biases: NDArray[np.float32]
) -> onnx.ModelProto:
    """Build softmax(gains * sum(a text's weights) / sqrt(its feature count) + biases).

    `weights` has shape [labels, features], or [1, features] for two labels. `gains` and `biases` have shape
    [2, labels]: one row for long texts and one for short. The sums are of integers, so they are exact and independent
    of the other texts in the batch. `load_ngram_weights` reads `weights_N`, `gains` and `biases` from stored models.
    """
    make_node = helper.make_node
    columns = [f"weights_{column}" for column in range(len(weights))]
    nodes = [make_node("Reshape", ["rows", "minus_one"], ["features"])]
    for column in columns:
        nodes += [
            # Faster than Gather, which makes one copy call per weight.
            make_node("GatherElements", [column, "features"], [f"{column}_gathered"]),
            make_node("Reshape", [f"{column}_gathered", "row_shape"], [f"{column}_rows"]),
            make_node("Cast", [f"{column}_rows"], [f"{column}_float"], to=TensorProto.FLOAT),
            make_node("ReduceSum", [f"{column}_float", "one"], [f"{column}_sums"]),
            make_node("Reshape", [f"{column}_sums", "minus_one"], [f"{column}_flat"]),
            make_node("Cast", [f"{column}_flat"], [f"{column}_int64"], to=TensorProto.INT64),
            make_node("CumSum", [f"{column}_int64", "zero"], [f"{column}_cumsum"]),
            make_node("GatherElements", [f"{column}_cumsum", "last_rows"], [f"{column}_bounds"]),
            make_node("Unsqueeze", [f"{column}_bounds", "one"], [f"{column}_column"]),
        ]
    nodes += [
        make_node("Concat", [f"{column}_column" for column in columns], ["bounds"], axis=1),
        make_node("Slice", ["bounds", "one", "end"], ["end_cumsums"]),
        make_node("Slice", ["bounds", "start", "minus_one"], ["start_cumsums"]),
        make_node("Sub", ["end_cumsums", "start_cumsums"], ["integer_sums"]),
        make_node("Cast", ["integer_sums"], ["sums"], to=TensorProto.FLOAT),
        make_node("Max", ["counts", "min_count"], ["clamped_counts"]),
        make_node("Sqrt", ["clamped_counts"], ["norms"]),
        make_node("Unsqueeze", ["norms", "one"], ["norm_column"]),
        make_node("Div", ["sums", "norm_column"], ["scores"]),
        make_node("Gather", ["gains", "short"], ["gain"]),
        make_node("Gather", ["biases", "short"], ["bias"]),
        make_node("Mul", ["scores", "gain"], ["scaled"]),
        make_node("Add", ["scaled", "bias"], ["logits"]),
        make_node("Softmax", ["logits"], [OUTPUT_NAME], axis=1),
    ]
    inputs = [
        helper.make_tensor_value_info("rows", TensorProto.INT32, ["rows", ROW_WIDTH]),
        helper.make_tensor_value_info("last_rows", TensorProto.INT64, ["bounds"]),
        helper.make_tensor_value_info("counts", TensorProto.FLOAT, ["texts"]),
        helper.make_tensor_value_info("short", TensorProto.INT64, ["texts"]),
    ]
    integers = {"minus_one": [-1], "row_shape": [-1, ROW_WIDTH], "zero": 0, "start": [0], "one": [1], "end": [2**62]}
    constants = {name: np.array(value, np.int64) for name, value in integers.items()}
    parameters = dict(zip(columns, weights, strict=True)) | {"gains": gains, "biases": biases}
    return assemble_graph(nodes, inputs, {**constants, **parameters, "min_count": np.float32(1)}, gains.shape[1])
