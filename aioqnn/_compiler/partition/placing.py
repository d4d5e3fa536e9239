"""Compiles a plain ONNX model for the backend: whole if possible, and otherwise in parts."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto
from onnx.checker import MAXIMUM_PROTOBUF

from ..._formats.onnx.reader import reading
from ..._formats.onnx.sizes import check_sizes, sized_tensors
from ..._model.host_work import NO_FLOATS
from ..._subprocess.log import in_utf8
from ..._subprocess.messages.spec import Built, CompileSpec
from ...errors import ModelError
from ..graph.model import ModelGraph
from ..provider.compile import cause_of
from ..provider.results import Failed, Refused
from ..simplify import Prepared, inferred_values, prepared
from . import refusals
from .assign import PlannedPart, plan, unsupported_nodes
from .folding import partition_graph
from .groups import PartitionGraph
from .joining import Compiled, joined_model
from .trials import Outcome, Trials, refused_nodes

# In attention, inner tensors grow as the square of the dims. If the product of the dims is below
# this, none can be too large, so their sizes are not inferred.
_LARGE_DIMS = 4096
# What ONNX Runtime logs when a shape noted in the file is not the one that the inputs lead to.
_STALE_SHAPES = b"Error merging shape info"


def prepare_and_try(
    spec: CompileSpec, scratch: Path, on_prepared: Callable[[Prepared, bool], None]
) -> tuple[Prepared, bool]:
    """Fix a model's dimensions, apply its rewrites, and try compiling it as one graph.

    `spec` has the model's file, dimensions, target and options. The compile's result is not
    returned, but kept in the folder `scratch`, where `place_prepared` finds it. Returns the
    prepared model, and whether the shapes that its file declares turned out wrong. If they did, the
    model has been prepared again without them.

    `on_prepared` is called once, just before the compile, so that other work can start early. It
    gets the prepared model, and whether its declared shapes are already known to be wrong.
    """
    trials = Trials(spec, scratch)
    model = prepared_for(spec, trials.stale, scratch)
    on_prepared(model, trials.stale)
    compiled = isinstance(trials.whole(model.proto, model.folder), Compiled)
    log = scratch / "log"
    if not compiled and not trials.stale and _STALE_SHAPES in in_utf8(log.read_bytes()):
        trials.distrust_declared_sizes()
        model = prepared_for(spec, True, scratch)
    return model, trials.stale


def place_prepared(spec: CompileSpec, model: Prepared, folder: Path, log: Path) -> Built:
    """Compile `model` into `folder`, whole or in parts, and return what was written there.

    `spec` has the target, the load's options, and any nodes that must run on the host. If there are
    no such nodes and the model compiles as one graph, the result describes that graph. Otherwise
    the model is split into parts with some nodes on the host, and the result has the path of an
    EPContext model that joins them. `ModelError` is raised if it must be split and the options
    allow no CPU fallback, if splitting fails, or if the backend does not start.

    No other model may use `folder`. `log` is the file that this process prints to, which is read
    for the backend's messages.
    """
    trials, file = Trials(spec, folder), folder / "compiled.onnx"
    is_split = spec.every_part and spec.host  # a search's subgraph, which is known to compile
    outcome = Refused(()) if is_split else trials.whole(model.proto, model.folder)
    if not isinstance(outcome, Compiled):
        refusals.check_log(spec, log.read_bytes())
    elif not spec.host:
        return Built(file, outcome.graph, outcome.stages)
    if not spec.options.fallback:
        raise _refusal(spec, model, outcome, trials, folder, log.read_bytes())
    file.write_bytes(_split(spec, model, outcome, trials, folder, log).SerializeToString())
    return Built(file, None)


def prepared_for(spec: CompileSpec, stale: bool, scratch: Path) -> Prepared:
    """Read a model, fix its dimensions and apply its rewrites, ready for compiling.

    `spec` has the model's file, dimensions, target and options. With `stale`, the shapes that the
    file declares for inner tensors and outputs are ignored. `scratch` is a folder for temporary
    files. Raises an error if the dimensions would make a tensor too large.
    """
    source, dims, backend = spec.source, spec.dims, spec.target.backend
    with source.open() as view, reading(view, spec.label) as model:
        if math.prod(dims.values()) >= _LARGE_DIMS:
            check_sizes(spec.label, sized_tensors(model, inferred_values(view, model, dims)), dims)
        result = prepared(source, model, dims, backend, rewrite=spec.options.rewrite, stale=stale)
    if not re.search("[\ud800-\udfff]", str(result.folder)):
        return result
    (link := scratch / "folder").unlink(missing_ok=True)  # ONNX Runtime takes only Unicode paths
    link.symlink_to(result.folder)
    return result._replace(folder=link)


def _partition_graph(
    spec: CompileSpec, model: Prepared, outcome: object, scratch: Path
) -> PartitionGraph:
    """Build the graph from which the parts of `model` are cut, with its constants folded.

    `spec` has the model's name and dimensions, and `scratch` is a folder for temporary files.
    Raises `ModelError` if the CPU cannot load the model. `outcome`, the result of compiling the
    model whole, serves only that error: if the compile failed too, its cause is given in place of
    the CPU's.
    """
    try:
        return partition_graph(spec, ModelGraph(model.proto, model.folder), scratch)
    except OSError:
        raise
    except Exception as error:  # its errors share no base class
        failure = outcome if isinstance(outcome, Failed) else Failed(cause_of(error))
        raise refusals.model_error(spec, failure) from None


def _refusal(
    spec: CompileSpec,
    model: Prepared,
    outcome: Outcome,
    trials: Trials,
    scratch: Path,
    printed: bytes,
) -> ModelError:
    """Make the error for a model that cannot run wholly on the backend, and has no fallback.

    It names the first node or the outputs at fault. `spec` says how to compile the model, and
    `outcome` is the result of compiling it whole. If that names no node, `trials` compiles pieces
    of the model to find one. `scratch` is a folder for temporary files, and `printed` is the
    child's log so far.
    """
    nodes = list(model.proto.graph.node)
    if isinstance(outcome, Compiled):
        return refusals.node_error(spec, nodes, spec.host, printed)
    if isinstance(outcome, Refused):
        if faults := refused_nodes(outcome, nodes):
            return refusals.node_error(spec, nodes, faults, printed)
        if outcome.outputs:
            return refusals.outputs_error(spec, outcome.outputs)
    graph = _partition_graph(spec, model, outcome, scratch)
    if not graph.groups:
        return refusals.outputs_error(spec, graph.outputs)
    faults, outcome = trials.find_failing_node(graph, graph.groups, outcome)
    log = outcome.log if isinstance(outcome, Failed) else ()
    return refusals.node_error(spec, nodes, faults, printed, log)


def _split(
    spec: CompileSpec, model: Prepared, whole: Outcome, trials: Trials, scratch: Path, log: Path
) -> ModelProto:
    """Split a model, and return an EPContext model of its compiled parts and the host's nodes.

    Nodes move to the host until every other part compiles. So does a part that is too small to be
    worth a call to the backend, unless `spec.every_part` is set. `spec` says what to compile, and
    may name nodes for the host already. `whole` is the result of compiling the model as one graph,
    and `trials` compiles the parts. `scratch` is a folder for temporary files, and `log` is the
    file that this process prints to.

    Raises `ModelError` if the CPU cannot load the model, or if the host's nodes have over 2 GiB of
    weights.
    """
    graph = _partition_graph(spec, model, whole, scratch)
    known: Mapping[str, str] = unsupported_nodes(graph) | dict(spec.host)
    if isinstance(whole, Refused):
        trials.faults |= refused_nodes(whole, graph.nodes)
    while True:  # each round puts more nodes on the host
        host = {**trials.faults, **known}
        # However small a model is, the node that failed its compile is the reason to give.
        is_unexplained = isinstance(whole, Failed) and not host
        parts, reasons = plan(graph, host, every_part=spec.every_part or is_unexplained)
        done: list[tuple[PlannedPart, Compiled | None]] = []
        found: dict[str, str] = {}
        for part in parts:
            outcome = None if part.on_host else trials.part(graph, part.groups)
            if isinstance(outcome, Compiled | None):
                done.append((part, outcome))
                continue
            nodes = [graph.nodes[at] for at in graph.node_indexes(part.groups)]
            faults = refused_nodes(outcome, nodes) if isinstance(outcome, Refused) else {}
            found |= faults or trials.find_failing_node(graph, part.groups, outcome)[0]
        if not found:
            break
        trials.faults |= found
    if refusals.lacks_floats(log.read_bytes()):
        floats = (node.name for node in graph.nodes if _gives_floats(graph, node))
        reasons |= {name: NO_FLOATS for name in floats if name in trials.faults}
    result = joined_model(graph, done, reasons)
    if sum(tensor.ByteSize() for tensor in result.graph.initializer) >= MAXIMUM_PROTOBUF:
        raise refusals.host_weights_error(spec)
    return result


def _gives_floats(graph: PartitionGraph, node: NodeProto) -> bool:
    kinds = (graph.declared(name).type.tensor_type.elem_type for name in node.output)
    return any(kind in (TensorProto.FLOAT, TensorProto.FLOAT16) for kind in kinds)
