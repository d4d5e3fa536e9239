"""Tries compiling parts of a model, and finds the nodes that do not compile.

Each trial is a step of the crash journal. If the compiler crashes, the next child process repeats
the same trials, and reads the earlier results from the journal.
"""

import hashlib
import pickle
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from onnx import ModelProto, NodeProto, ValueInfoProto

from ..._formats.onnx.opnames import original_node
from ..._model.interface import GraphInterface
from ..._model.model import Stages
from ..._subprocess.interruptions import (
    Interruption,
    interrupt_if_logged,
    is_memory_tight,
    out_of_memory,
)
from ..._subprocess.journal import Failure, Journal
from ..._subprocess.messages.spec import BINARY, CompileSpec
from ..._subprocess.run import printed_since, printed_so_far
from ..graph.ops import DEQUANTIZE, QUANTIZE, names_written
from ..provider.compile import ask_for_refusals, compile_graph
from ..provider.results import Failed, Refused
from .assign import DATA_SIZED, SIZED_BY_DATA
from .groups import NodeGroup, PartitionGraph
from .joining import Compiled

Outcome: TypeAlias = Compiled | Refused | Failed

# With fewer nodes than this, compiling takes little longer than asking what would be refused.
_WORTH_ASKING = 200
# Asking takes over half as long as compiling, which is wasted on a model of only these ops.
_SELDOM_REFUSED = {
    *("Add", "BatchNormalization", "Cast", "Clip", "Concat", "Constant", "ConstantOfShape", "Conv"),
    *("Div", "Equal", "Erf", "Expand", "Flatten", "Gather", "Gelu", "Gemm", "GlobalAveragePool"),
    *("HardSigmoid", "Identity", "LayerNormalization", "MatMul", "MaxPool", "Mul", "Pow"),
    *("ReduceMean", "Relu", "Reshape", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "Sqrt"),
    *("Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze", "Where"),
}
# Once this many different nodes of one op type have failed, its other nodes are assumed to fail.
_ENOUGH_OF_AN_OP = 3
# The provider's words that add nothing to "refused".
_NO_REASON = r"(?s)Operators of type .* not supported.*|Failed to add (fused \w+ )?node.*"


