"""What a load asks to have checked, and what a cache entry remembers of earlier checks."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from ..._cache.entry import Contents
from ..._formats.onnx.dims import with_dims
from ..._formats.onnx.reader import Value
from ..._model.agreement import OutputRule
from ..._model.arrays import Array, Tensors
from ..._model.model import Model, Stages, Target
from ..._model.options import Policy, Verify, calls_in
from ..._model.parts import SplitModel
from ..._model.report import AccuracyReport, Culprit, including, report_from_dict
from ..._words import did_you_mean, quoted
from ...errors import InputError, QnnError
from .spec import CompileSpec

VERSION = 1

_NOTE = "accuracy"
_SAMPLES, _LAYERS = "samples", "+layers"
_MOST_REPORTS = 8


class CheckRequest(NamedTuple):
    """The accuracy check that a load asks for: which inputs to use, and what to do on a fault.

    `inputs` has the user's inputs to check with, a dict of arrays for each call. If there are none,
    the check makes up samples. `key` is the name under which the cache keeps this check's report.
    `layers` says whether to measure the error of every node too. `policy` says whether the check is
    required, and whether a fault moves nodes to the host, raises or is only reported.
    """

    inputs: Sequence[Tensors]
    key: str
    layers: bool
    policy: Policy

    @classmethod
    def of(cls, spec: CompileSpec, inputs: Sequence[Value]) -> "CheckRequest | None":
        """Make the request for the accuracy check that the options of `spec` ask for.

        `inputs` describes the model's inputs, against which the user's arrays in ``verify=`` are
        validated. Returns None if the options turn the check off.
        """
        options, inputs = spec.options, [with_dims(one, spec.dims) for one in inputs]
        if options.policy.check == "never":
            return None
        given = checked_inputs(options.verify, spec.label, inputs)
        digest = hashlib.sha256()
        for array in (array for one in given for array in one.values()):
            digest.update(array.tobytes())
        key = (digest.hexdigest()[:32] if given else _SAMPLES) + _LAYERS * options.layers
        return cls(given, key, options.layers, options.policy)


def checked_inputs(verify: Verify, label: str, inputs: Sequence[Value]) -> list[Tensors]:
    """Validate the arrays that the user gave as ``verify=``. Returns a dict of copies per call.

    The list is empty if `verify` is True, False or None. `inputs` describes the model's inputs,
    whose order and dtypes the copies have. A missing input, a wrong name or shape, or values that
    do not fit the dtype raise `InputError`, in which `label` names the model. Calls in a row that
    are given the same array object, as a large KV cache may be, share one copy.
    """
    names = [value.name for value in inputs]
    checked = []
    last: dict[str, object] = {}
    copies: dict[str, Array] = {}
    for given in calls_in(verify):
        for name in given.keys() - set(names):
            raise InputError(
                f'the inputs to check {label} with have "{name}", and it takes {quoted(names)}.'
                f"{did_you_mean(name, names)}"
            )
        if missing := [name for name in names if name not in given]:
            raise InputError(f"the inputs to check {label} with lack {quoted(missing)}. Give all.")
        for value in inputs:
            array = given[value.name]
            if value.name not in last or array is not last[value.name]:
                last[value.name], copies[value.name] = array, _array(array, value, label)
        checked.append(dict(copies))
    return checked


def cast_inputs(verify: Verify, label: str, inputs: Sequence[Value]) -> list[Tensors]:
    """Copy the arrays that the user gave as ``verify=`` to the model's dtypes, one dict per call.

    The list is empty if `verify` is True, False or None. `inputs` describes the model's inputs.
    Values that do not fit the dtype raise `InputError`, in which `label` names the model. Shapes
    are not checked, and an array whose name the model lacks is passed on as it is.
    """
    values = {value.name: value for value in inputs}
    return [
        {k: _cast(one, values[k], label) if k in values else one for k, one in call.items()}
        for call in calls_in(verify)
    ]


def _cast(given: object, value: Value, label: str) -> Array:
    """Copy `given`, an array from the user's ``verify=``, to the dtype of the input `value`.

    It raises `InputError` if the values do not fit that dtype. `label` names the model in the
    error.
    """
    try:
        array = np.asarray(given)
        is_whole = array.dtype.kind in "iu" and np.dtype(value.dtype).kind in "iu"
        with np.errstate(over="raise"):
            cast = array.astype(value.dtype, "C", "unsafe" if is_whole else "same_kind")
        if is_whole and not np.array_equal(cast, array):
            raise ValueError("its values do not fit")
    except Exception as error:  # each framework has errors of its own
        raise _needs(value, label, f"an array of {value.dtype}: {error}.") from None
    return cast


def _needs(value: Value, label: str, what: str) -> InputError:
    return InputError(f'input "{value.name}" to check {label} with needs {what}')


def _array(given: object, value: Value, label: str) -> Array:
    cast = _cast(given, value, label)
    if cast.shape != value.shape:
        remedy = "Resize or pad the array, or load with other dims=."
        raise _needs(value, label, f"shape {value.shape} and got {cast.shape}. {remedy}")
    return cast


class Record(NamedTuple):
    """What the compile and the accuracy checks of one model have found, kept in its cache entry.

    `stale` is True if the shapes that the ONNX file declares for inner tensors were wrong, and were
    ignored. `host` has the nodes of the rewritten model that checks have moved to the host, each
    with the reason, and `moved` has the faults that this has mended. `known` has the faults that
    the model's graph shows without a run.

    `reports` has the report of each check by its `CheckRequest.key`, the newest last. `rules` says
    how each output is to be compared with the CPU's, for the checks of real calls.
    """

    stale: bool = False
    host: Mapping[str, str] = {}
    moved: tuple[Culprit, ...] = ()
    known: tuple[Culprit, ...] = ()
    reports: Mapping[str, AccuracyReport] = {}
    rules: Mapping[str, OutputRule] = {}

    def answers(self, request: CheckRequest | None) -> bool:
        """Whether a stored report answers this request for an accuracy check, so none has to run.

        It is also True if `request` is None, which asks for no check.
        """
        return request is None or self._report(request) is not None

    def report(self, request: CheckRequest | None, name: str, where: str) -> AccuracyReport:
        """Make the accuracy report for a load, from this record of the model's earlier checks.

        It starts from the stored report of the check that `request` asks for. It adds the nodes
        that were moved to the host, and the faults that show without running the model. `name` is
        the model's name for the report.

        If that check is not stored, or `request` is None, it starts from a blank report, whose
        empty `inputs` field means that nothing was run. `where` describes the backend for that
        blank report.
        """
        found = (request and self._report(request)) or AccuracyReport(name, where, "")
        known = (one for one in self.known if one.kind != "hazard" or one.node not in self.host)
        return including(replace(found, model=name, moved=self.moved), *known)

    def _report(self, request: CheckRequest) -> AccuracyReport | None:
        """The stored accuracy report that answers `request`, or None if a new check has to run.

        The newest report that found a fault answers it, whichever inputs showed that fault, unless
        the request only wants faults reported, as `aioqnn.check` does. Otherwise a check that is
        only wanted if possible takes the newest report, by preference one that compared outputs.
        One that is required needs a report on the same inputs, with each node's error if it asks
        for those.
        """
        newest_first = [*reversed([*self.reports.values()])]
        faulty = next((one for one in newest_first if one.culprits), None)
        if faulty and not request.policy.reports_only:
            return faulty  # a load never forgets a fault, whichever inputs showed it
        if request.policy.check == "if possible":  # any earlier check will do
            return min(newest_first, key=lambda one: not one.outputs, default=None)
        return self.reports.get(request.key) or self.reports.get(request.key + _LAYERS)

    def with_report(self, key: str, report: AccuracyReport) -> "Record":
        """Return a copy of this record with `report` added, under the `key` of its request.

        If that makes over eight reports, the oldest that found no fault is dropped, or else the
        oldest.
        """
        reports = [*self.reports.items(), (key, report)]
        if len(reports) > _MOST_REPORTS:
            reports.remove(max(reports[:-1], key=lambda pair: not pair[1].culprits))
        return self._replace(reports=dict(reports))

    def as_notes(self) -> dict[str, Any]:
        """Convert this record of a model's checks to JSON's types, for its cache entry."""
        saved = self._asdict() | {
            "moved": [asdict(one) for one in self.moved],
            "known": [asdict(one) for one in self.known],
            "reports": {key: one.to_dict() for key, one in self.reports.items()},
        }
        return {_NOTE: {"version": VERSION, **saved}}

    @classmethod
    def in_notes(cls, notes: Mapping[str, Any]) -> "Record":
        """Read the record of a model's checks from `notes`, the JSON that its cache entry holds.

        The record is empty if the notes have none, or one of another version. They are not
        validated, since the entry is only used if it was written by this same code.
        """
        if (saved := notes.get(_NOTE, {})).get("version") != VERSION:
            return cls()
        reports = {key: report_from_dict(one) for key, one in saved["reports"].items()}
        return cls(
            saved["stale"],
            saved["host"],
            tuple(Culprit(**one) for one in saved["moved"]),
            tuple(Culprit(**one) for one in saved["known"]),
            {key: one for key, one in reports.items() if one},
            {
                name: OutputRule(kind, tuple(probabilities), axis, tuple(starts), *rest)
                for name, (kind, probabilities, axis, starts, *rest) in saved.get(
                    "rules", {}
                ).items()
            },
        )


class Cached(NamedTuple):
    """A compiled `model` from the cache, with the `record` of its earlier accuracy checks.

    The child process is given one when it has only to check the model, and need not compile it
    first.
    """

    model: Model | SplitModel
    record: Record


class Outcome(NamedTuple):
    """The result of compiling and checking a plain ONNX model in the child process.

    `contents` is the compiled model as the cache is to hold it, or None if the child only checked
    one that was cached. `record` is what the compile and the checks have found. `to_keep` is that
    record for the cache, without any report that may differ next time. `stages` has the child's
    timed steps. `error` is what cut the check short, if anything did, and is to be raised once the
    compiled model has been stored.
    """

    contents: Contents | None
    record: Record
    to_keep: Record
    stages: Stages
    error: QnnError | None = None


def where_of(target: Target) -> str:
    """A phrase for an accuracy report: the backend and chip of `target`, and if they are emulated.

    An example is "the HTP backend of SC8380XP, emulated".
    """
    return f"{target.describe()}, {'emulated' if target.emulated else 'on this machine'}"
