"""Finds the nodes that make a model's outputs wrong.

The model is compiled once with the result of every layer as an extra output, so that each layer can
be compared with the CPU. A layer is one op, or several that the backend fuses. If those results
would not fit in memory, they are taken in batches. A crash leaves no outputs, and extra outputs can
hide a fault. Both are found by bisecting the model, with one compile for each step.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from ..._model.agreement import Agreement, compare_outputs
from ..._model.arrays import Tensors
from ..._model.report import LayerAccuracy
from ..._subprocess.journal import Failure, Journal
from ..graph.model import ModelGraph, Subgraph
from . import causes, compare
from .causes import CauseFinder, Fault
from .layers import TensorStats, computing_nodes, find_observable, layer_accuracy, main_node
from .node_comparison import NodeComparison
from .outputs import DISCONTINUOUS, decisions, output_rules
from .rounding import RoundingAnalysis, magnified

#: Compiles and runs a model. Its first argument is the key for its steps in the journal.
RunSubgraph = Callable[[object, onnx.ModelProto, Tensors], Tensors | Failure]

#: The most values to output at once. A search holds about four copies, 2 GiB in float32.
MOST_VALUES = 2**27

# Rounding differs between compiles, but not by this factor, or by this share of an output.
_MUCH_WORSE, PAST_ROUNDING = 3, 0.05


class SearchResult(NamedTuple):
    """What a search for faulty nodes found.

    Each of `faults` blames a node, and lists those to move to the host. `layers` has the error of
    each op or group of fused ops, if that was asked for. If no node is at fault, `explanation` says
    why the outputs are off, or is empty if that is not known. `compared` is False if some nodes
    could not be compared with the CPU.
    """

    faults: Sequence[Fault] = ()
    layers: Sequence[LayerAccuracy] = ()
    explanation: str = ""
    compared: bool = True


class Search:
    """A search, on one set of inputs, for the nodes that make a model wrong or crash.

    It is made from the model's graph, those inputs, and a function that compiles and runs pieces of
    the model on the backend. Call `find_observable` first. Then `error` compares each op's result
    with the CPU's, or `find_crash` bisects the model for a crash.
    """

    def __init__(
        self,
        journal: Journal,
        key: object,
        graph: ModelGraph,
        probe: RunSubgraph,
        inputs: Tensors,
        stats: Mapping[str, TensorStats],
    ) -> None:
        """Set up a search for faulty nodes in the model `graph`, on `inputs`.

        `stats` has each tensor's range on the CPU for those inputs. `probe` compiles and runs
        pieces of the model. `key` tells this search's steps in the journal from those of other
        searches.
        """
        self._journal, self._key, self._graph, self._probe = journal, key, graph, probe
        self._inputs, self._stats = inputs, stats
        self._observable: dict[str, None] = {}
        self._decisions = decisions(graph, stats)
        self._rules = output_rules(graph, stats)
        #: Each observed tensor's error, including what earlier layers passed on.
        self._errors: dict[str, float] = {}
        self.rounding = RoundingAnalysis(graph, self._errors)
        #: What the backend gave for the outputs, the decisions, and the floats behind those.
        self._kept: Tensors = {}
        self._observed_error = 0.0

    def find_observable(self) -> bool:
        """Work out which inner tensors the search can read as outputs without splitting a fused op.

        Call this before any other method, since they use the list that it stores. The tensors are
        found by letting ONNX Runtime optimise the model on the CPU. Returns True if that worked,
        and False if it failed, in which case no search is possible.
        """
        self._observable = dict.fromkeys(observable_tensors(self._journal, self._graph) or ())
        return bool(self._observable)

    def find_crash(self, failure: Failure) -> SearchResult:
        """Find the first layer at which the model crashes or fails on the backend.

        A layer is one op, or several that the backend fuses. It bisects on how many of the model's
        first layers are compiled and run. `failure` is how the whole model failed. The result has
        one fault, which blames that layer.
        """
        observable, failures = list(self._observable), {len(self._observable): failure}

        def fails(count: int) -> bool:
            ends = self._last_tensors(observable[:count])
            result = self._run(ends, f"Looking for the crash in its first {count} layers")
            if isinstance(result, Failure) and result.kind != "untried":
                failures[count] = result
            return count in failures

        count = 1 + bisect_left(range(1, len(observable)), True, key=fails)
        subgraph = self._layer(observable[count - 1])
        return SearchResult([causes.crash_fault(self._graph, subgraph, failures[count])])

    def error(
        self, error: float, noise: float, *, every_layer: bool, bisects: bool
    ) -> SearchResult:
        """Compare each layer with the CPU, to find why the model's outputs are off.

        A layer is one op, or several that the backend fuses. `error` is how far off the outputs
        are, as a share of their scale. `noise` is the share by which rounding the inputs moves the
        CPU's own outputs, and an error of up to three times that is put down to rounding. With
        `every_layer`, the result lists the error of each layer. With `bisects`, a crash or an error
        that no layer accounts for is then tracked down by bisecting, which takes more compiles.

        The result has the faults, or if there are none, a phrase on where rounding errors grow.
        That phrase may be empty if some layers could not be compared, or if bisecting found
        nothing.
        """
        faults: list[Fault] = []
        layers: list[LayerAccuracy] = []
        held: list[str] = []
        compared = True
        for batch in self._batches():
            found = self._check_batch(batch, held, every_layer)
            if not isinstance(found, Failure):
                faults += found.faults
                layers += found.layers
                compared &= found.compared
            elif bisects and found.kind == "crash" and error > PAST_ROUNDING:
                return self.find_crash(found)  # a bad memory read can give garbage, then crash
            else:
                compared = False
        findings = SearchResult(faults, layers, compared=compared)
        if faults:
            return findings
        least = 2 * compare.TOLERANCE if compared else PAST_ROUNDING
        if bisects and error > max(_MUCH_WORSE * max(noise, self._observed_error), least):
            return self._bisect_error(held)._replace(layers=layers, compared=compared)
        return findings._replace(explanation=self.rounding.explanation() if compared else "")

    def still_wrong(self, agreement: Agreement) -> list[str]:
        """Name the tensors that really disagree with the CPU, after a search found no faulty node.

        `agreement` is the comparison of the model's outputs with the CPU's. The outputs that it
        lists as wrong are always named.

        It lists others as undecided. Of those, a random output is never named. The rest depend on a
        choice that a tiny error can flip, such as an index, a threshold or a length. For them, the
        CPU runs again with the choices that the backend made. Such an output is named if it still
        differs, or if that run is not possible. A float tensor from which a choice was made is
        named if it differs in that run.
        """
        graph, kept = self._graph, self._kept
        open_ = [name for name in agreement.undecided if self._rules[name].kind == "decided"]
        taken = {name: kept[name] for name in self._decisions if name in kept}
        if not open_ or not taken:
            return [*agreement.wrong, *open_]
        made = {name for node in graph.subgraph(open_).nodes for name in node.output}
        floats = [one for name in taken if name in made for one in self._decisions[name]]
        names = [name for name in dict.fromkeys([*open_, *floats]) if name in kept.keys() - taken]
        if not names:
            return list(agreement.wrong)
        expected = self._values(("decided", names), names, self._inputs | taken)
        if isinstance(expected, Failure):
            return [*agreement.wrong, *open_]
        rules = {name: rule._replace(kind="value") for name, rule in self._rules.items()}
        return [*agreement.wrong, *compare_outputs(kept, expected, rules, self._inputs).wrong]

    def _batches(self) -> Iterator[list[str]]:
        """Divide the tensors that the search compares into lists, and yield the names in each list.

        There is one tensor for each op, or group of fused ops, in the model. Each list is as long
        as fits in memory at once, and has at least one tensor even if that is too large.
        """
        batch: list[str] = []
        values = 0
        for name in self._observable:
            size = math.prod(self._stats[name].shape) if name in self._stats else 0
            if batch and values + size > MOST_VALUES:
                yield batch
                batch, values = [], 0
            batch.append(name)
            values += size
        yield batch

    def _check_batch(
        self, batch: list[str], held: list[str], every_layer: bool
    ) -> SearchResult | Failure:
        """Compare with the CPU the layers that compute the inner tensors in `batch`.

        The model is compiled and run with those tensors as outputs. A tensor that is out of
        float16's range is left out, unless it is an output of the model, and the names of the
        others are appended to `held`. Returns the faults found, with each layer's error if
        `every_layer` is set, or a `Failure` if the CPU or the backend cannot run it. If the
        comparison itself fails, the result is empty, and its `compared` is False.
        """
        graph = self._graph
        read = {name for one in batch for name in self._layer(one).inputs}.union(batch)
        values = self._values(("cpu", batch), [name for name in self._observable if name in read])
        if isinstance(values, Failure):
            return values._replace(kind="untried")
        observed = [
            name
            for name, one in values.items()
            if name in graph.outputs or not compare.is_out_of_range(one)
        ]
        held += [name for name in batch if name in observed]
        if not observed:
            return SearchResult()
        actual = self._run(observed, "Compiling it with every layer as an output")
        if isinstance(actual, Failure):
            return actual
        reference = self._inputs | values
        self._journal.say("Comparing each layer with the CPU")
        found = self._journal.step(
            (self._key, "compare", batch),
            lambda _: self._compare_layers(batch, reference, actual, every_layer),
        )
        if isinstance(found, Failure):
            return SearchResult(compared=False)
        if not found.faults:
            self._remember(batch, reference, actual)
        return found

    def _remember(self, batch: Sequence[str], reference: Tensors, actual: Tensors) -> None:
        """Store the error of each tensor in `batch`, for the later analysis of rounding.

        `reference` has the CPU's tensors, and `actual` has the backend's. The backend's values are
        also kept for the model's outputs, and for the inputs and results of ops such as ArgMax.
        """
        comparison, outputs = NodeComparison(self._graph, reference, actual), self._graph.outputs
        self._errors |= {name: comparison.total_error(name) for name in batch if name in actual}
        behind = (name for floats in self._decisions.values() for name in floats)
        self._kept |= {n: actual[n] for n in (*outputs, *self._decisions, *behind) if n in actual}
        expected = {name: reference[name] for name in outputs if name in actual}
        error = compare_outputs(actual, expected, self._rules, self._inputs).error
        self._observed_error = max(self._observed_error, error)

    def _compare_layers(
        self, batch: Sequence[str], reference: Tensors, actual: Tensors, every_layer: bool
    ) -> SearchResult:
        """Find which of the layers that compute the tensors in `batch` are wrong, and why.

        `reference` has the CPU's tensors, and `actual` has the backend's. Each layer is judged by
        running it on the CPU with the inputs that it had on the backend. With `every_layer`, the
        result also has the error of each one.
        """
        comparison = NodeComparison(self._graph, reference, actual)
        why = CauseFinder(self._graph, reference)
        faults: list[Fault] = []
        layers = []
        for name in (name for name in batch if name in actual):
            is_close = comparison.is_close(name)
            verdict = comparison.verdict(name) if every_layer or not is_close else None
            if verdict and verdict.wrong and not is_close:
                faults += why.of(comparison.subgraph(name), verdict)
            if every_layer and (subgraph := self._layer(name)).nodes:
                node, own = main_node(self._graph, subgraph), verdict.error if verdict else None
                layers.append(layer_accuracy(node, comparison.total_error(name), own))
        return SearchResult(faults, layers)

    def _bisect_error(self, observable: Sequence[str]) -> SearchResult:
        """Bisect the model to find a faulty layer that comparing all layers at once missed.

        A layer is one op, or several that the backend fuses. That comparison makes every layer's
        result an output, which changes how the model is compiled and can hide a fault. This
        compiles the first layers with only their final results as outputs. `observable` names the
        result of each layer, in order.

        The result blames the first layer that is wrong. If that is an op such as ArgMax, it only
        explains that the op magnifies rounding errors. It is empty if no layer is wrong.
        """
        errors: dict[int, float] = {}

        def fails(count: int) -> bool:
            ends = self._last_tensors(observable[:count])
            actual = self._run(ends, f"Looking for the error in its first {count} layers")
            reference = self._values(("ends", ends), ends)
            if isinstance(actual, Failure) or isinstance(reference, Failure):
                return False
            comparison = NodeComparison(self._graph, self._inputs | reference, actual)
            for name in (name for name in ends if name in actual):
                least = _MUCH_WORSE * self._errors[name] if name in self._errors else PAST_ROUNDING
                if (total_error := comparison.total_error(name)) > max(least, compare.TOLERANCE):
                    errors[count] = total_error
            return count in errors

        count = 1 + bisect_left(range(1, len(observable) + 1), True, key=fails)
        if count not in errors:
            return SearchResult()
        graph, tensor = self._graph, observable[count - 1]
        layer = self._layer(tensor)
        if any(node.op_type in DISCONTINUOUS for node in computing_nodes(graph, layer)):
            return SearchResult(explanation=magnified(graph, layer))
        layer = graph.subgraph([tensor], observable)  # now including the tensors out of range
        return SearchResult([causes.mismatch_fault(graph, layer, errors[count], alone=False)])

    def _layer(self, tensor: str) -> Subgraph:
        """The layer that computes `tensor`: one op, or several that the backend fuses.

        Its inputs are the model's, or the results of earlier layers.
        """
        return self._graph.subgraph([tensor], self._observable)

    def _last_tensors(self, observable: Sequence[str]) -> list[str]:
        """Pick from the tensors in `observable` those that none of the others depends on.

        Any that is an output of the model is picked too. With only these as outputs, the layers
        before them compile as they do in the whole model.
        """
        read = {name for node in self._graph.subgraph(observable).nodes for name in node.input}
        return [name for name in observable if name not in read or name in self._graph.outputs]

    def _values(
        self, key: object, names: Sequence[str], given: Tensors | None = None
    ) -> Tensors | Failure:
        """Compute the tensors `names` on the CPU, and return their values or a `Failure`.

        `key` identifies this step in the journal. `given` is used in place of the search's own
        inputs, and may also fix the values of inner tensors.
        """
        inputs = given or self._inputs
        return self._journal.step((self._key, key), lambda _: self._graph.values(names, inputs))

    def _run(self, outputs: Sequence[str], doing: str) -> Tensors | Failure:
        """Compile and run on the backend the piece of the model that computes `outputs`.

        `doing` is shown to the user as progress. Returns the tensors' values, or a `Failure` if it
        cannot be compiled or run.
        """
        self._journal.say(doing)
        subgraph = self._graph.subgraph(outputs)
        inputs = {name: self._inputs[name] for name in subgraph.inputs}
        model = self._graph.model(subgraph, inputs, outputs)
        return self._probe((self._key, outputs), model, inputs)


def observable_tensors(journal: Journal, graph: ModelGraph) -> list[str] | None:
    """Name the tensors that can be made outputs without splitting ops that the backend fuses.

    They are found by letting ONNX Runtime optimise the model on the CPU. Returns None if that fails
    or crashes. The work is a step of `journal`, so it is done once.
    """
    observable = journal.step("observable", lambda scratch: find_observable(graph, scratch))
    return None if isinstance(observable, Failure) else observable