class Trials:
    """Tries compiling one model, whole or in pieces, and remembers which nodes do not compile.

    It is made from a `CompileSpec`, which has the target and the options, and a folder `scratch`.
    Its binaries and its state are kept there, so that no compile is repeated and a new child can go
    on after a crash. `faults` has the reason for each failing node by name, and `stale` says that
    the shapes which the file declares have turned out wrong.
    """

    def __init__(self, spec: CompileSpec, scratch: Path) -> None:
        self._spec, self._scratch, self._journal = spec, scratch, Journal(scratch)
        self._state = scratch / "trials"
        #: Whether the sizes that the file declares have turned out wrong.
        self.stale = False
        #: The nodes that are known not to compile, and why.
        self.faults: dict[str, str] = {}
        self._found: dict[str, set[str]] = {}  # by op type, the nodes found by bisecting
        if self._state.exists():
            self.stale, self.faults, self._found = pickle.loads(self._state.read_bytes())

    def distrust_declared_sizes(self) -> None:
        """Record that the shapes which the ONNX file declares are wrong.

        The failing nodes that were found while trusting those shapes are forgotten.
        """
        self.stale, self.faults, self._found = True, {}, {}
        self._save()

    def whole(self, model: ModelProto, weights_folder: Path) -> Outcome:
        """Try compiling the whole `model` as one graph.

        Its external weights are in `weights_folder`. Returns the compiled graph, or what the
        backend refused, or why the compile failed. A model with an empty input is not tried, and
        gives a `Refused` that lists nothing. Once a compile has been tried, later calls get its
        result whatever `model` is, until `distrust_declared_sizes` is called.
        """
        if any(_is_empty(value) for value in model.graph.input):
            return Refused(())
        return self._try(BINARY, lambda: model, weights_folder)

    def part(self, graph: PartitionGraph, groups: Sequence[NodeGroup]) -> Outcome:
        """Try compiling the nodes in `groups`, cut out of `graph`, as one graph.

        Returns the compiled graph, or what the backend refused, or why the compile failed.
        """
        whole = self._whole_outcome()
        if len(groups) == len(graph.groups) and isinstance(whole, Failed) and whole.crashed:
            return whole  # compiling it again would crash another process
        key = hashlib.sha256(repr(list(groups)).encode()).hexdigest()[:16]
        return self._try(f"part-{key}.bin", lambda: graph.extract(groups), graph.folder)

    def find_failing_node(
        self, graph: PartitionGraph, groups: Sequence[NodeGroup], outcome: Refused | Failed
    ) -> tuple[dict[str, str], Refused | Failed]:
        """Find the first group of nodes in `groups` that fails to compile, by bisecting the list.

        Each group has the indexes in `graph` of nodes that stay together, such as an op and its
        Quantize. `outcome` is how the whole list failed.

        Returns two things. The first maps node names to reasons, and has that group's first node.
        If the group fails by itself too, it also has the first node of each later group of `graph`
        that is assumed to fail. Those are the groups with the same ops, attributes, types, shapes
        and small weights. Once three nodes of one op type have been found to fail by themselves,
        they are all later groups of that op type. The second is the result of the compile that
        showed the failure.
        """
        failures = {len(groups): outcome}

        def fails(count: int) -> bool:
            if not isinstance(result := self.part(graph, groups[:count]), Compiled):
                failures[count] = result
            return count in failures

        count = 1 + bisect_left(range(1, len(groups)), True, key=fails)
        group, outcome = groups[count - 1], failures[count]
        node, alone = graph.nodes[group[0]], self.part(graph, [group])
        if isinstance(alone, Compiled):
            reason = _reason(node, outcome)
            return {node.name: f"{reason}, together with the nodes before it"}, outcome
        faults, like = {node.name: _reason(node, alone)}, _signature(graph, group)
        (found := self._found.setdefault(node.op_type, set())).add(node.name)
        for later in graph.groups[graph.groups.index(group) + 1 :]:
            if (other := graph.nodes[later[0]]).op_type != node.op_type:
                continue
            if _signature(graph, later) == like:
                faults[other.name] = faults[node.name]
            elif len(found) >= _ENOUGH_OF_AN_OP:
                faults[other.name] = "is of an op that failed to compile several times before it"
        return faults, alone

    def _try(self, name: str, model: Callable[[], ModelProto], weights_folder: Path) -> Outcome:
        """Try one compile as a step of the journal, so that a crash gives a `Failed` result.

        Calling `model` makes the ONNX model, whose external weights are in `weights_folder`. `name`
        is the file name of its context binary. Returns the compiled graph, or what the backend
        refused, or why the compile failed.
        """

        def trial(_: Path) -> Outcome:
            binary, given, stages = self._scratch / name, model(), Stages()
            start = printed_so_far()
            refused = self._refused_in_advance(given, weights_folder)
            result = refused or compile_graph(self._spec, given, weights_folder, binary, stages)
            self._save()
            if isinstance(result, GraphInterface):
                return Compiled(binary, result, self._spec.target.build_id, stages)
            interrupt_if_logged(f"{result}\n{printed_since(start)}")
            if isinstance(result, Failed) and is_memory_tight():
                raise Interruption(out_of_memory())
            return result

        return _outcome(self._journal.attempt(("trial", self.stale, name), trial))

    def _whole_outcome(self) -> Outcome | None:
        """The result of compiling the whole model, or None if that has not been tried."""
        found = self._journal.result(("trial", self.stale, BINARY))
        return _outcome(found) if isinstance(found, Outcome | Failure) else None

    def _refused_in_advance(self, model: ModelProto, weights_folder: Path) -> Refused | None:
        """Ask which nodes of a large `model` the backend would refuse, before compiling it.

        ONNX Runtime's QNN provider compiles everything that it accepts, which is wasted if the
        model must then be split. `weights_folder` holds the model's external weights. Returns the
        refused nodes, or None if there are none.

        It also returns None, without asking, if the model has under 200 nodes, may not be split, or
        is cut from one that is known to compile. The first try of the whole model does not ask
        either if all its ops are of common types that are seldom refused.
        """
        spec, whole = self._spec, self._whole_outcome()
        accepted = spec.every_part or isinstance(whole, Compiled)
        if accepted or not spec.options.fallback or len(model.graph.node) < _WORTH_ASKING:
            return None
        if whole is None and all(node.op_type in _SELDOM_REFUSED for node in model.graph.node):
            return None
        refused = ask_for_refusals(spec, model, weights_folder, self._scratch)
        return refused if refused_nodes(refused, model.graph.node) else None

    def _save(self) -> None:
        self._state.write_bytes(pickle.dumps((self.stale, self.faults, self._found)))


