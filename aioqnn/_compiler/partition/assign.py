"""Divides a model into parts, and decides which run on the backend and which on the host."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto

from ..graph.model import ModelGraph
from ..graph.ops import names_written
from .groups import NodeGroup, PartitionGraph
from .work import is_worth_offloading, operations

# Each reason completes a sentence that starts with the node's name.
DATA_SIZED = "gives a size that depends on the data, and QNN needs fixed shapes"
_UNSIZED = "gives a size that is known only when it runs, and QNN needs fixed shapes"
#: The reason for a node that is on the host only because of an earlier one.
FOLLOWS = "takes a tensor that cannot go to the backend"
TOO_SMALL = "is in a part too small to pay for a trip to the backend"

#: The ops whose output's size always depends on the data, whatever size the file declares.
SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}

_ON_THE_BACKEND = {
    *(TensorProto.BOOL, TensorProto.FLOAT, TensorProto.FLOAT16),
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
}


class PlannedPart(NamedTuple):
    """One part of a split model before it is compiled.

    `groups` lists its nodes, as tuples of the indexes of nodes that must stay together. With
    `on_host` they run on the host, and otherwise as one graph on the backend.
    """

    on_host: bool
    groups: list[NodeGroup]


def unsupported_nodes(graph: PartitionGraph) -> dict[str, str]:
    """Find the nodes that read or write a tensor whose type or shape QNN cannot take.

    Examples are a tensor of strings, an empty one, and one whose shape depends on the data. Weights
    are not examined. Returns a phrase that gives the reason for each node, by the node's name.
    """
    unfit, tainted = {}, set[str]()
    for node, names in zip(graph.nodes, graph.reads, strict=True):
        taken = [name for name in names if name not in graph.weights]
        if not tainted.isdisjoint(taken):
            unfit[node.name] = FOLLOWS
        elif reason := _why_unsupported(graph, node, taken):
            unfit[node.name] = reason
        by_data, written = node.op_type in SIZED_BY_DATA, names_written(node)
        tainted.update(name for name in written if by_data or _unsupported_type(graph, name))
    return unfit


def forget_sizes_by_data(proto: ModelProto) -> None:
    """Remove from `proto` the fixed shapes that it declares for tensors sized by the data.

    These are the results of a Compress, NonMaxSuppression, NonZero or Unique that depends on the
    model's inputs, and all tensors computed from them. A file may declare the shapes that one run
    happened to have, and ONNX Runtime's QNN provider would pad results to them with -1. A shape
    that already has an open axis is kept. Lengths that do not depend on the data are inferred again
    later.
    """
    graph = ModelGraph(proto)
    sized = (name for one in graph.nodes if one.op_type in SIZED_BY_DATA for name in one.output)
    tainted = graph.downstream(graph.varying.intersection(sized))
    for value in (*proto.graph.value_info, *proto.graph.output):
        dims = value.type.tensor_type.shape.dim if value.name in tainted else ()
        if all(dim.HasField("dim_value") for dim in dims):
            for dim in dims:
                dim.ClearField("dim_value")


def plan(
    graph: PartitionGraph, host: Mapping[str, str], *, every_part: bool = False
) -> tuple[list[PlannedPart], dict[str, str]]:
    """Divide a model into as few parts as possible, with the nodes named in `host` on the host.

    `host` maps each of those names to the reason. Unless `every_part` is set, a part too small to
    be worth a call to the backend moves to the host too. Returns the parts in running order, and
    why nodes are on the host, by node name. Those are the reasons in `host`, and one for the first
    node of each part that moved.
    """
    reasons, in_model = dict(host), operations(graph, graph.groups)
    hosted = {
        group
        for group in graph.groups
        if any(graph.nodes[at].name in host for at in graph.node_indexes([group]))
    }
    while True:
        parts = _alternating_parts(graph, hosted)
        offloaded = (part for part in parts if not part.on_host)
        small = [one for one in offloaded if not is_worth_offloading(graph, one.groups, in_model)]
        if not small or every_part:
            return parts, reasons
        for part in small:
            hosted.update(part.groups)
            reasons[graph.nodes[part.groups[0][0]].name] = TOO_SMALL


def _alternating_parts(graph: PartitionGraph, hosted: set[NodeGroup]) -> list[PlannedPart]:
    """Divide a model into parts that alternate between the host and the backend.

    They are returned in running order. The groups of nodes in `hosted` go to the host, and all
    others to the backend. Each group joins the earliest such part in which its inputs are ready.
    """
    ready: dict[str, int] = {}
    turns: dict[int, list[NodeGroup]] = defaultdict(list)
    for group in graph.groups:
        taken = (name for at in graph.node_indexes([group]) for name in graph.reads[at])
        turn = max((ready.get(name, 0) for name in taken), default=0)
        turn += (turn % 2 == 0) != (group in hosted)
        turns[turn].append(group)
        ready.update((name, turn) for at in group for name in names_written(graph.nodes[at]))
    return [PlannedPart(turn % 2 == 0, groups) for turn, groups in sorted(turns.items())]


def _why_unsupported(graph: PartitionGraph, node: NodeProto, taken: list[str]) -> str | None:
    """Say why QNN cannot take one of the tensors of `node`, or return None if it can take them all.

    The fault is a type that QNN lacks, or a shape that is empty or not fixed. The node's outputs
    are examined, and the tensors in `taken`, which are those that it reads apart from weights. The
    text is written to follow the node's name.
    """
    if node.op_type in SIZED_BY_DATA:
        return DATA_SIZED
    for verb, names in (("takes", taken), ("gives", names_written(node))):
        for name in names:
            if flaw := _unsupported_type(graph, name):
                return flaw if flaw == _UNSIZED else f"{verb} {flaw}, which QNN lacks"
    return None


def _unsupported_type(graph: PartitionGraph, name: str) -> str | None:
    """Describe what QNN cannot take about the tensor `name`, such as "an empty tensor".

    Returns None if QNN can take it.
    """
    kind = graph.declared(name).type
    if (holds := kind.WhichOneof("value")) not in ("tensor_type", None):
        return f"a value of type {holds.removesuffix('_type')}"
    if (element := kind.tensor_type.elem_type) and element not in _ON_THE_BACKEND:
        return f"a tensor of type {TensorProto.DataType.Name(element).lower()}"
    if (shape := graph.shape(name)) is None:
        return _UNSIZED
    return "an empty tensor" if 0 in shape else None
