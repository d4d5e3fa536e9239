"""Joins the compiled parts and the host's nodes into one EPContext model."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, NodeProto, helper

from ..._formats.onnx.names import ADDED, described, users_name
from ..._model.interface import GraphInterface
from ..._model.model import Stage
from ..._model.parts import HOST, PARTS_KEY, PartNotes
from ...profile._details import OpTable
from ..graph.ops import names_written, users_op_type
from ..graph.weights import embed, tensors_in
from ..provider.details import host_details
from .assign import FOLLOWS, PlannedPart
from .groups import PartitionGraph
from .work import operations

_DOMAIN = "com.microsoft"
_CONSTANT = "is an output that never changes, which a QNN graph cannot have"


class Compiled(NamedTuple):
    """The result of a compile that succeeded: a context binary that holds one graph.

    `binary` is its path. `graph` describes that graph's inputs and outputs, under the names of the
    ONNX tensors, and its ops. `sdk` is the version of the SDK that compiled it, and `stages` has
    the timings of the compile's steps.
    """

    binary: Path
    graph: GraphInterface
    sdk: str
    stages: Sequence[Stage] = ()


def joined_model(
    graph: PartitionGraph,
    parts: Sequence[tuple[PlannedPart, Compiled | None]],
    reasons: Mapping[str, str],
) -> ModelProto:
    """Join the parts of a split model into one EPContext model, with the host's weights embedded.

    `graph` is the whole model. `parts` lists its parts in running order, each with its compiled
    graph, or with None if it runs on the host. Each compiled graph becomes an EPContext node, which
    refers to its context binary by file name. `reasons` says, by node name, why nodes are on the
    host, and is stored in the model's metadata. The host's nodes are the model's own, untouched by
    any optimiser, so they run on any machine.
    """
    nodes: list[NodeProto] = []
    inside: dict[str, list[str]] = {}
    ops, blamed, written = {}, dict[str, str](), set[int]()
    work: dict[str, int] = {}
    for part, compiled in parts:
        node_indexes = graph.node_indexes(part.groups)
        if compiled:
            nodes.append(context := _context_node(compiled))
            if context.name in inside:  # the provider may give its graphs one name
                context.name += f"_{len(inside)}"
            inside[context.name] = _names(graph.nodes[at] for at in node_indexes)
            ops[context.name] = compiled.graph.ops
            work[context.name] = operations(graph, part.groups)
            continue
        work |= {graph.nodes[group[0]].name: operations(graph, [group]) for group in part.groups}
        hosted = [graph.nodes[at] for at in node_indexes if at not in written]
        written.update(node_indexes)
        nodes += hosted
        given = {node.name: reasons[node.name] for node in hosted if node.name in reasons}
        causes = {name: reason for name, reason in given.items() if reason != FOLLOWS}
        blamed |= causes or dict(list(given.items())[:1])
    inputs, outputs = map(graph.declared, graph.inputs), map(graph.declared, graph.outputs)
    model = graph.model_of(nodes, inputs, outputs)
    blamed |= _add_constant_outputs(graph, model)
    inner = (name for node in nodes for name in names_written(node) if name not in graph.outputs)
    model.graph.value_info.extend(graph.declared(name) for name in inner if name in graph.types)
    for tensor in tensors_in(model.graph):
        embed(tensor, graph.folder)
    kinds = {node.name: users_op_type(node) for node in model.graph.node}
    blamed = {name: f"{described(name, kinds[name])} {why}" for name, why in blamed.items()}
    ops[HOST] = OpTable({}, host_details((graph.nodes[at] for at in sorted(written)), graph.types))
    return _with_notes(model, PartNotes(inside, ops, blamed, work))


def _add_constant_outputs(graph: PartitionGraph, model: ModelProto) -> dict[str, str]:
    """Add an Identity node to `model` for each output that is a constant in `graph`.

    The host then produces those outputs. Returns the reason why each added node is on the host, by
    the node's name.
    """
    joined, reasons = model.graph, {}
    fixed = {name: graph.weights[name] for name in graph.outputs if name in graph.weights}
    for at in reversed(range(len(joined.initializer))):
        if joined.initializer[at].name in fixed:
            del joined.initializer[at]
    read = {name for names in graph.reads for name in names}
    for name, tensor in fixed.items():
        held = joined.initializer.add()
        held.CopyFrom(tensor)
        held.name = f"{name}{ADDED}0"
        node = helper.make_node("Identity", [held.name], [name], f"Constant->{name}")
        joined.node.insert(0 if name in read else len(joined.node), node)
        reasons[node.name] = _CONSTANT
    return reasons


def _context_node(compiled: Compiled) -> NodeProto:
    """Make the EPContext node that stands for a compiled graph.

    The node refers to the context binary by its file name, and does not embed it.
    """
    graph = compiled.graph
    inputs = [port for port in graph.inputs if port.native is not None]
    renamed = [port for port in (*inputs, *graph.outputs) if port.native != port.info.name]
    return helper.make_node(
        "EPContext",
        [port.info.name for port in inputs],
        [port.info.name for port in graph.outputs],
        name=graph.native_name,
        domain=_DOMAIN,
        embed_mode=0,
        ep_cache_context=compiled.binary.name,
        ep_sdk_version=compiled.sdk,
        io_name_overrides="".join(f"{port.info.name}={port.native};" for port in renamed) or None,
        main_context=1,
        partition_name=graph.native_name,
        source="QNNExecutionProvider",
    )


def _names(nodes: Iterable[NodeProto]) -> list[str]:
    return list(dict.fromkeys(users_name(node.name) for node in nodes))


def _with_notes(model: ModelProto, notes: PartNotes) -> ModelProto:
    if all(one.domain != _DOMAIN for one in model.opset_import):
        model.opset_import.add(domain=_DOMAIN, version=1)
    model.producer_name = "aioqnn"
    helper.set_model_props(model, {PARTS_KEY: notes.to_text()})
    return model
