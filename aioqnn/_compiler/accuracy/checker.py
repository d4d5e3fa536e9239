"""The accuracy check of a compiled model.

It measures the range of each tensor on the CPU, runs the model on the backend, compares the outputs
with the CPU's, and searches for the nodes at fault.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._formats.onnx.names import users_name
from ..._model.agreement import Agreement, OutputRule, compare_outputs, without_padding
from ..._model.arrays import Tensors
from ..._model.host_work import nodes_on_host
from ..._model.model import Model, Target
from ..._model.parts import SplitModel
from ..._model.report import (
    OUTPUTS_OFF,
    RANDOM,
    AccuracyReport,
    Culprit,
    LayerAccuracy,
    combined,
    share,
)
from ..._subprocess.journal import Failure, Journal
from ..._subprocess.messages.record import CheckRequest, where_of
from ..graph.model import ModelGraph
from ..graph.samples import with_zeros
from . import compare, ranges
from .causes import ON_HOST, Fault
from .device import DeviceRunner
from .layers import TensorStats
from .outputs import output_rules
from .reference import Reference, ReferenceModel
from .search import PAST_ROUNDING, RunSubgraph, Search, SearchResult, observable_tensors

# Outputs that are further off than this share of their scale start a search for a faulty node.
_SEARCH_PAST = 0.02
# A search compiles and runs the model with every tensor as an output, which can take minutes if
# those hold more values than this. So larger models are searched only if their outputs disagree.
_FEW_VALUES = 2**22
# Only with this few nodes do results that agree get more than one search, or a bisection.
_FEW_NODES = 32
# The emulator does this many operations in a few seconds. All samples together may take no more.
_EMULATED_OPERATIONS = 10**9

_ONLY_SAMPLES = (
    "Sample inputs cannot show a fault that only other values reach: check with real ones too."
)
_NOT_SEARCHED = (
    OUTPUTS_OFF + " {} off and agree with the CPU's, so its nodes were not compared. "
    "A check with layers=True (--layers) compares them."
)
_ONLY_EMULATED = "The emulator's faults may not be a device's, and a device may have its own."


class CheckResult(NamedTuple):
    """The result of one accuracy check: its `report`, and the `faults` that it found.

    Each fault lists the nodes to move to the host to mend it. `lasting` says whether the same check
    would give the same report, so that the cache may keep it. It is False if the model could not be
    loaded for the check.
    """

    report: AccuracyReport
    faults: Sequence[Fault] = ()
    lasting: bool = True


class _Explanation(NamedTuple):
    """Why the backend's outputs differ from the CPU's on one set of inputs.

    `search_result` is what the search for faulty nodes found, with the faults to act on now. `note`
    is a sentence for the report, or is empty. `waiting` has faults of rounding that were seen only
    on sample inputs, and are not acted on until real inputs confirm them.
    """

    search_result: SearchResult
    note: str = ""
    waiting: Sequence[Fault] = ()


class Checker:
    """Checks a compiled model's outputs against the CPU's, and finds the nodes at fault.

    It is made for one ONNX model, one target and one request, which has the user's inputs or asks
    for samples. It keeps the CPU's results, so `check` can be called again each time that the model
    is recompiled with more nodes on the host.
    """

    def __init__(
        self,
        journal: Journal,
        label: str,
        target: Target,
        request: CheckRequest,
        graph: ModelGraph,
        original: ReferenceModel,
        *,
        mends: bool = False,
    ) -> None:
        """Set up the check that `request` asks for, on `target`. `label` names the model in errors.

        `graph` is the model as it is compiled, with its rewrites, and `original` is the model as
        its user wrote it. `mends` says that faulty nodes will be moved to the host and the model
        checked again, so a check may stop at the first faults that it finds.
        """
        self._journal, self._label, self._request = journal, label, request
        self._graph, self._original = graph, original
        self._target, self._mends = target, mends
        self.runner = DeviceRunner(target)
        self._blank = blank_report(target, given=bool(request.inputs))

    @functools.cached_property
    def reference(self) -> Reference | Failure:
        """Each set of inputs to check with, paired with the CPU's outputs for it.

        The inputs are the user's, or else samples. The CPU runs on first use. It is a `Failure` if
        the CPU cannot load the model or run any sample. If it cannot run the user's inputs,
        `InputError` is raised.
        """
        self._journal.say("Running it on the CPU")
        most = _EMULATED_OPERATIONS if self._target.emulated else None
        return self._journal.step(
            "reference", lambda _: self._original.answers(self._label, self._request.inputs, most)
        )

    @functools.cached_property
    def _runs(self) -> Reference:
        """Each set of inputs to check with, paired with the CPU's outputs for it.

        The list is empty if the CPU cannot run the model.
        """
        return [] if isinstance(self.reference, Failure) else self.reference

    @functools.cached_property
    def _stats(self) -> Sequence[Mapping[str, TensorStats]]:
        """The range and shape of every tensor on the CPU, by name, for each set of inputs.

        Where possible, one more entry at the end is for inputs whose floats are all zero. The whole
        list is empty if the CPU cannot measure the tensors.
        """
        runs = [inputs for inputs, _ in self._runs]
        for tried in ([*runs, zeros], runs) if (zeros := with_zeros(runs[0])) else (runs,):
            key = "ranges", len(tried)
            found = self._journal.step(key, lambda _: ranges.measure(self._graph, tried))  # noqa: B023
            if not isinstance(found, Failure):
                return found
        return ()

    @functools.cached_property
    def _out_of_range(self) -> Sequence[Fault]:
        """The faults at which a tensor's values on the CPU are too large or too small for float16.

        There are none on a backend other than the HTP, since only that computes in float16, and
        none if the CPU cannot measure the tensors.
        """
        graph, runs = self._graph, self._stats
        if self._target.backend != "htp" or not runs:
            return ()
        checked = runs[: len(self._request.inputs) or None]
        held = functools.partial(observable_tensors, self._journal, graph)
        large = ranges.overflows(graph, checked, lambda: held() or runs[0])
        return [*large, *ranges.underflows(graph, runs)]

    def run_on_cpu(self) -> None:
        """Run the model on the CPU and measure its tensors now, ahead of the check.

        This needs no compiled model, so it can be done during the compile. The results are kept.
        """
        if self._runs:
            _ = self._stats

    def continue_in(self, journal: Journal) -> None:
        """Record the check's later steps in `journal`, in place of the journal used so far.

        Steps that run at the same time as the compile need a journal of their own.
        """
        self._journal = journal

    def rules(self) -> dict[str, OutputRule]:
        """The rule for comparing each of the model's outputs with the CPU's, by the output's name.

        A rule says whether the output is random, depends on an op such as ArgMax, holds
        probabilities or is quantized. The application uses these rules to check real calls.
        """
        return output_rules(self._graph, self._stats_of(0) if self._runs else {})

    def check(
        self, model: Model | SplitModel, probe: RunSubgraph, moved: Sequence[str]
    ) -> CheckResult:
        """Run the compiled `model` on the backend, and compare its outputs with the CPU's.

        Returns the report, and the faults with the nodes to move to the host for each. A crash on
        the backend is a fault too. If the check cannot be made, the report has no results, and a
        note says why. `probe` compiles and runs pieces of the model, to find the nodes at fault.
        `moved` names the nodes that earlier checks have moved to the host.

        The CPU's run may already show tensors on the backend that are out of float16's range. If
        the checker was made with `mends`, those faults are returned at once, and `model` is not
        run.
        """
        if isinstance(reference := self.reference, Failure):
            why = reference.text if reference.kind != "crash" else f"it {reference.text}"
            return CheckResult(self._unchecked(f"ONNX Runtime's CPU cannot run it: {why}."))
        placed = nodes_on_host(model)
        host = {*moved, *(n.name for n in self._graph.nodes if users_name(n.name) in placed)}
        range_faults = [one for one in self._out_of_range if not host.issuperset(one.nodes)]
        if range_faults and self._mends:
            return self._with_faults(self._blank, range_faults)
        self._journal.say("Running it on the backend")
        results = []
        for at, (inputs, _) in enumerate(self._runs):
            key = moved, "run", at
            result = self._journal.step(key, lambda _: self.runner.run(model, inputs))  # noqa: B023
            if not isinstance(result, Failure):
                results.append(result)
            elif result.kind == "untried":
                report = self._unchecked(f"It could not be loaded for the check: {result.text}.")
                return self._with_faults(report, range_faults)._replace(lasting=False)
            else:
                faults = self._find_crash(self._search(probe, moved, at), result)
                return self._with_faults(self._blank, [*faults, *range_faults])
        report = self._report(results)
        if not report.outputs or (range_faults and not self._request.layers):
            return self._with_faults(report, range_faults)
        report, faults = self._search_runs(report, results, probe, moved, host)
        return self._with_faults(report, range_faults or faults)

    def _report(self, results: Sequence[Tensors]) -> AccuracyReport:
        """Make a report of each output's worst error on the backend, against the CPU.

        `results` has the backend's outputs for each set of inputs. If nothing can be compared, the
        report has only a note that says why.
        """
        reports = []
        for actual, (inputs, expected) in zip(results, self._runs, strict=True):
            names = actual.keys() & expected.keys()
            compared = {name: without_padding(actual, expected, name, inputs) for name in names}
            reports.append(replace(self._blank, outputs=compare.accuracies(compared, expected)))
        if not (report := combined(reports)).outputs:
            return self._unchecked("It has no outputs that are tensors of numbers.")
        answers = (one for _, outputs in self._runs for one in outputs.values())
        is_off = any(one.max_error for one in report.outputs.values())
        if not is_off and not any(np.isfinite(one).any() for one in answers):
            why = "The CPU gives no finite value to compare with. Check it with other inputs."
            return self._unchecked(why)
        return report

    def _search_runs(
        self,
        report: AccuracyReport,
        results: Sequence[Tensors],
        probe: RunSubgraph,
        moved: Sequence[str],
        host: Collection[str],
    ) -> tuple[AccuracyReport, Sequence[Fault]]:
        """Search for faulty nodes on the sets of inputs whose outputs differ from the CPU's.

        It takes the worst set first, and stops at the first that shows a fault. A set whose outputs
        agree within the tolerance is skipped, unless they are over 2% off and the search is cheap.
        If the request asks for each layer's error, the worst set is always searched. `results` has
        the backend's outputs for each set, and `probe` compiles and runs pieces of the model.
        `host` names all nodes on the host, and `moved` those that earlier checks put there.

        Returns `report` with the search's notes and layer errors added, and the faults. If the
        model is random and its nodes could not be compared, the report has only a note that says
        so.
        """
        agreements = [
            compare_outputs(actual, expected, output_rules(self._graph, self._stats_of(at)), inputs)
            for at, (actual, (inputs, expected)) in enumerate(zip(results, self._runs, strict=True))
        ]
        worst_first = sorted(range(len(results)), key=lambda at: -agreements[at].error)
        notes: list[str] = []
        for at in worst_first:
            is_worst = at == worst_first[0]
            layers = self._request.layers and is_worst
            if not (layers or self._is_worth_searching(at, agreements[at], is_worst=is_worst)):
                if is_worst and _is_off(agreements[at]):
                    notes = [_NOT_SEARCHED.format(share(agreements[at].error))]
                continue
            search = self._search(probe, moved, at)
            search_result, note, waiting = self._explain(search, at, agreements[at], host, layers)
            report = replace(report, layers=report.layers or tuple(search_result.layers))
            if search_result.faults:
                return replace(report, waiting=()), search_result.faults
            if note.startswith(RANDOM) and not search_result.compared:
                return self._unchecked(note), ()
            if waiting and not report.waiting:
                report, notes = replace(report, waiting=self._culprits(waiting)), []
            notes = notes or [note]
        return replace(report, notes=(*filter(None, notes), *report.notes)), ()

    def _is_worth_searching(self, at: int, agreement: Agreement, *, is_worst: bool) -> bool:
        """Whether to search for a faulty node on the set of inputs with index `at`.

        A search costs another compile. `agreement` says how the set's outputs compared with the
        CPU's. Outputs that disagree are always searched. Outputs that agree are searched only if
        they are over 2% off and the model's tensors hold at most about 4 million values in all. In
        a model of over 32 nodes, they must also be those of the set that is furthest off, which
        `is_worst` says.
        """
        if not _agrees(agreement):
            return True
        if not is_worst and len(self._graph.nodes) > _FEW_NODES:
            return False
        values = sum(math.prod(one.shape) for one in self._stats_of(at).values())
        return agreement.error > _SEARCH_PAST and values <= _FEW_VALUES

    def _explain(
        self, search: Search, at: int, agreement: Agreement, host: Collection[str], layers: bool
    ) -> _Explanation:
        """Find why the outputs differ from the CPU's on the set of inputs with index `at`.

        The cause may be faulty nodes, randomness or rounding. If an output is wrong and no node can
        be blamed, one fault blames the whole model. `search` is the search on those inputs,
        `agreement` says how the outputs compared, and `host` names the nodes that are on the host
        already. With `layers`, the error of every op, or group of fused ops, is measured too.

        Returns what the search found, a note for the report, and any faults of rounding that were
        seen on samples, which real inputs must confirm first.
        """
        sensitivity = self._original.sensitivity
        found = self._journal.step(("sensitivity", at), lambda _: sensitivity(*self._runs[at]))
        is_random, noise = (False, 0.0) if isinstance(found, Failure) else found
        error, search_result = agreement.error, SearchResult(compared=False)
        if search.find_observable():
            bisects = not _agrees(agreement) or len(self._graph.nodes) <= _FEW_NODES
            search_result = search.error(error, noise, every_layer=layers, bisects=bisects)
        if search_result.faults or not _is_off(agreement):
            return _Explanation(search_result)
        nodes = "no node is at fault" if search_result.compared else "its nodes were not compared"
        # Where the graph shows which outputs are random, the others must still agree.
        if is_random and not (agreement.wrong and agreement.undecided):
            note = f"{RANDOM}, so that no two runs agree, on the CPU too, and {nodes}."
            return _Explanation(search_result, note)
        note = f"{OUTPUTS_OFF} {share(error)} off, and {nodes}"
        is_unstable = noise > PAST_ROUNDING and 3 * noise > error
        if is_unstable:
            note += ". It is unstable on these inputs: rounding its inputs moves the CPU's own "
            note += f"outputs by {share(noise)}."
        else:
            note += f": {search_result.explanation or 'rounding can do that much'}."
        if not (wrong := search.still_wrong(agreement)):
            return _Explanation(search_result, note)
        is_rounding = is_unstable or bool(search_result.explanation)
        cause = f"its outputs are up to {share(error)} off, and no one node was found to blame"
        faults = search.rounding.faults(wrong, host) if is_rounding else []
        faults = faults or [self._whole_model_fault(cause, "differs")]
        if is_rounding and not self._request.inputs:
            note += " Samples may be unlike what it is meant for, so real inputs will decide."
            return _Explanation(search_result, note, faults)
        return _Explanation(search_result._replace(faults=faults))

    def _stats_of(self, at: int) -> Mapping[str, TensorStats]:
        return self._stats[at] if self._stats else {}

    def _search(self, probe: RunSubgraph, moved: Sequence[str], at: int) -> Search:
        inputs, stats = self._runs[at][0], self._stats_of(at)
        return Search(self._journal, (moved, at), self._graph, probe, inputs, stats)

    def _find_crash(self, search: Search, failure: Failure) -> Sequence[Fault]:
        """Find the node that makes the model crash or fail on the backend, as `failure` describes.

        `search` bisects the model for it. If the model cannot be bisected, the one fault returned
        blames all of it.
        """
        if search.find_observable():
            return search.find_crash(failure).faults
        return [self._whole_model_fault(f"running it failed ({failure.text})", failure.kind)]

    def _with_faults(self, report: AccuracyReport, faults: Sequence[Fault]) -> CheckResult:
        report = replace(report, culprits=self._culprits(faults))
        report = self._with_all_culprits(report) if self._request.layers else report
        return CheckResult(report, faults)

    def _with_all_culprits(self, report: AccuracyReport) -> AccuracyReport:
        """Return `report` with a row in its table of layers for every culprit that names a node.

        A culprit whose error was not measured, such as one whose values overflow, gets a row with
        an infinite error.
        """
        measured = {one.node for one in report.layers}
        lacking = {
            one.node: one for one in report.culprits if one.node and one.node not in measured
        }
        added = [LayerAccuracy(name, one.op_type, math.inf, None) for name, one in lacking.items()]
        order = {users_name(node.name): at for at, node in enumerate(self._graph.nodes)}
        layers = sorted([*report.layers, *added], key=lambda one: order.get(one.node, 0))
        return replace(report, layers=tuple(layers)) if added else report

    def _culprits(self, faults: Sequence[Fault]) -> tuple[Culprit, ...]:
        return tuple({one.culprit: None for one in faults})

    def _whole_model_fault(self, cause: str, kind: str) -> Fault:
        """Make a fault that blames no single node, so that every node moves to the host.

        `cause` is its text for the report. It counts as a crash if `kind` is "crash", and otherwise
        as a wrong result.
        """
        culprit = Culprit("", "", cause, ON_HOST, "crash" if kind == "crash" else "differs")
        return Fault(culprit, tuple(node.name for node in self._graph.nodes))

    def _unchecked(self, why: str) -> AccuracyReport:
        """An accuracy report with no results, whose one note says `why` there are none."""
        return replace(self._blank, notes=(why,))


def blank_report(target: Target, *, given: bool) -> AccuracyReport:
    """An accuracy report for `target` with no results yet.

    `given` says whether the check uses the user's inputs, and not made-up samples.
    """
    notes = [_ONLY_SAMPLES] * (not given) + [_ONLY_EMULATED] * target.emulated
    inputs = "the inputs given" if given else "sample inputs"
    return AccuracyReport("", where_of(target), inputs, notes=tuple(notes))


def _agrees(agreement: Agreement) -> bool:
    return not (agreement.wrong or agreement.undecided)


def _is_off(agreement: Agreement) -> bool:
    """Whether outputs differ from the CPU's by enough to need an explanation.

    They do if `agreement` lists any as wrong or undecided, or if they are over 2% off.
    """
    return not _agrees(agreement) or agreement.error > _SEARCH_PAST
