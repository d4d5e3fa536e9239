"""One check of one compiled model: run it, compare, and search if it is off."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._model.model import Model, Target
from ..._model.parts import SplitModel
from ..._model.report import RANDOM, AccuracyReport, Culprit, combined, share
from ..._onnx.cpu import Tensors
from . import compare
from .anatomy import Anatomy
from .causes import ON_HOST, Fault
from .journal import Failure, Journal
from .record import Request, where_of
from .reference import Original, Reference
from .running import Bench
from .search import PAST_ROUNDING, Findings, Probe, Search

_ONLY_SAMPLES = (
    "Sample inputs cannot show a fault that only other values reach: check with real ones too."
)
_ONLY_EMULATED = "The emulator's faults may not be a device's, and a device may have its own."
_SEARCH_ANYWAY = "Run `aioqnn check`, which looks for the node however much memory that takes"


class Examined(NamedTuple):
    report: AccuracyReport
    faults: Sequence[Fault] = ()
    #: Whether the same check would give the same report.
    lasting: bool = True
    #: False if a search was called for, and left out to spare memory.
    searched: bool = True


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
        answers = (one for outputs in reference.outputs for one in outputs.values())
        if not any(errors) and not any(np.isfinite(one).any() for one in answers):
            why = "The CPU gives no finite value to compare with. Check it with other inputs."
            return Examined(self._unchecked(why))
        searched = not any(errors) or not self._is_too_large()
        worst_first = sorted(range(len(errors)), key=lambda at: -errors[at])
        notes: list[str] = []
        for at in worst_first:
            layers = self._request.layers and at == worst_first[0]
            if not errors[at] and not layers:
                break
            findings, note = self._explain(at, errors[at], probe, key, layers)
            report = replace(report, layers=report.layers or tuple(findings.layers))
            if findings.faults:
                return self._blaming(report, findings.faults, searched)
            if note.startswith(RANDOM) and not findings.judged:
                return Examined(self._unchecked(note), searched=searched)
            notes = notes or [note]
        report = replace(report, notes=(*filter(None, notes), *report.notes))
        return Examined(report, searched=searched)

    def _is_too_large(self) -> bool:
        """To search, which holds all its tensors at once."""
        most, reference = self._request.most_values, self.reference
        return most is not None and isinstance(reference, Reference) and reference.values > most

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
        findings = Findings(judged=False)
        if not self._is_too_large() and search.survey():
            findings = search.error(error, noise, every_layer=layers)
        if findings.faults or not error:
            return findings, ""
        nodes = "no node is at fault" if findings.judged else "its nodes were not compared"
        off = f"Its outputs are up to {share(error)} off, and {nodes}"
        if is_random:
            return findings, f"{RANDOM}, so that no two runs agree, on the CPU too, and {nodes}."
        if noise > PAST_ROUNDING and 3 * noise > error:
            unstable = f"rounding its inputs moves the CPU's own outputs by {share(noise)}"
            return findings, f"{off}. It is unstable on these inputs: {unstable}."
        if findings.excuse or error < max(PAST_ROUNDING, 3 * noise):
            return findings, f"{off}: {findings.excuse or 'rounding can do that much'}."
        cause = f"its outputs are up to {share(error)} off"
        cause += ", and no one node was found to blame" * (not self._is_too_large())
        return findings._replace(faults=[self._everything(cause, "differs")]), ""

    def _failed(self, search: Search, failure: Failure) -> Examined:
        searched = not self._is_too_large()
        if searched and search.survey():
            faults = search.crash(failure).faults
        else:
            faults = [self._everything(f"running it failed ({failure.text})", failure.kind)]
        return self._blaming(self._blank, faults, searched)

    def _blaming(self, report: AccuracyReport, faults: Sequence[Fault], searched: bool) -> Examined:
        """A node that a rewrite added has the name of the user's, and here gets its op type."""
        types = self._original.op_types
        faults = [
            Fault(replace(one, op_type=types.get(one.node, one.op_type)), nodes)
            for one, nodes in faults
        ]
        culprits = tuple({one.culprit: None for one in faults})
        return Examined(replace(report, culprits=culprits), faults, searched=searched)

    def _everything(self, cause: str, kind: str) -> Fault:
        remedy = _SEARCH_ANYWAY if self._is_too_large() else ON_HOST
        culprit = Culprit("", "", cause, remedy, "crash" if kind == "crash" else "differs")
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
