"""Places a profile's events in time, for spans and for trace files.

Times are whole microseconds, and every interval is at least one long and inside its parent:
viewers drop finer parts, and warn about empty spans and about children that stick out.
"""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._qnn.events import RawEvent
from . import _events as events
from . import _fused as fused
from ._op import shown_shapes
from ._ops import Run

Attributes = dict[str, str | bool | int | float]
Window = tuple[int, int]

_MAX_EVENT_ATTRIBUTES = 64  # an SDK keeps 128 attributes on a span
_MAX_STAGE_DEPTH = 8
_MAX_STAGES = 128


class Interval(NamedTuple):
    name: str
    start: int
    end: int
    attributes: Attributes
    children: Iterable["Interval"] = ()  # to go through once: ops are made as they are wanted


def clamp(start: int, end: int, window: Window) -> Window:
    start = min(max(start, window[0]), window[1] - 1)
    return start, min(max(end, start + 1), window[1])


def end_to_end(lengths: Sequence[float], window: Window) -> list[Window]:
    """Lay lengths in a row, shrunk if they must be. They overlap only if too many to fit."""
    start, end = window
    tiny = sum(length < 1 for length in lengths)
    scale = min(1.0, max(end - start - tiny, 0) / (sum(n for n in lengths if n >= 1) or 1))
    placed, exact, left = [], 0.0, start
    for index, length in enumerate(lengths):
        exact += length * scale if length >= 1 else 1
        still_to_come = len(lengths) - index - 1
        right = max(min(start + round(exact), end - still_to_come), left + 1)
        placed.append(clamp(left, right, window))
        left = right
    return placed


def device(
    run: Run, window: Window, max_ops: int, clocks: Iterable[int] = (), count: int | None = None
) -> Interval:
    """A native execute call: the accelerator within it and the `max_ops` heaviest ops in that.

    `count` is the number of ops, if `run` lacks some.
    """
    attributes = event_attributes(run.others)
    if not (run.nodes or run.accelerator_time):
        return Interval("device", *window, attributes)

    room = window[1] - window[0]
    length = min(run.accelerator_time or room, room)
    start = window[0] + (room - length) // 2  # the way there and the way back are alike
    inner, shift = (start, start + length), None
    if run.has_timestamps and all(starts := [row.timestamp for row in run.nodes]):
        shift = _clock_shift([*run.others, *run.nodes], window, clocks)
        last = max(s + round(n) for s, n in zip(starts, run.weights.tolist(), strict=True)) + shift
        start = min(max(start, last - length), min(starts) + shift)
        inner = clamp(start, max(start + length, last), window)

    summary: Attributes = {"qnn.timing": _timing(inner[1] - inner[0] == run.accelerator_time)}
    if run.nodes:
        summary["qnn.ops.count"] = count = count or len(run.nodes)
        summary["qnn.ops.omitted"] = max(count - max_ops, 0)
    inside = ops(run, inner, max_ops, shift) if max_ops else []
    accelerator = Interval("accelerator", *inner, summary, inside)
    return Interval("device", *window, attributes, [accelerator])


def ops(run: Run, window: Window, max_ops: int, shift: int | None) -> Iterator[Interval]:
    weights = run.weights
    if not run.busy_time and run.cycles:  # shares alone: let them fill the window
        weights = weights * (window[1] - window[0])
    omitted = max(len(weights) - max_ops, 0)
    by_weight = np.argpartition(weights, omitted) if omitted else np.arange(len(weights))
    kept = np.sort(by_weight[omitted:]).tolist()
    lengths = weights[kept].tolist()
    if omitted:
        lengths.append(weights[by_weight[:omitted]].sum().item())

    if shift is None:
        waiting = max(window[1] - window[0] - (run.busy_time or window[1] - window[0]), 0)
        places = end_to_end(lengths, (window[0] + waiting, window[1]))
    else:
        starts = [run.nodes[index].timestamp + shift for index in kept]
        starts += [window[1] - round(lengths[-1])] * bool(omitted)
        places = [clamp(s, s + round(n), window) for s, n in zip(starts, lengths, strict=True)]

    cycles_left = run.cycles
    for index, length, (start, end) in zip(kept, lengths, places, strict=False):
        op = run.op(index)
        measured = not op.estimated and abs(end - start - length) <= 1
        attributes: Attributes = {"qnn.op.name": op.name, "qnn.timing": _timing(measured)}
        if op.type is not None:
            attributes["qnn.op.type"] = op.type
        if op.cycles is not None:
            attributes["qnn.op.cycles"] = _number(op.cycles)
            cycles_left -= op.cycles
        if op.node != op.name:
            attributes["qnn.op.node"] = op.node
        described = {"module": op.module, "shapes": shown_shapes(op), "dtype": op.dtype}
        if group := run.fused_with(index):
            described["fused"] = fused.type_of(group)
        attributes |= {f"qnn.op.{key}": value for key, value in described.items() if value}
        if index in run.details:
            attributes |= event_attributes(run.details[index])
        yield Interval(op.name or "(unnamed)", start, end, attributes)
    if omitted:
        rest: Attributes = {"qnn.ops.count": omitted, "qnn.timing": "estimated"}
        if run.cycles:
            rest["qnn.op.cycles"] = _number(cycles_left)
        yield Interval("other ops", *places[-1], rest)


