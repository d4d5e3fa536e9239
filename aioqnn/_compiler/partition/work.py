"""Estimates how much a part computes, and whether that is worth a call to the backend."""

import math
from collections.abc import Iterable, Sequence

from onnx import NodeProto

from ..graph.ops import (
    DEQUANTIZE,
    QUANTIZE,
    is_product,
    multiplications,
    names_read,
    names_written,
    nested_graphs,
)
from ..graph.weights import tensors_in
from .groups import NodeGroup, PartitionGraph

# A call to the backend takes tens of microseconds however little it does. One core of the host
# does about this many operations in that time.
_CALL_OVERHEAD = 100_000
# Users expect a small model to use the backend too, so a part with 1/20 of the model's work is
# exempt from that minimum.
_MAIN_PARTS = 20

_MOVING = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    *(QUANTIZE, DEQUANTIZE),
}


def operations(graph: PartitionGraph, groups: Iterable[NodeGroup]) -> int:
    """Estimate how many arithmetic operations the nodes in `groups` do in one run of the model."""
    return sum(_operations(graph, graph.nodes[at]) for group in groups for at in group)


def is_worth_offloading(graph: PartitionGraph, groups: Sequence[NodeGroup], in_model: int) -> bool:
    """Whether a part made of the nodes in `groups` does enough work to run on the backend.

    It must have an input, and do more operations than it has input and output values, since the
    host could compute that much while copying them. It must also do 100,000 operations, which
    outweigh the cost of a call, or else a twentieth of `in_model`, which is the number in the whole
    model.
    """
    inputs, outputs = graph.edges(groups)
    work, handed = operations(graph, groups), sum(_size(graph, name) for name in inputs + outputs)
    return bool(inputs) and work > handed and work >= min(_CALL_OVERHEAD, in_model / _MAIN_PARTS)


def _size(graph: PartitionGraph, name: str) -> int:
    return 0 if (shape := graph.shape(name)) is None else math.prod(shape)


def _operations(graph: PartitionGraph, node: NodeProto) -> int:
    """Estimate how many arithmetic operations one node does.

    A convolution or a matrix product counts its multiplications, and a node that only moves values
    counts nothing. Most others count one for each value.
    """
    if node.op_type in _MOVING or not node.input:
        return 0
    taken = _size(graph, node.input[0])
    given = max(_size(graph, name) for name in names_written(node))
    if any(nested_graphs(node)):
        # The sizes inside an If or a Loop are not known, but it multiplies by each of its weights.
        weights = [graph.weights[name] for name in names_read(node) if name in graph.weights]
        weights += [one for inner in nested_graphs(node) for one in tensors_in(inner)]
        return max(taken, given, sum(math.prod(one.dims) for one in weights))
    if is_product(node):
        return multiplications(node, lambda name: graph.shape(name) or (0,), given)
    return max(taken, given)
