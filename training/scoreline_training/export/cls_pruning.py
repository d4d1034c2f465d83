"""Prune a transformer's last layer to the first (CLS) token, which is the only one that the classifier reads."""

from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper

# These process each token of [texts, tokens, width] independently, provided that their other inputs are weights.
_TOKENWISE_OPS = {"Add", "Sub", "Mul", "Div", "Gelu", "Relu", "Tanh", "Erf", "Sigmoid", "MatMul", "LayerNormalization"}


def prune_to_first_token(graph: onnx.GraphProto) -> None:
    """Move the Gather of the first token as far upstream as possible. The graph's outputs do not change."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    nodes, consumers = list(graph.node), defaultdict[str, set[int]](set)
    for node_index, node in enumerate(nodes):
        for name in node.input:
            consumers[name].add(node_index)

    def selects_first_token(node: onnx.NodeProto) -> bool:
        index = weights.get(node.input[1]) if node.op_type == "Gather" and ranks.get(node.input[0]) == 3 else None
        is_token_axis = [attribute.i for attribute in node.attribute] == [1]
        return is_token_axis and index is not None and not index.dims and numpy_helper.to_array(index) == 0

    def is_tokenwise(node: onnx.NodeProto) -> bool:
        axes = {attribute.i for attribute in node.attribute if attribute.name == "axis"}
        if node.op_type not in _TOKENWISE_OPS or axes - {-1, 2}:
            return False
        if node.op_type == "MatMul":
            return ranks.get(node.input[0]) == 3 and node.input[1] in weights
        return all(len(weights[name].dims) < 2 if name in weights else ranks.get(name) == 3 for name in node.input)

    pruned_nodes, pruned_outputs = {index for index, node in enumerate(nodes) if selects_first_token(node)}, set[str]()
    for node_index, node in reversed(list(enumerate(nodes))):
        if is_tokenwise(node) and len(node.output) == 1 and set() < consumers[node.output[0]] <= pruned_nodes:
            pruned_nodes.add(node_index)
            pruned_outputs.add(node.output[0])

    new_nodes = []
    for node_index, node in enumerate(nodes):
        for input_index, name in enumerate(node.input if node_index in pruned_nodes else []):
            if name not in weights and name not in pruned_outputs:
                node.input[input_index] = f"{name}_first_{node_index}_{input_index}"
                new_nodes.append(helper.make_node("Gather", [name, "first_token"], [node.input[input_index]], axis=1))
        new_nodes.append(node)
    value_info = [value for value in graph.value_info if value.name not in pruned_outputs]
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(new_nodes)
    graph.value_info.extend(value_info)
    graph.initializer.append(numpy_helper.from_array(np.array([0]), "first_token"))
