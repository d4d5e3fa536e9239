"""Divides a graph into the layers that the backend computes, so that each can be checked alone.

The backend fuses some nodes, such as a quantized op with the nodes that quantize it. A tensor is
*observable* if making it an output splits no such fusion. A layer is the subgraph that computes one
observable tensor from others.
"""

import re
from pathlib import Path
from typing import NamedTuple

from onnx import NodeProto

from ..._formats.onnx.names import users_name
from ..._formats.onnx.reader import reading
from ..._model.report import LayerAccuracy
from ..._model.source import Source
from ..graph.cpu import CpuModel
from ..graph.model import ModelGraph, Subgraph
from ..graph.ops import DEQUANTIZE, QUANTIZE, QUANTIZING, users_op_type

# Ops that the compiler folds into the node before them, which is the better name for the pair.
_MINOR = {*QUANTIZING, "Add", "BatchNormalization", "Cast", "Clip", "Identity", "Mul", "Relu"}
#: Ops that move values without computing on them.
MOVING = {"Flatten", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class TensorStats(NamedTuple):
    """The least and largest value, and the shape, that a tensor had in one run on the CPU.

    Those are `low`, `high` and `shape`. `is_float` says whether its dtype is a float.
    """

    low: float
    high: float
    shape: tuple[int, ...]
    is_float: bool


def find_observable(graph: ModelGraph, scratch: Path) -> list[str]:
    """Name the tensors that can be made outputs without splitting ops that the backend fuses.

    They are listed in the graph's order. ONNX Runtime writes an optimised copy of the model in the
    folder `scratch`, which shows the tensors that fusing leaves.
    """
    CpuModel(graph.proto, graph.folder, simplified_to=scratch / "simple.onnx")
    with Source.of_file(scratch / "simple.onnx").open() as view, reading(view, "") as simple:
        kept = {name for node in simple.nodes for name in node.outputs}
    (scratch / "simple.onnx.w").unlink(missing_ok=True)
    inner = {name for name in kept & graph.varying if not _is_inside_quantized_op(graph, name)}
    return [name for name in graph.producer_index if name in inner or name in graph.outputs]


def is_quantized(graph: ModelGraph, tensor: str) -> bool:
    """Whether a float tensor lies inside a quantized op, after a Dequantize or before a Quantize.

    The backend holds such a tensor as integers or not at all, so float16's limits do not apply to
    it.
    """
    is_read = bool(graph.consumers(tensor))
    return _is_dequantized(graph, tensor) or (is_read and _is_inside_quantized_op(graph, tensor))


def _is_dequantized(graph: ModelGraph, tensor: str) -> bool:
    return (node := graph.producer(tensor)) is not None and node.op_type == DEQUANTIZE


def _is_inside_quantized_op(graph: ModelGraph, tensor: str) -> bool:
    """Whether `tensor` comes from a Dequantize node, or is only read to be quantized.

    The backend fuses a Dequantize, an op and a Quantize into one integer op, so it never computes
    the float tensors between them. A Relu or a Clip may come before the Quantize. It is also True
    for a tensor that no node reads.
    """

    def quantizes(node: NodeProto) -> bool:
        after = graph.consumers(node.output[0]) if node.op_type in ("Relu", "Clip") else [node]
        return any(one.op_type == QUANTIZE for one in after)

    return _is_dequantized(graph, tensor) or all(map(quantizes, graph.consumers(tensor)))


def zero_point_of(graph: ModelGraph, tensor: str) -> int | None:
    """The zero point of a tensor of quantized integers, or None for any other tensor.

    `tensor` counts as quantized if a QuantizeLinear or a QLinear node in `graph` gives it. Zero
    points for each channel are averaged. One that is left out, or is not a weight, counts as 0.
    """
    node = graph.producer(tensor)
    if node is None or not re.match("QuantizeLinear|QLinear", node.op_type):
        return None
    held = node.input[-1] in graph.weights and len(node.input) > 2
    return int(graph.weight(node.input[-1]).astype(float).mean()) if held else 0


def computing_nodes(graph: ModelGraph, layer: Subgraph) -> list[NodeProto]:
    """The nodes that do the real work in `layer`, which the backend runs as one fused op.

    Nodes that only compute constants, and Quantize and Dequantize nodes, are left out, unless the
    layer has no others.
    """
    varying = [node for node in layer.nodes if not graph.varying.isdisjoint(node.output)]
    return [node for node in varying if node.op_type not in QUANTIZING] or varying or layer.nodes


def main_node(graph: ModelGraph, layer: Subgraph) -> NodeProto:
    """The node that best names `layer`, a few nodes that the backend runs as one fused op.

    For a Conv that is followed by a Relu, it is the Conv. Ops that the compiler folds into the node
    before them, such as Relu and Add, rank lowest, and those that only move values rank next. Among
    equals, the last node is chosen.
    """
    nodes = reversed(computing_nodes(graph, layer))
    return min(nodes, key=lambda node: 2 * (node.op_type in _MINOR) + (node.op_type in MOVING))


def layer_accuracy(node: NodeProto, error: float, own_error: float | None = None) -> LayerAccuracy:
    """Make the accuracy report's row for a layer, which is one op or a few fused ones.

    `node` is the layer's main node, and the row has the name and op type that the user knows it by.
    `error` is the layer's error against the CPU, including what earlier layers passed on.
    `own_error` is what this layer adds, if that was measured. Both are shares of its result's peak.
    """
    return LayerAccuracy(users_name(node.name), users_op_type(node), error, own_error)


def similar_nodes(graph: ModelGraph, node: NodeProto) -> list[NodeProto]:
    """The graph's nodes that have the same op type and attributes as `node`, including itself."""
    kind = node.op_type, node.attribute
    return [one for one in graph.nodes if (one.op_type, one.attribute) == kind]
