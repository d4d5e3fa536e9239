"""Explains why a node is at fault, and says which nodes must move to the host to mend it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx

from ..._formats.onnx.names import users_name
from ..._model.arrays import Array, Tensors
from ..._model.report import Culprit, Kind, share
from ..._subprocess.journal import Failure
from ..graph.cpu import CpuError
from ..graph.model import ModelGraph, Subgraph, constant_tensors
from ..graph.ops import users_op_type
from . import compare
from .layers import computing_nodes, main_node, similar_nodes
from .node_comparison import LayerResult

ON_HOST = 'Load with fallback="cpu", which runs it on the host'

# Calibrating on real activations gives scales far below this.
_ABSURD_SCALE = 1e6
#: A tensor this large may overflow on inputs other than the check's.
NEARLY_TOO_LARGE = compare.FLOAT16_MAX / 4
_LEAST_FLOAT16 = 6e-8


class Fault(NamedTuple):
    """A node to blame, and all the nodes that must move to the host because of it.

    `culprit` is the entry for the accuracy report, with the user's name for the node, the cause and
    a remedy. `nodes` names the nodes to move, as the model calls them after its rewrites.
    """

    culprit: Culprit
    nodes: tuple[str, ...]


def fault(
    node: onnx.NodeProto, kind: Kind, cause: str, others: Sequence[onnx.NodeProto], remedy: str = ""
) -> Fault:
    """Make a `Fault` that blames `node`, and lists `others` as the nodes to move to the host.

    `node` itself moves only if it is among `others`. `kind` is the report's category, such as
    "range" or "crash", and `cause` is a phrase that follows the node's name there. The report
    suggests the CPU fallback, and `remedy` is what the user can do instead.
    """
    remedy = f"{ON_HOST}, or {remedy or 'write it with other ops'}"
    culprit = Culprit(users_name(node.name), users_op_type(node), cause, remedy, kind)
    return Fault(culprit, tuple(one.name for one in others))


def layer_fault(graph: ModelGraph, layer: Subgraph, kind: Kind, cause: str, fix: str = "") -> Fault:
    """Make a `Fault` that blames `layer`, which is one op or several that the backend fuses.

    It names the layer's main node, such as the Conv of a Conv and a Relu, and lists all its
    computing nodes to move to the host. `kind` is the report's category, such as "range" or
    "crash", and `cause` is a phrase that follows the node's name there. The report suggests the CPU
    fallback, and `fix` is what the user can do instead.
    """
    return fault(main_node(graph, layer), kind, cause, computing_nodes(graph, layer), fix)


def crash_fault(graph: ModelGraph, subgraph: Subgraph, failure: Failure) -> Fault:
    """Make a `Fault` for the nodes in `subgraph`, which crash or fail on the backend.

    `failure` says how. The main node is blamed, such as the Conv of a Conv and a Relu, and the
    subgraph's nodes are listed to move to the host. If that node has attributes, so are the others
    in `graph` with the same op and attributes, since finding each would take another search.
    """
    node = main_node(graph, subgraph)
    kind: Kind = "crash" if failure.kind == "crash" else "differs"
    how = failure.text.removeprefix("crashed (").rstrip(")")
    cause = f"crashes the process that runs it ({how})"
    if kind != "crash":
        cause = f"fails on the backend ({failure.text})"
    twins = similar_nodes(graph, node) if node.attribute else []
    return fault(node, kind, cause, [*computing_nodes(graph, subgraph), *twins])


def mismatch_fault(graph: ModelGraph, layer: Subgraph, error: float, alone: bool = True) -> Fault:
    """Make a `Fault` for the nodes in `layer`, whose result differs from the CPU's.

    `error` is the difference, as a share of the result's peak. `alone` is False if the layer is
    wrong only when it is compiled with the nodes before it.
    """
    where = "on equal inputs" if alone else "when it is compiled with the nodes before it"
    by = f"by {share(error)} of its largest value" if error < 10 else "without bound"
    return layer_fault(graph, layer, "differs", f"differs from the CPU {where}, {by}")


def absurd_scales(proto: onnx.ModelProto) -> Iterator[tuple[str, Culprit]]:
    """Find the QuantizeLinear nodes whose scale is so large that ordinary values all round alike.

    Yields each one's name in `proto`, with a culprit for the report. Such a model is equally
    useless on the CPU, so comparing the two would show nothing.
    """
    small = {n: one for n, one in constant_tensors(proto.graph).items() if not one.external_data}
    for node in proto.graph.node:
        if node.op_type == "QuantizeLinear" and node.input[1] in small:
            scale = float(onnx.numpy_helper.to_array(small[node.input[1]]).max(initial=0))
            if not scale < _ABSURD_SCALE:
                cause = (
                    f"has an absurd scale of {scale:.3g}, so that every ordinary value gets the "
                    "same code, as happens when a mask's -3.4e38 is calibrated"
                )
                fix = "Quantize the float model again with `aioqnn quantize`, which limits masks"
                yield node.name, Culprit(users_name(node.name), node.op_type, cause, fix, "scale")


class CauseFinder:
    """Works out why a layer is wrong on the backend, and which nodes must move to the host.

    A layer is one op, or several that the backend fuses. It is made from the model's `graph` and
    from `reference`, which has the model's inputs and each layer's result on the CPU, by name.
    """

    def __init__(self, graph: ModelGraph, reference: Tensors) -> None:
        self._graph, self._reference = graph, reference
        self._explained: set[str] = set()
        self._sources = {name: graph.subgraph([name], reference) for name in reference}
        self._made_from: dict[str, list[str]] = defaultdict(list)
        for name, subgraph in self._sources.items():
            for source in subgraph.inputs:
                self._made_from[source].append(name)

    def of(self, subgraph: Subgraph, verdict: LayerResult) -> Iterator[Fault]:
        """Yield the faults that explain why `subgraph`, one op or a few fused ones, is wrong.

        `verdict` is how it compared with the CPU. The cause is an overflow, an underflow, a
        constant that float16 cannot hold, or else the op itself. One overflow hides those after it,
        so it brings a fault for every other overflow in the model too. No overflow is yielded
        twice, so a later call may yield nothing.
        """
        graph, reference = self._graph, self._reference
        names = [*subgraph.inputs, *(name for node in subgraph.nodes for name in node.output)]
        outside = [name for name in names if self._is_out_of_range(name)]
        if large := [name for name in outside if compare.magnitude(reference[name]) > 1]:
            # One overflow turns all that follows to garbage, and so hides the others.
            others = [name for name, one in reference.items() if _overflows(one)]
            for name in (*large, *others):
                if name not in self._explained:
                    yield self._overflow(name)
        elif tiny := [*verdict.flushed, *(one for one in outside if reference[one].any())]:
            sizes = np.abs(reference[tiny[0]].astype(np.float64))
            cause = f"computes with {_describe_size(sizes[sizes > 0].min(initial=1))}"
            layers = self._sources[tiny[0]], subgraph
            nodes = [node for layer in layers for node in computing_nodes(graph, layer)]
            yield fault(main_node(graph, subgraph), "range", cause, nodes, "scale those values up")
        elif size := self._unrepresentable_constant(subgraph):
            cause = f"has a constant with {_describe_size(size)}"
            yield layer_fault(graph, subgraph, "range", cause, "use one that float16 holds")
        else:
            yield mismatch_fault(graph, subgraph, verdict.error)

    def _is_out_of_range(self, name: str) -> bool:
        return name in self._reference and compare.is_out_of_range(self._reference[name])

    def _overflow(self, start: str) -> Fault:
        """Make a `Fault` for the tensor `start`, whose values are too large for float16 or int32.

        It also covers the connected tensors that are over a quarter of float16's limit, or too
        large for int32, and all are marked as explained. It blames the node that computes the first
        of them to be out of range, or a node that reads it if it is an input of the model. It lists
        all nodes that write or read them to move to the host.
        """
        graph, reference = self._graph, self._reference
        run, pending = {start}, [start]
        while pending:
            name = pending.pop()
            for near in {*self._sources[name].inputs, *self._made_from[name]} - run:
                is_real = reference[near].dtype.kind == "f"
                is_near = is_real and compare.magnitude(reference[near]) > NEARLY_TOO_LARGE
                if is_near or (not is_real and compare.is_out_of_range(reference[near])):
                    run.add(near)
                    pending.append(near)
        self._explained |= run
        touched = {*run, *(name for source in run for name in self._made_from[source])}
        nodes = [node for name in touched for node in computing_nodes(graph, self._sources[name])]
        first = next(name for name in reference if name in run and self._is_out_of_range(name))
        size, what = compare.magnitude(reference[first]), "gives a tensor that"
        if not (subgraph := self._sources[first]).nodes:
            subgraph, what = self._sources[self._made_from[first][0]], f'takes "{first}", which'
        limit = "float16 ends at 65,504"
        if reference[first].dtype.kind != "f":
            limit = f"integers are computed in int32, which ends at {compare.INT32_MAX:,}"
        cause = f"{what} reaches {in_digits(size)}, and {limit}"
        return fault(main_node(graph, subgraph), "range", cause, nodes, "scale those values down")

    def _unrepresentable_constant(self, subgraph: Subgraph) -> float | None:
        """Find a float constant in `subgraph` whose peak is too large or too small for float16.

        Returns that peak, or None if there is no such constant. The bounds of a Clip do not count.
        """
        graph = self._graph
        nodes = [node for node in computing_nodes(graph, subgraph) if node.op_type != "Clip"]
        names = {name for node in nodes for name in node.input if name} - graph.varying
        values = [graph.weight(name) for name in sorted(names & graph.weights.keys())]
        if computed := sorted(names - graph.weights.keys()):
            with suppress(CpuError):
                inputs = {name: self._reference[name] for name in graph.inputs}
                values += graph.values(computed, inputs).values()
        sizes = (compare.magnitude(one) for one in values if one.dtype.kind == "f")
        return next((s for s in sizes if s > compare.FLOAT16_MAX or 0 < s < _LEAST_FLOAT16), None)


def _overflows(tensor: Array) -> bool:
    """Whether a float tensor has a positive value that is too large for float16.

    Negative values do not count, since an attention mask has huge ones on purpose.
    """
    return tensor.dtype.kind == "f" and float(tensor.max(initial=0)) > compare.FLOAT16_MAX


def _describe_size(size: float) -> str:
    if size > 1:
        return f"values as large as {in_digits(size)}, and float16 ends at 65,504"
    return f"values as small as {size:.2g}, and float16 loses those below 6.1e-05"


def in_digits(size: float) -> str:
    """Format a magnitude for a message, as in "70,000" or "3.4e+38"."""
    return f"{size:,.0f}" if size < 1e12 else f"{size:.3g}"
