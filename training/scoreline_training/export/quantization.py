"""Convert a transformer's fp32 graph to int8, for CPUs, or to fp16, for CUDA."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from scoreline_schema.manifest import Precision

_MICROSOFT_DOMAIN = "com.microsoft"
# Smaller matrices, such as the output layer's, stay in fp32: they take little time and are sensitive to rounding.
_MIN_MATRIX_SIZE = 16_384
# Distinguishes a word embedding table from a position embedding table, which has fewer rows.
_MIN_EMBEDDING_ROWS = 8_200
# Without VNNI, x86 sums each pair of byte products in 16 bits, which hold 2 × 255 × 64. A wider accumulator is slower.
_MAX_QUANTIZED_WEIGHT = 64


def convert_precision(model: onnx.ModelProto, precision: Precision) -> onnx.ModelProto:
    """Return the converted model. `model` may be modified in place."""
    if precision == "fp16":
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        # The final softmax stays in fp32, so that probabilities sum to 1. `max_finite_val` keeps the attention mask's
        # minimum value low enough to mask.
        fp32_nodes = [model.graph.node[-1].name]
        model = convert_float_to_float16(model, keep_io_types=True, node_block_list=fp32_nodes, max_finite_val=3e4)
        OnnxModel(model).topological_sort()
    elif precision == "int8":
        _Quantizer(model).quantize_graph()
    return model


def quantize_weights(weights: NDArray[Any], axis: int, max_value: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return integers in ±`max_value`, and their scales. Each scale is shared along `axis`."""
    scales = np.abs(weights).max(axis=axis, keepdims=True).clip(1e-12) / np.float32(max_value)
    return np.round(weights / scales).astype(np.int8), scales


