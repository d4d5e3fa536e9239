"""Writing compiled parts, and the host's nodes between them, as one EPContext model."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto, NodeProto, helper

from ..._formats.onnx.names import ADDED, described, users_name
from ..._model.interface import GraphInterface
from ..._model.model import Stage
from ..._model.parts import HOST, PARTS_KEY, PartNotes
from ...profile._details import OpTable
from ..graph.tensors import users_op_type
from ..graph.weights import embed, tensors_in
from ..provider.details import on_the_host
from .assign import FOLLOWS, Part
from .flow import Flow, gives
from .work import operations

_DOMAIN = "com.microsoft"
_CONSTANT = "is an output that never changes, which a QNN graph cannot have"


class Compiled(NamedTuple):
    """A graph, in a context binary of its own. Its ports are named after the ONNX tensors."""

    binary: Path
    graph: GraphInterface
    sdk: str
    stages: Sequence[Stage] = ()


def joined_model(
    flow: Flow,
    parts: Sequence[tuple[Part, Compiled | None]],
    reasons: Mapping[str, str],
    weights_folder: Path,
) -> ModelProto:
    """The host's nodes are the model's own, as no optimiser has touched them, so they run on any
    machine. They come in the order of running, with their weights embedded.
    """
    nodes: list[NodeProto] = []
    inside: dict[str, list[str]] = {}
    ops, blamed, written = {}, dict[str, str](), set[int]()
    work: dict[str, int] = {}
    for part, compiled in parts:
        members = flow.members(part.units)
        if compiled:
            nodes.append(context := _context(compiled))
            if context.name in inside:  # the provider may give its graphs one name
                context.name += f"_{len(inside)}"
            inside[context.name] = _names(flow.nodes[at] for at in members)
            ops[context.name] = compiled.graph.ops
            work[context.name] = operations(flow, part.units)
            continue
        work |= {flow.nodes[unit[0]].name: operations(flow, [unit]) for unit in part.units}
        hosted = [flow.nodes[at] for at in members if at not in written]
        written.update(members)
        nodes += hosted
        given = {node.name: reasons[node.name] for node in hosted if node.name in reasons}
        causes = {name: reason for name, reason in given.items() if reason != FOLLOWS}
        blamed |= causes or dict(list(given.items())[:1])
    model = flow.model_of(nodes, flow.inputs, flow.outputs)
    blamed |= _give_constants(flow, model)
    inner = (name for node in nodes for name in gives(node) if name not in flow.outputs)
    model.graph.value_info.extend(flow.declared(name) for name in inner if name in flow.types)
    for tensor in tensors_in(model.graph):
        embed(tensor, weights_folder)
    kinds = {node.name: users_op_type(node) for node in model.graph.node}
    blamed = {name: f"{described(name, kinds[name])} {why}" for name, why in blamed.items()}
    ops[HOST] = OpTable({}, on_the_host((flow.nodes[at] for at in sorted(written)), flow.types))
    return _noted(model, PartNotes(inside, ops, blamed, work))


def _give_constants(flow: Flow, model: ModelProto) -> dict[str, str]:
    """Have a node give each output that is a constant, so that every output is some part's."""
    graph, reasons = model.graph, {}
    fixed = {name: flow.constants[name] for name in flow.outputs if name in flow.constants}
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name in fixed:
            del graph.initializer[at]
    read = {name for names in flow.reads for name in names}
    for name, tensor in fixed.items():
        held = graph.initializer.add()
        held.CopyFrom(tensor)
        held.name = f"{name}{ADDED}0"
        node = helper.make_node("Identity", [held.name], [name], f"Constant->{name}")
        graph.node.insert(0 if name in read else len(graph.node), node)
        reasons[node.name] = _CONSTANT
    return reasons


def _context(compiled: Compiled) -> NodeProto:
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


def _noted(model: ModelProto, notes: PartNotes) -> ModelProto:
    if all(one.domain != _DOMAIN for one in model.opset_import):
        model.opset_import.add(domain=_DOMAIN, version=1)
    model.producer_name = "aioqnn"
    helper.set_model_props(model, {PARTS_KEY: notes.to_text()})
    return model
