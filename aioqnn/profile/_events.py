"""QNN's profiling events: their types, their units and the tree that they form."""

from collections.abc import Sequence
from typing import NamedTuple

from .._qnn import events as raw
from .._qnn.events import RawEvent

# Event types. UNTYPED is ours, for the stages of a load and for rows that a CSV does not type.
UNTYPED = 0
PART, HOST_PART = 1, 2  # ours too: a part of a model, on the backend or on the host
INIT = 100
FINALIZE = 300
EXECUTE = 400
NODE = raw.NODE
EXECUTE_DEVICE = 407
DEINIT = 500
BACKEND = 1000
ACCELERATOR_CYCLES = 3003
ACCELERATOR_TIME = 3004  # includes waiting for other graphs
ACCELERATOR_BUSY_TIME = 3012

OPERATIONS = {INIT: "load", FINALIZE: "finalize", EXECUTE: "execute", DEINIT: "free"}
"""The types of event that give the total time of a call, and what we name that call."""

MICROSECONDS, BYTES, CYCLES, COUNT, OBJECT, NO_UNIT = range(1, 7)
UNIT_NAMES = {
    MICROSECONDS: "us",
    BYTES: "bytes",
    CYCLES: "cycles",
    COUNT: "count",
    OBJECT: "object",
    NO_UNIT: "none",
}


class Event(NamedTuple):
    """One profiling event from the backend: a named measurement, and the events nested in it.

    ``value`` is the measurement, and ``children`` has the nested events. ``type`` is QNN's number
    for the kind of event, or 0 if it has none. ``unit`` is ``"us"``, ``"bytes"``, ``"cycles"``,
    ``"count"``, ``"object"``, ``"none"``, or the number of a unit that only the backend knows.
    ``timestamp`` is in microseconds on the backend's clock, or None. An opaque object, such as
    QNN's trace of its ops, has ``data`` and perhaps a ``file_name``.
    """

    name: str
    type: int
    unit: str | int
    value: int | float
    timestamp: int | None = None
    children: tuple["Event", ...] = ()
    data: bytes | None = None
    file_name: str | None = None


def amount(value: float) -> int:
    """An event's value rounded to a whole number, or 0 if it is negative, NaN, or 2**64 or more."""
    return round(value) if 0 <= value < 2**64 else 0


def tree(rows: Sequence[RawEvent]) -> tuple[Event, ...]:
    """Build trees from a flat list of profiling events, and return the top-level events.

    In `rows`, each event has a depth and is followed by its children. The list is read backwards,
    so deep nesting needs no recursion.
    """
    waiting: list[tuple[int, Event]] = []
    for row in reversed(rows):
        children = []
        while waiting and waiting[-1][0] > row.depth:
            children.append(waiting.pop()[1])
        unit = UNIT_NAMES.get(row.unit, row.unit)
        event = Event(
            row.identifier,
            row.type,
            unit,
            row.value,
            row.timestamp or None,
            tuple(children),
            row.data,
            row.file_name,
        )
        waiting.append((row.depth, event))
    return tuple(event for _, event in reversed(waiting))
