"""Reads the CSV that Qualcomm's qnn-profile-viewer makes from a log of qnn-net-run.

Its Message column gives a row's phase, such as INIT or EXECUTE, whereas in ONNX Runtime's CSV that
column gives the event's type. Each call starts with a row for the time that qnn-net-run measured,
whose Timing Source is NETRUN, and the backend's events follow.
"""

import re
from collections.abc import Sequence

from ..._qnn.events import RawEvent
from ...errors import InputError
from .. import _events as events
from .._data import CallRows
from .csv_rows import HTP_TYPES, Line, event_on, order_error

_GRAPH = re.compile(r"Graph \d+: (.*)")
_TOTAL = re.compile(r"QNN \([a-z -]+\) time", re.IGNORECASE)
_OPERATIONS = {"INIT": "load", "DE-INIT": "free"}


def is_viewer_csv(lines: Sequence[Line]) -> bool:
    return any(map(_starts_a_call, lines))


def read(lines: Sequence[Line], model: str) -> list[CallRows]:
    calls: list[list[Line]] = []
    for line in lines:
        if _phase(line) == "EXECUTE IPS":
            continue  # the calls a second, which follow from the rest
        if _starts_a_call(line):
            calls.append([])
        elif not calls or _phase(line) != _phase(calls[-1][0]):
            raise order_error(line.number, "the backend's event follows no NETRUN row of its phase")
        calls[-1].append(line)
    if not calls:
        raise InputError("it has no events. Was --profiling_level given to qnn-net-run?")
    _check_whole(calls)
    return [_call(call, model) for call in calls]


def _phase(line: Line) -> str:
    return line.cells["message"].upper()


def _name(line: Line) -> str:
    return line.cells["event identifier"]


def _starts_a_call(line: Line) -> bool:
    return line.cells.get("timing source", "").upper() == "NETRUN"


def _call(lines: list[Line], model: str) -> CallRows:
    phase, graph = _phase(lines[0]), _GRAPH.fullmatch(_name(lines[0]))
    rows: list[RawEvent] = []
    seen: set[int] = set()
    for line in lines:
        row = event_on(line)
        kind = row.type
        if line is lines[0]:
            kind, row = events.BACKEND, row._replace(identifier="qnn-net-run time")
        elif kind in HTP_TYPES.values():
            if kind in seen:
                raise order_error(line.number, f"{row.identifier[:80]!r} comes twice in one run")
            seen.add(kind)
        elif row.depth:
            kind = events.NODE if phase == "EXECUTE" else events.UNTYPED
            if row.unit == events.CYCLES and events.ACCELERATOR_CYCLES not in seen:
                raise order_error(line.number, "an op's cycles come before their total")
        elif not _TOTAL.fullmatch(row.identifier):
            kind = events.BACKEND
        # Its timestamp is when the call was logged, and so the same for all of its events.
        rows.append(row._replace(type=kind, timestamp=0))
    operation = _OPERATIONS.get(phase, phase.lower())
    return CallRows(rows, {"model": model, "graph": graph and graph[1], "operation": operation})


def _check_whole(calls: list[list[Line]]) -> None:
    """Raise `InputError` if a profiling CSV was cut off in the middle of its last call.

    `calls` has the file's lines, grouped by call. The last call counts as cut off if it and the
    call just before it are execute calls of one graph, and they end with events of different names.
    Any other file passes.
    """
    *before, last = calls
    if not before or _phase(last[0]) != "EXECUTE" or _phase(before[-1][0]) != "EXECUTE":
        return
    if _name(last[0]) == _name(before[-1][0]) and _name(last[-1]) != _name(before[-1][-1]):
        raise InputError(
            f"the run that starts on line {last[0].number} is cut short at line "
            f"{last[-1].number}. Delete those lines to read the rest."
        )
