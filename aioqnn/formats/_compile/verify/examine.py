"""One check of one compiled model: run it, compare, and search if it is off."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._model.model import Model, Target
from ..._model.parts import SplitModel
from ..._model.report import AccuracyReport, Culprit, combined, share
from ..._onnx.cpu import Tensors
from . import compare
from .anatomy import Anatomy
from .causes import ON_HOST, Fault
from .journal import Failure, Journal
from .record import Request, where_of
from .reference import Original, Reference
from .running import Bench
from .search import Findings, Probe, Search

_ONLY_SAMPLES = (
    "Sample inputs cannot show a fault that only other values reach: check with real ones too."
)
_ONLY_EMULATED = "The emulator's faults may not be a device's, and a device may have its own."


class Examined(NamedTuple):
    report: AccuracyReport
    faults: Sequence[Fault] = ()
    #: Whether the same check would give the same report.
    lasting: bool = True


class Examiner:
    """`anatomy` is of the model as it is compiled, and `original` as its user wrote it."""

    def __init__(
        self,
        journal: Journal,
        label: str,
        target: Target,
        request: Request,
        anatomy: Anatomy,
        original: Original,
    ) -> None:
        self._journal, self._label, self._request = journal, label, request
        self._anatomy, self._original = anatomy, original
        self.bench = Bench(target)
        self._blank = blank_report(target, given=bool(request.inputs))

    @functools.cached_property
    def reference(self) -> Reference | Failure:
        self._journal.say("Running it on the CPU")
        return self._journal.step(
            "reference", lambda _: self._original.answers(self._label, self._request.inputs)
        )

    def examine(self, model: Model | SplitModel, probe: Probe, key: object) -> Examined:
        """`key` tells this compile of the model from others."""
        if isinstance(reference := self.reference, Failure):
            why = reference.text if reference.kind != "crash" else f"it {reference.text}"
            return Examined(self._unchecked(f"ONNX Runtime's CPU cannot run it: {why}."))
        self._journal.say("Running it on the backend")
        results = []
        for at, inputs in enumerate(reference.inputs):
            result = self._journal.step((key, "run", at), lambda _: self.bench.run(model, inputs))  # noqa: B023
            if not isinstance(result, Failure):
                results.append(result)
            elif result.kind == "untried":
                note = f"It could not be loaded for the check: {result.text}."
                return Examined(self._unchecked(note), lasting=False)
            else:
                return self._failed(
                    Search(self._journal, (key, at), self._anatomy, probe, inputs), result
                )
        reports = [
            replace(self._blank, outputs=compare.accuracies(actual, expected))
            for actual, expected in zip(results, reference.outputs, strict=True)
        ]
        report = combined(reports)
        if not report.outputs:
            return Examined(self._unchecked("It has no outputs that are tensors of numbers."))
        errors = [_error(*pair) for pair in zip(results, reference.outputs, strict=True)]
        worst_first = sorted(range(len(errors)), key=lambda at: -errors[at])
        notes: list[str] = []
        for at in worst_first:
            layers = self._request.layers and at == worst_first[0]
            if not errors[at] and not layers:
                break
            findings, note = self._explain(at, errors[at], probe, key, layers)
            report = replace(report, layers=report.layers or tuple(findings.layers))
            if findings.faults:
                culprits = tuple({one.culprit: None for one in findings.faults})
                return Examined(replace(report, culprits=culprits), findings.faults)
            notes = notes or [note]
        return Examined(replace(report, notes=(*filter(None, notes), *report.notes)))

    def _explain(
        self, at: int, error: float, probe: Probe, key: object, layers: bool
    ) -> tuple[Findings, str]:
        """The nodes at fault on one sample, or else a note on why its outputs are off."""
        reference = self.reference
        assert isinstance(reference, Reference)
        inputs, outputs = reference.inputs[at], reference.outputs[at]
        found = self._journal.step(
            ("restless", at), lambda _: self._original.restlessness(inputs, outputs)
        )
        is_random, noise = (False, 0.0) if isinstance(found, Failure) else found
        search = Search(self._journal, (key, at), self._anatomy, probe, inputs)
        findings = search.error(error, noise, every_layer=layers) if search.survey() else Findings()
        off = f"Its outputs are up to {share(error)} off"
        if findings.faults or not error:
            return findings, ""
        if is_random:
            return findings, "It is random: two runs on the CPU differ, so its outputs must too."
        if noise > compare.TOLERANCE and 3 * noise > error:
            unstable = f"rounding its inputs moves the CPU's own outputs by {share(noise)}"
            return findings, f"It is unstable: {unstable}. {off}, and no node is at fault."
        if findings.excuse or error < 0.05:
            excuse = findings.excuse or "that is rounding"
            return findings, f"{off}, and no node is at fault: {excuse}."
        cause = f"its outputs are up to {share(error)} off, and no one node was found to blame"
        return findings._replace(faults=[self._everything(cause, "differs")]), ""

    def _failed(self, search: Search, failure: Failure) -> Examined:
        if search.survey():
            faults = search.crash(failure).faults
        else:
            faults = [self._everything(f"running it failed ({failure.text})", failure.kind)]
        return Examined(replace(self._blank, culprits=(faults[0].culprit,)), faults)

    def _everything(self, cause: str, kind: str) -> Fault:
        culprit = Culprit("", "", cause, ON_HOST, "crash" if kind == "crash" else "differs")
        return Fault(culprit, tuple(node.name for node in self._anatomy.nodes))

    def _unchecked(self, why: str) -> AccuracyReport:
        return replace(self._blank, notes=(why,))


def blank_report(target: Target, *, given: bool) -> AccuracyReport:
    notes = [_ONLY_SAMPLES] * (not given) + [_ONLY_EMULATED] * target.emulated
    inputs = "the inputs given" if given else "sample inputs"
    return AccuracyReport("", where_of(target), inputs, notes=tuple(notes))


def _error(actual: Tensors, expected: Tensors) -> float:
    """The largest among the outputs that are off, or 0."""
    pairs = [(actual[name], one) for name, one in expected.items() if name in actual]
    return max(
        (compare.relative_error(*two) for two in pairs if not compare.is_close(*two)), default=0
    )
