"""What a load asks to have checked, and what a cache entry remembers of earlier checks."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from ..._cache.entry import Contents
from ..._compiler.graph.cpu import Tensors
from ..._formats.onnx.dims import with_dims
from ..._formats.onnx.reader import Value
from ..._model.model import Model, Stages, Target
from ..._model.options import Verify
from ..._model.parts import SplitModel
from ..._model.report import AccuracyReport, Culprit, including, report_from_dict
from ..._words import did_you_mean, quoted
from ...errors import InputError, QnnError
from .job import Job

VERSION = 1

_NOTE = "accuracy"
_SAMPLES, _LAYERS = "samples", "+layers"
_MOST_REPORTS = 8


class Request(NamedTuple):
    """A check that is wanted. With no `inputs` it is on samples."""

    inputs: Sequence[Tensors]
    key: str
    layers: bool
    is_default: bool
    #: Whether it is for `aioqnn.check`, which reports on its own inputs alone.
    reports_only: bool = False

    @classmethod
    def of(cls, job: Job, inputs: Sequence[Value]) -> "Request | None":
        options, inputs = job.options, [with_dims(one, job.dims) for one in inputs]
        if options.verify is False:
            return None
        given = checked_inputs(options.verify, job.label, inputs)
        digest = hashlib.sha256()
        for array in (array for one in given for array in one.values()):
            digest.update(array.tobytes())
        key = (digest.hexdigest()[:32] if given else _SAMPLES) + _LAYERS * options.layers
        return cls(given, key, options.layers, options.verify is None, options.reports_only)


def checked_inputs(verify: Verify, label: str, inputs: Sequence[Value]) -> list[Tensors]:
    """Copies of the inputs that `verify` holds, in the model's order and types.

    An array that stays the same from call to call, as a large cache may, is copied once.
    """
    if verify is None or isinstance(verify, bool):
        return []
    names = [value.name for value in inputs]
    checked = []
    last: dict[str, object] = {}
    copies: dict[str, np.ndarray[Any, Any]] = {}
    for given in [verify] if isinstance(verify, Mapping) else verify:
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


def cast_for(given: object, value: Value, label: str) -> np.ndarray[Any, Any]:
    """A copy of an input to check with, in the model's type."""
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


def _array(given: object, value: Value, label: str) -> np.ndarray[Any, Any]:
    cast = cast_for(given, value, label)
    if cast.shape != value.shape:
        remedy = "Resize or pad the array, or load with other dims=."
        raise _needs(value, label, f"shape {value.shape} and got {cast.shape}. {remedy}")
    return cast


class Record(NamedTuple):
    """What is known of one compiled model."""

    #: Whether the sizes that its file notes had to be disbelieved.
    stale: bool = False
    #: The prepared model's nodes that checks have moved to the host, and why.
    host: Mapping[str, str] = {}
    moved: tuple[Culprit, ...] = ()
    #: The faults that its graph shows without a run.
    known: tuple[Culprit, ...] = ()
    #: By the key of the request, the newest last.
    reports: Mapping[str, AccuracyReport] = {}

    def answers(self, request: Request | None) -> bool:
        return request is None or self._report(request) is not None

    def report(self, request: Request | None, name: str, where: str) -> AccuracyReport:
        """Its `inputs` are empty if no check ran."""
        found = (request and self._report(request)) or AccuracyReport(name, where, "")
        known = (one for one in self.known if one.kind != "hazard" or one.node not in self.host)
        return including(replace(found, model=name, moved=self.moved), *known)

    def _report(self, request: Request) -> AccuracyReport | None:
        newest_first = [*reversed([*self.reports.values()])]
        faulty = next((one for one in newest_first if one.culprits), None)
        if faulty and not request.reports_only:  # a load forgets no fault that any inputs showed
            return faulty
        if request.is_default:
            return min(newest_first, key=lambda one: not one.outputs, default=None)
        return self.reports.get(request.key) or self.reports.get(request.key + _LAYERS)

    def having(self, key: str, report: AccuracyReport) -> "Record":
        reports = [*self.reports.items(), (key, report)]
        if len(reports) > _MOST_REPORTS:
            reports.remove(max(reports[:-1], key=lambda pair: not pair[1].culprits))
        return self._replace(reports=dict(reports))

    def as_notes(self) -> dict[str, Any]:
        saved = self._asdict() | {
            "moved": [asdict(one) for one in self.moved],
            "known": [asdict(one) for one in self.known],
            "reports": {key: one.to_dict() for key, one in self.reports.items()},
        }
        return {_NOTE: {"version": VERSION, **saved}}

    @classmethod
    def in_notes(cls, notes: Mapping[str, Any]) -> "Record | None":
        """None for an entry from another version."""
        try:
            if (saved := notes[_NOTE])["version"] != VERSION:
                return None
            reports = {key: report_from_dict(one) for key, one in saved["reports"].items()}
            return cls(
                saved["stale"],
                saved["host"],
                tuple(Culprit(**one) for one in saved["moved"]),
                tuple(Culprit(**one) for one in saved["known"]),
                {key: one for key, one in reports.items() if one},
            )
        except (KeyError, TypeError, AttributeError):
            return None


class Cached(NamedTuple):
    model: Model | SplitModel
    record: Record


class Outcome(NamedTuple):
    """What the child answers."""

    contents: Contents | None  # if it compiled anything
    record: Record
    to_keep: Record  # without a report that may be different next time
    stages: Stages
    #: What cut the check short, to be raised once the compiled model has been kept.
    error: QnnError | None = None


def where_of(target: Target) -> str:
    return f"{target.describe()}, {'emulated' if target.emulated else 'on this machine'}"
