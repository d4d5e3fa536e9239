"""Finds the nodes whose rounding spoils the outputs, when no single node is wrong.

A node that magnifies rounding errors needs exact inputs, so the nodes that feed it move to the host
with it. If that is not enough, each further round moves about three times as many.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from ..._formats.onnx.names import users_name
from ..._model.report import share
from ..graph.model import ModelGraph, Subgraph
from ..graph.ops import users_op_type
from . import compare
from .causes import Fault, fault
from .layers import MOVING, computing_nodes, main_node
from .outputs import DISCONTINUOUS

# A node magnifies an error if it makes it this many times as large.
_MAGNIFYING = 3
# If no node magnifies errors, at least one layer in this many moves to the host in each round.
_ONE_IN = 8
_EXACT = {*MOVING, "Cast", "Concat", "Expand", "Gather", "Identity", "Slice", "Split", "Tile"}


class ErrorGrowth(NamedTuple):
    """How the error against the CPU grows in one layer, which is one op or a few fused ones.

    `subgraph` has its nodes. `before` is the largest error in its inputs, and `after` is the error
    in its output. Each is a share of that tensor's peak.
    """

    subgraph: Subgraph
    before: float
    after: float


class RoundingAnalysis:
    """Finds the layers of a model in which float16's rounding error grows.

    A layer is one op, or several that the backend fuses. It is made from the model's `graph` and
    from `total_errors`, which has the error of each layer's result against the CPU, by tensor name.
    Each is a share of that result's peak, and includes what earlier layers passed on.
    """

    def __init__(self, graph: ModelGraph, total_errors: Mapping[str, float]) -> None:
        self._graph, self._total_errors = graph, total_errors

    def explanation(self) -> str:
        """A phrase for the accuracy report that names the first layer where rounding error jumps.

        A jump is to over 1%, and to over ten times the error in the layer's inputs. If there is no
        such layer, the phrase says that the error is spread over the model.
        """
        for subgraph, before, after in self._growths(self._total_errors):
            if after > max(compare.TOLERANCE, 10 * before):
                return f"{magnified(self._graph, subgraph)}, from {share(before)} to {share(after)}"
        return "that is rounding, spread over the model"

    def faults(self, wrong: Sequence[str], host: Collection[str]) -> list[Fault]:
        """Choose nodes to move to the host, so that rounding no longer spoils some tensors.

        `wrong` names those tensors, and only the ops that lead to them are considered. An op that
        makes a choice, such as ArgMax, is never blamed. `host` names the nodes that are there
        already.

        There is a fault for each op that more than triples the error and takes it over 2%. It lists
        that op and its nearest feeding nodes, and is left out if all of those are on the host. With
        no such fault, one fault lists the ops on the backend that add the most error. There are
        none if nothing is left to move.
        """
        graph = self._graph
        made = {name for node in graph.subgraph(wrong).nodes for name in node.output}
        growths = [
            one
            for one in self._growths([name for name in self._total_errors if name in made])
            if main_node(graph, one.subgraph).op_type not in DISCONTINUOUS - {"Cast"}
        ]
        faults = []
        for subgraph, before, after in growths:
            if after > max(2 * compare.TOLERANCE, _MAGNIFYING * before):
                nodes = self._with_feeders(computing_nodes(graph, subgraph), host)
                cause = f"magnifies float16's rounding, from {share(before)} to {share(after)}"
                if any(node.name not in host for node in nodes):
                    faults.append(fault(main_node(graph, subgraph), "rounding", cause, nodes))
        if faults:
            return faults
        left = [one for one in growths if main_node(graph, one.subgraph).name not in host]
        left.sort(key=lambda one: one.before - one.after)
        count = max(1, len(growths) // _ONE_IN, 2 * (len(growths) - len(left)))
        nodes = [node for one in left[:count] for node in computing_nodes(graph, one.subgraph)]
        cause = "adds the most to rounding errors that together spoil the outputs"
        return [fault(main_node(graph, left[0].subgraph), "rounding", cause, nodes)] if left else []

    def _growths(self, tensors: Collection[str]) -> Iterator[ErrorGrowth]:
        for name in tensors:
            if (subgraph := self._graph.subgraph([name], self._total_errors)).nodes:
                before = max((self._total_errors.get(one, 0) for one in subgraph.inputs), default=0)
                yield ErrorGrowth(subgraph, before, self._total_errors[name])

    def _with_feeders(
        self, start: Sequence[onnx.NodeProto], host: Collection[str]
    ) -> list[onnx.NodeProto]:
        """The nodes in `start`, followed by the nearest earlier nodes that compute their inputs.

        The walk back takes one node that is still on the backend. Each node that it meets that is
        on the host already, as named in `host`, is included and allows two more. So each round of
        the check moves more than the last. Nodes that only move values are included without being
        counted.
        """
        graph, nodes, allowed = self._graph, list(start), 1
        seen = {node.name for node in nodes}
        for node in nodes:  # the list grows as it is walked, breadth first
            for feeder in (graph.producer(name) for name in node.input if name in graph.varying):
                if feeder is None or feeder.name in seen:
                    continue
                if feeder.op_type not in _EXACT:
                    if feeder.name not in host and not allowed:
                        continue
                    allowed += 2 if feeder.name in host else -1
                seen.add(feeder.name)
                nodes.append(feeder)
        return nodes


def magnified(graph: ModelGraph, subgraph: Subgraph) -> str:
    """A phrase for the report, saying that the main node of `subgraph` magnifies rounding.

    For example: 'that is rounding, which Conv "conv1" magnifies'.
    """
    node = main_node(graph, subgraph)
    return f'that is rounding, which {users_op_type(node)} "{users_name(node.name)}" magnifies'