def _outcome(result: Outcome | Failure) -> Outcome:
    if isinstance(result, Failure):
        return Failed("the compiler crashed", True, result.log)
    return result


def refused_nodes(refused: Refused, nodes: Sequence[NodeProto]) -> dict[str, str]:
    """Find which of the model's own `nodes` the backend refused, with the reason for each.

    The reasons are returned by node name. `refused` lists the nodes under the names that ONNX
    Runtime's optimisers gave them, and one that cannot be traced to any of `nodes` is left out. So
    are Quantize and Dequantize nodes, unless nothing else was refused.
    """
    names = {node.name for node in nodes}
    producer = {name: node.name for node in nodes for name in names_written(node)}
    said: dict[str | None, str] = {}
    for left in refused.nodes:
        by_output = next((producer[name] for name in left.outputs if name in producer), None)
        said.setdefault(original_node(left.name, names) or by_output, left.reason)
    found = [node for node in nodes if node.name in said]
    # A quantized op is refused together with the nodes that only say how it is quantized.
    ops = [node for node in found if node.op_type not in (QUANTIZE, DEQUANTIZE)]
    return {node.name: _refusal(node, said[node.name]) for node in ops or found}


def _is_empty(value: ValueInfoProto) -> bool:
    dims = value.type.tensor_type.shape.dim
    return any(dim.HasField("dim_value") and not dim.dim_value for dim in dims)


def _refusal(node: NodeProto, said: str) -> str:
    """The reason to show the user for a node that the backend refused.

    It includes anything useful in `said`, the words of ONNX Runtime's QNN provider. For an op whose
    output's size depends on the data, such as NonZero, it gives that as the reason instead.
    """
    if node.op_type in SIZED_BY_DATA:
        return DATA_SIZED
    said = " ".join(re.sub(_NO_REASON, "", said).split())[:300].rstrip(".")
    return f"is refused by the backend ({said})" if said else "is refused by the backend"


def _reason(node: NodeProto, outcome: Refused | Failed) -> str:
    """The reason to show the user for a node whose compile was refused, failed or crashed."""
    if isinstance(outcome, Refused):
        return _refusal(node, next((left.reason for left in outcome.nodes if left.reason), ""))
    cause = outcome.cause[:300]
    return "crashes the compiler" if outcome.crashed else f"fails to compile ({cause})"


def _signature(graph: PartitionGraph, group: NodeGroup) -> object:
    """A value for telling whether two groups of nodes will compile alike.

    It is equal for groups that differ only in names and in the values of large weights.
    """

    def tensor(name: str) -> object:
        if (held := graph.weights.get(name)) is None:
            return graph.types.get(name)
        return held.data_type, held.dims, held.raw_data if held.ByteSize() < 256 else None

    nodes = (graph.nodes[at] for at in graph.node_indexes([group]))
    return [
        (one.op_type, one.attribute, [*map(tensor, (*one.input, *one.output))]) for one in nodes
    ]
