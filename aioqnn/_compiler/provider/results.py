"""Reads the files that the QNN provider wrote, to get the compiled graph or why there is none."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..._formats.binary import describe
from ..._formats.onnx.dims import with_dims
from ..._formats.onnx.interface import Link, onnx_interface
from ..._formats.onnx.opnames import trace_ops
from ..._formats.onnx.reader import OnnxModel, Value, reading
from ..._model.interface import GraphInterface, Ops
from ..._model.model import Stages
from ..._model.source import Source
from ..._qnn.system import GraphInfo
from ..._subprocess.interruptions import interrupt_if_device_failed
from ..._subprocess.messages.spec import CompileSpec
from ..._words import quoted
from ...errors import ModelError, QnnError
from .. import dlc as composer
from .plugin import PROVIDER


class UnassignedNode(NamedTuple):
    """A node that ONNX Runtime's QNN provider left to the CPU.

    `name` is the one that it has after ONNX Runtime's optimisers, so it may not be the user's.
    `outputs` names its output tensors, and `reason` is the provider's own text. Either is empty if
    the provider did not tell.
    """

    name: str
    outputs: tuple[str, ...]
    reason: str


class Refused(NamedTuple):
    """The result of a compile in which the backend did not take the whole model as one graph.

    `nodes` are those that were left to the CPU, each with the reason. `outputs` names the model's
    outputs that no node computes at run time, such as constants. Both may be empty, which means
    that nothing in particular is known to be at fault.
    """

    nodes: Sequence[UnassignedNode]
    outputs: Sequence[str] = ()


class Failed(NamedTuple):
    """The result of a compile that ended in an error or a crash.

    `cause` is a phrase for the user, `crashed` says whether the child process died, and `log` has
    lines that the compiler printed.
    """

    cause: str
    crashed: bool = False
    log: tuple[str, ...] = ()


def collect_binary(
    spec: CompileSpec, given: OnnxModel, folder: Path, binary: Path
) -> GraphInterface | Refused:
    """Move the context binary that ONNX Runtime's QNN provider wrote in `folder` to `binary`.

    `given` is the ONNX model that was compiled, and `spec` says how to compile it. Returns the
    graph's inputs, outputs and ops, or `Refused` if the provider did not make one graph of the
    whole model.
    """
    result = Source.of_file(folder / "compiled.onnx")
    with result.open() as view, reading(view, result.label) as model:
        contexts = [node for node in model.nodes if node.op_type == "EPContext"]
        others = [(one.name, one.outputs) for one in model.nodes if one.op_type != "EPContext"]
        computed = {name for node in model.nodes for name in node.outputs}
        fixed = [value.name for value in model.outputs if value.name not in computed]
        if others or fixed or len(contexts) != 1:
            return _refused(folder, others, fixed)
        attributes = {name: one.text(4) for name, one in contexts[0].attributes().items()}
        inputs, outputs, edges = model.inputs, model.outputs, contexts[0].inputs + tuple(computed)
    pairs = attributes.get("io_name_overrides", "").split(";")
    renamed = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    links = {name: Link(renamed.get(name, name)) for name in edges}
    (folder / attributes["ep_cache_context"]).replace(binary)
    sides = ([(value, links.get(value.name)) for value in side] for side in (inputs, outputs))
    graph = _graph_in(spec, binary)
    return onnx_interface(spec.label, graph, next(sides), next(sides), _ops(folder, given))


def compose(
    spec: CompileSpec,
    given: OnnxModel,
    subgraphs: Sequence[Any],
    folder: Path,
    binary: Path,
    stages: Stages,
) -> GraphInterface | Refused | Failed:
    """Compile the DLC file that ONNX Runtime's QNN provider wrote in `folder` to a context binary.

    That is written to the path `binary`. `spec` has the target and the model's dimensions. `given`
    is the ONNX model that the DLC file came from, and `subgraphs` is ONNX Runtime's record of which
    provider took each node. Timings are added to `stages`. Returns the graph's inputs, outputs and
    ops. It returns `Refused` instead if the provider did not take the whole model, and `Failed` if
    the backend gives an error.

    A DLC file drops the punctuation from tensors' names, so `ModelError` is raised if two inputs or
    two outputs differ only in that.
    """
    if (refused := unassigned_nodes(subgraphs, folder)).nodes or len(subgraphs) != 1:
        return refused._replace(outputs=[] if subgraphs else [one.name for one in given.outputs])
    try:
        dlc = next(folder.glob("*.dlc"))
        stages += composer.compose(dlc, True, spec.label, spec.target, binary)[1]
    except QnnError as error:
        interrupt_if_device_failed(error)
        return Failed(error.args[0].rstrip("."))
    graph = _graph_in(spec, binary)

    def links(values: Sequence[Value], natives: set[str]) -> list[tuple[Value, Link | None]]:
        names = [_dlc_name(value.name) for value in values]
        if alike := [value.name for value in values if names.count(_dlc_name(value.name)) > 1]:
            raise ModelError(
                f"{spec.label} has names that differ only in punctuation, which is lost when it "
                f"is compiled for this backend: {quoted(alike)}. Rename them."
            )
        found = {_dlc_name(native): Link(native) for native in natives}
        return [(with_dims(one, spec.dims), found.get(_dlc_name(one.name))) for one in values]

    inputs = links(given.inputs, {tensor.name for tensor in graph.inputs})
    outputs = links(given.outputs, {tensor.name for tensor in graph.outputs})
    if fixed := [value.name for value, link in outputs if link is None]:
        return Refused((), fixed)
    return onnx_interface(spec.label, graph, inputs, outputs, _ops(folder, given))


def unassigned_nodes(subgraphs: Sequence[Any], folder: Path) -> Refused:
    """List the nodes that ONNX Runtime did not assign to its QNN provider.

    `subgraphs` is a session's record of which provider took each node. The reasons are read from
    the trace that the QNN provider wrote in `folder`.
    """
    left = (node for one in subgraphs if one.ep_name != PROVIDER for node in one.get_nodes())
    return _refused(folder, [(node.name, ()) for node in left], ())


def _dlc_name(name: str) -> str:
    """The name that a tensor gets in a DLC file.

    Each byte of punctuation or of non-ASCII text becomes an underscore.
    """
    return re.sub(rb"\W", b"_", name.encode()).decode()


def _graph_in(spec: CompileSpec, binary: Path) -> GraphInfo:
    label = f"the binary compiled from {spec.label}"
    return describe(Source.of_file(binary), label, spec.target.system_library).graphs[0]


def _trace(folder: Path) -> Any:
    return json.loads((folder / "qnn_op_trace.json").read_bytes())


def _refused(
    folder: Path, nodes: Sequence[tuple[str, tuple[str, ...]]], outputs: Sequence[str]
) -> Refused:
    """Make a `Refused` of the `nodes` left to the CPU and the `outputs` that no node computes.

    Each node is given as its name and its outputs. Its reason is read from the trace that ONNX
    Runtime's QNN provider wrote in `folder`.
    """
    try:
        reasons = {one["node_name"]: one["reason"] for one in _trace(folder)["unsupported_nodes"]}
    except (OSError, ValueError, KeyError):
        reasons = {}
    left = [UnassignedNode(name, written, reasons.get(name, "")) for name, written in nodes]
    return Refused(left, outputs)


def _ops(folder: Path, model: OnnxModel) -> Ops:
    try:
        [graph] = _trace(folder)["subgraph_traces"]
        return trace_ops(graph["op_mappings"], model.nodes)
    except (OSError, ValueError, KeyError):
        return {}  # another version of the provider: profiles then show QNN's names