def stages(rows: Sequence[RawEvent], window: Window) -> tuple[Attributes, list[Interval]]:
    """A load or a finalize: its stages as intervals, and its other events as attributes."""
    shift = _clock_shift([row for row in rows if row.depth == 0], window, (0,))
    return _stages(events.tree(rows[:_MAX_STAGES]), window, shift, 0)


def _stages(
    siblings: Sequence[events.Event], window: Window, shift: int, depth: int
) -> tuple[Attributes, list[Interval]]:
    # QNN's typed events overlap (RPC time holds accelerator time) and may outlast the whole call,
    # so only those that have parts become intervals. The untyped ones are consecutive stages.
    drawn: list[events.Event] = []
    noted: list[events.Event] = []
    for event in siblings:
        stage = event.children or event.type not in range(events.BACKEND, 2**32)
        fits = event.unit == "us" and depth < _MAX_STAGE_DEPTH
        (drawn if stage and fits else noted).append(event)

    intervals = []
    lengths = [events.amount(event.value) for event in drawn]
    for event, length, place in zip(drawn, lengths, end_to_end(lengths, window), strict=True):
        start = (event.timestamp or 0) + shift
        if event.timestamp and window[0] - 1 <= start <= window[1]:
            place = clamp(start, start + length, window)
        attributes, children = _stages(event.children, place, shift, depth + 1)
        attributes["qnn.timing"] = _timing(abs(place[1] - place[0] - length) <= 1)
        intervals.append(Interval(event.name or "(unnamed)", *place, attributes, children))
    return _attributes((e.name, e.unit, e.value, e.data) for e in noted), intervals


def _clock_shift(rows: Sequence[RawEvent], window: Window, clocks: Iterable[int]) -> int:
    """What to add to timestamps, whose clock QNN does not name.

    A clock of the host fits if it puts the first event inside the call. Otherwise the events
    keep their distances and the first one starts with the call.
    """
    first = min([row.timestamp for row in rows if row.timestamp], default=0)
    fitting = (shift for shift in clocks if window[0] <= first + shift <= window[1])
    return next(fitting, window[0] - first)


def event_attributes(rows: Sequence[RawEvent]) -> Attributes:
    return _attributes(
        (row.identifier, events.UNIT_NAMES.get(row.unit, row.unit), row.value, row.data)
        for row in rows[:_MAX_EVENT_ATTRIBUTES]
    )


def _attributes(found: Iterable[tuple[str, str | int, float, bytes | None]]) -> Attributes:
    attributes: Attributes = {}
    for name, unit, value, data in found:
        key = _key(name, unit) if data is None else _key(name, "bytes")
        if key in attributes:
            key = f"{key}.{len(attributes)}"
        attributes[key] = _number(value if data is None else len(data))
    return attributes


@functools.lru_cache(maxsize=256)
def _key(name: str, unit: str | int) -> str:
    words = re.findall(r"[a-z0-9]+", name[:100].lower()) or ["unnamed"]
    if unit in ("us", "bytes", "cycles") and words[-1] != unit:
        words.append(str(unit))
    return "qnn.event." + "_".join(words)


def _number(value: float) -> float | str:
    """OTLP's integers are signed, and JSON has no infinity."""
    return value if abs(value) < 2**63 else float(value) if math.isfinite(value) else str(value)


def _timing(measured: bool) -> str:
    return "measured" if measured else "estimated"