class _Quantizer:
    """Weights are scaled per column and activations per token, so that no scale depends on two reviews."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._graph = model, model.graph
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._new_initializers = dict[str, onnx.TensorProto]()
        self._quantized_activations = set[str]()
        consumer_counts = Counter(name for node in model.graph.node for name in node.input)
        matmul_inputs = {node.input[0] for node in model.graph.node if node.op_type == "MatMul"}
        self._attention_outputs = {
            node.output[0]
            for node in model.graph.node
            if node.op_type == "Softmax" and node.output[0] in matmul_inputs and consumer_counts[node.output[0]] == 1
            if all(axis.i == -1 for axis in node.attribute)
        }

    def quantize_graph(self) -> None:
        nodes = [new_node for node in self._graph.node for new_node in self._rewrite_node(node)]
        used_names = {name for node in nodes for name in node.input}
        initializers = self._initializers | self._new_initializers
        tensors = [tensor for name, tensor in initializers.items() if name in used_names]
        graph = helper.make_graph(nodes, self._graph.name, self._graph.input, self._graph.output, tensors)
        graph.value_info.extend(value for value in self._graph.value_info if value.name in used_names)
        self._model.graph.CopyFrom(graph)
        if all(opset.domain != _MICROSOFT_DOMAIN for opset in self._model.opset_import):
            self._model.opset_import.append(helper.make_opsetid(_MICROSOFT_DOMAIN, 1))

    def _rewrite_node(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        matrix = self._initializers.get(node.input[node.op_type == "MatMul"]) if node.input else None
        shape = (
            matrix.dims if matrix and matrix.data_type == onnx.TensorProto.FLOAT and len(matrix.dims) == 2 else (0, 0)
        )
        if node.output[0] in self._attention_outputs:
            yield from self._build_unnormalized_softmax(node.input[0], node.output[0])
        elif node.op_type == "MatMul" and node.input[0] in self._attention_outputs:
            yield helper.make_node("MatMul", node.input, [f"{node.output[0]}_unnormalized"])
            yield helper.make_node("Div", [f"{node.output[0]}_unnormalized", f"{node.input[0]}_sum"], node.output)
        elif node.op_type == "MatMul" and shape[0] * shape[1] >= _MIN_MATRIX_SIZE:
            yield from self._build_int8_matmul(node.input[0], node.input[1], node.output[0])
        elif node.op_type == "Gather" and shape[0] >= _MIN_EMBEDDING_ROWS and not any(a.i for a in node.attribute):
            yield from self._build_int8_lookup(node.input[0], node.input[1], node.output[0])
        else:
            yield node

    def _build_unnormalized_softmax(self, x: str, output: str) -> Iterator[onnx.NodeProto]:
        """Replace the fused Softmax, whose summation order differs between AVX-512 and AVX2.

        Quantization would amplify that last-bit difference into scores that depend on the worker's CPU.
        """
        last_axis = self._add_constant("last_axis", np.array([-1]))
        yield helper.make_node("ReduceMax", [x, last_axis], [f"{output}_row_max"])
        yield helper.make_node("Sub", [x, f"{output}_row_max"], [f"{output}_shifted"])
        yield helper.make_node("Exp", [f"{output}_shifted"], [output])
        yield helper.make_node("ReduceSum", [output, last_axis], [f"{output}_sum"])

    def _build_int8_matmul(self, x: str, weights: str, output: str) -> Iterator[onnx.NodeProto]:
        make_node, add_constant = helper.make_node, self._add_constant
        one, zero_point = add_constant("one", np.float32(1)), add_constant("zero_point", np.uint8(128))
        if x not in self._quantized_activations:
            self._quantized_activations.add(x)
            yield make_node("Abs", [x], [f"{x}_abs"])
            yield make_node("ReduceMax", [f"{x}_abs", add_constant("last_axis", np.array([-1]))], [f"{x}_abs_max"])
            yield make_node("Max", [f"{x}_abs_max", add_constant("epsilon", np.float32(1e-12))], [f"{x}_range"])
            yield make_node("Div", [add_constant("max_value", np.float32(127)), f"{x}_range"], [f"{x}_gain"])
            yield make_node("Mul", [x, f"{x}_gain"], [f"{x}_scaled"])
            yield make_node("QuantizeLinear", [f"{x}_scaled", one, zero_point], [f"{x}_uint8"])
        quantized, scales = self._quantize_initializer(weights, axis=0, max_value=_MAX_QUANTIZED_WEIGHT)
        inputs = [f"{x}_uint8", quantized, add_constant("step", np.float32(1 / 127)), scales, zero_point]
        yield make_node("MatMulIntegerToFloat", inputs, [f"{output}_unscaled"], domain=_MICROSOFT_DOMAIN)
        yield make_node("Mul", [f"{output}_unscaled", f"{x}_range"], [output])

    def _build_int8_lookup(self, table: str, ids: str, output: str) -> Iterator[onnx.NodeProto]:
        quantized, scales = self._quantize_initializer(table, axis=1, max_value=127)
        yield helper.make_node("Gather", [quantized, ids], [f"{output}_int8"])
        yield helper.make_node("Gather", [scales, ids], [f"{output}_scales"])
        yield helper.make_node("Cast", [f"{output}_int8"], [f"{output}_float"], to=onnx.TensorProto.FLOAT)
        yield helper.make_node("Mul", [f"{output}_float", f"{output}_scales"], [output])

    def _quantize_initializer(self, name: str, axis: int, max_value: int) -> tuple[str, str]:
        """Return the names of the quantized weights and of their scales."""
        weights, scales = quantize_weights(numpy_helper.to_array(self._initializers[name]), axis, max_value)
        weights_name = self._add_constant(f"{name}_{axis}", weights)
        return weights_name, self._add_constant(f"{name}_{axis}_scales", scales if axis else scales[0])

    def _add_constant(self, name: str, value: NDArray[Any] | np.generic) -> str:
        name = f"int8_{name}"
        self._new_initializers[name] = numpy_helper.from_array(np.asarray(value), name)
        return name
