"""Finds hazards among the norms and Pow nodes that were not rewritten, as with rewrite=False."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from ..._formats.onnx.names import ADDED
from ..graph.model import ModelGraph
from ..graph.shapes import TensorFacts
from . import ON_THE_HOST, Hazard
from .formulas import may_raise_minus_zero
from .norms import match_length, match_norm
from .squares import SumOfSquares

_REMEDY = f"Leave out rewrite=False so that it is rewritten, or {ON_THE_HOST}."
_FUSED_BY_ONNX_RUNTIME = ["Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"]


def norm_and_power_hazards(nodes: Sequence[NodeProto], tensors: TensorFacts) -> Iterator[Hazard]:
    """Yield a hazard for each norm and Pow among `nodes` that needs a rewrite and got none.

    A norm that is written as separate ops overflows float16 when it squares, and is blamed on the
    node that squares. A Pow gives garbage when its base is negative zero.
    """
    graph = ModelGraph(ModelProto(), nodes=nodes)
    left = {node.name: node for node in nodes if _is_float_as_written(node, tensors)}
    norms: dict[str, list[NodeProto]] = defaultdict(list)
    fused = set()
    for node in left.values():
        found = match_norm(tensors, node) or match_length(tensors, node)
        if not found or not all(_is_as_written(one, tensors) for one in found.nodes):
            continue
        square, before = found.nodes[0], tensors.producer(found.nodes[0].input[0])
        if before and before.op_type == "DequantizeLinear" and square.op_type == "ReduceL2":
            continue  # it is computed in integers
        if _is_fused(found, node, graph, tensors):
            fused.add(square.name)
        producers = filter(None, map(tensors.producer, node.input))
        expands = [one for one in producers if one.op_type == "Expand"]
        norms[square.name] += [*found.nodes, *expands, node]
    for name, members in norms.items():
        if name not in fused:
            cause = "squares in float16 for a norm, which any value past 255 overflows"
            companions = dict.fromkeys(one.name for one in members if one.name != name)
            yield Hazard(name, cause, _REMEDY, tuple(companions))
    in_norms = {one.name for members in norms.values() for one in members}
    for name, node in left.items():
        if node.op_type == "Pow" and name not in in_norms and may_raise_minus_zero(tensors, node):
            cause = "gives garbage for -0, which is what float16 makes of a tiny negative value"
            yield Hazard(name, cause, _REMEDY)


def _is_as_written(node: NodeProto, tensors: TensorFacts) -> bool:
    """Whether a node is the user's own, which no rewrite has added or replaced."""
    name = node.output[0]
    return ADDED not in node.name and tensors.producer(name) is tensors.original_producer(name)


def _is_float_as_written(node: NodeProto, tensors: TensorFacts) -> bool:
    is_float = tensors.dtype(node.output[0]) in (np.float16, np.float32)
    return is_float and _is_as_written(node, tensors)


def _is_fused(found: SumOfSquares, end: NodeProto, graph: ModelGraph, tensors: TensorFacts) -> bool:
    """Whether ONNX Runtime will fuse a norm's separate ops into a LayerNormalization.

    It fuses only one exact sequence of ops, which normalizes the last axis and then applies a
    constant scale and bias. `end` is the norm's Div node, and `found` describes the standard
    deviation that it divides by.
    """
    nodes, shape = [*found.nodes, end], tensors.shape(found.x) or ()
    for _ in range(2):
        nodes += graph.consumers(nodes[-1].output[0])
    if [one.op_type for one in nodes] != _FUSED_BY_ONNX_RUNTIME:
        return False
    inner = [one.output[0] for one in nodes[:-1]]
    is_shared = any(name in tensors.outputs or len(graph.consumers(name)) > 1 for name in inner)
    weights = [name for one in nodes[-2:] for name in one.input if tensors.is_constant(name)]
    has_weights = [tensors.shape(name) for name in weights] == [shape[-1:]] * 2
    return found.centred and found.axes == (len(shape) - 1,) and has_weights and not is_shared
