"""Lays a profile's events out on a timeline, as nested intervals for spans or a trace file.

Times are whole microseconds, and every interval is at least one long and inside its parent: viewers
drop finer parts, and warn about empty spans and about children that stick out.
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
from ._groups import nesting_of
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
    children: Iterable["Interval"] = ()  # can be iterated only once: ops are made on demand


def clamp(start: int, end: int, window: Window) -> Window:
    start = min(max(start, window[0]), window[1] - 1)
    return start, min(max(end, start + 1), window[1])


def end_to_end(lengths: Sequence[float], window: Window) -> list[Window]:
    """Lay intervals of these `lengths` in a row in `window`, and return each one's start and end.

    `window` is a start and an end, and all times are microseconds. The intervals are scaled down if
    they would not fit. Each lasts at least one microsecond, so they overlap if there are too many
    for that.
    """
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
    """Build the interval named "device", which shows QNN's execute call on a timeline.

    Inside it is an interval named "accelerator", for the time on the NPU itself, and inside that
    are the costliest ops. It has neither if the backend reported no ops and no such time.

    `run` holds the call's profiling events, and `window` is the start and end of the execute call,
    in microseconds. Ops, and groups of ops that share a module or a prefix of their names, get up
    to `max_ops` intervals, and one more may stand for the rest. QNN does not say which clock its
    timestamps use, so `clocks` has the offsets to try for converting them to the time of `window`.
    `count` is the call's real number of ops, to report as an attribute, if some were left out of
    `run`.
    """
    attributes = event_attributes(run.others)
    if not (run.nodes or run.accelerator_time):
        return Interval("device", *window, attributes)

    room = window[1] - window[0]
    length = min(run.accelerator_time or room, room)
    # Assume that the way there takes as long as the way back.
    start = window[0] + (room - length) // 2
    inner, shift = (start, start + length), None
    if run.has_timestamps and all(starts := [row.timestamp for row in run.nodes]):
        shift = _clock_shift([*run.others, *run.nodes], window, clocks)
        last = max(s + round(n) for s, n in zip(starts, run.weights.tolist(), strict=True)) + shift
        start = min(max(start, last - length), min(starts) + shift)
        inner = clamp(start, max(start + length, last), window)

    summary: Attributes = {"qnn.timing": _timing(inner[1] - inner[0] == run.accelerator_time)}
    if run.nodes:
        summary["qnn.ops.count"] = count = count or len(run.nodes)
        summary["qnn.ops.omitted"] = count - (max_ops and len(nesting_of(run).heaviest(max_ops)[1]))
    inside = ops(run, inner, max_ops, shift) if max_ops else []
    accelerator = Interval("accelerator", *inner, summary, inside)
    return Interval("device", *window, attributes, [accelerator])


def span_count(run: Run, max_ops: int) -> int:
    """The most spans that the ops of one call, `run`, can get.

    There is one for each op, and one for each group of ops that share a module or a prefix of their
    names. If those are more than `max_ops`, the result is `max_ops` + 1, since one span then stands
    for the rest.
    """
    return min(len(nesting_of(run).weights), max_ops + 1)


def ops(run: Run, window: Window, max_ops: int, shift: int | None) -> Iterator[Interval]:
    """Yield timeline intervals for the costliest ops of one call, `run`.

    The ops are nested in groups by their module or the prefix of their names.

    Up to `max_ops` ops and groups get an interval, and one called "other ops" stands for the rest.
    All lie inside `window`, a start and an end in microseconds. `shift` is added to the ops'
    timestamps to place them there. If it is None, the ops are laid one after another instead.
    """
    nesting = nesting_of(run)
    weights = nesting.weights
    if not run.busy_time and run.cycles:  # shares alone: let them fill the window
        weights = weights * (window[1] - window[0])
    op_weights = weights[len(nesting.groups) :]
    shown_groups, shown_ops = nesting.heaviest(max_ops)

    # For each group, or -1 for the top level, the items to show in it. An item is its first op, its
    # length, and its group's index or None for an op.
    inside: dict[int, list[tuple[int, float, int | None]]] = {at: [] for at in (-1, *shown_groups)}
    is_left = np.ones(len(op_weights), bool)  # for each op, whether no interval covers it
    for at in shown_groups:
        group = nesting.groups[at]
        inside[group.parent].append((group.ops.item(0), weights.item(at), at))
        is_left[group.ops] = False
    for index in shown_ops:
        inside[nesting.parents[index]].append((index, op_weights.item(index), None))
    is_left[shown_ops] = False

    def measured_place(first: int, at: int | None, window: Window) -> Window:
        members = [first] if at is None else nesting.groups[at].ops.tolist()
        starts = [run.nodes[index].timestamp + (shift or 0) for index in members]
        ends = [s + round(op_weights.item(i)) for s, i in zip(starts, members, strict=True)]
        return clamp(min(starts), max(ends), window)

    def level(parent: int, window: Window) -> Iterator[Interval]:
        shown = sorted(inside[parent])
        lengths = [length for _, length, _ in shown]
        if parent < 0:
            rest = [op_weights[is_left].sum().item()] * bool(is_left.any())
        else:  # the ops without spans leave a gap at the end of their group
            gap = weights.item(parent) - sum(lengths)
            rest = [gap] * (gap >= 1)
        if shift is None:
            places = end_to_end(lengths + rest, window)
        else:
            places = [measured_place(first, at, window) for first, _, at in shown]
            places += [clamp(window[1] - round(length), window[1], window) for length in rest]
        for (first, length, at), place in zip(shown, places, strict=False):
            if at is None:
                yield _op_interval(run, first, length, place)
                continue
            path, _, members = nesting.groups[at]
            attributes: Attributes = {
                "qnn.group.name": "/".join(path),
                "qnn.group.ops": len(members),
            }
            if run.cycles:
                attributes["qnn.group.cycles"] = _number(run.cycles_of(members))
            attributes["qnn.timing"] = _timing(shift is not None)
            name = "/".join(path[len(nesting.groups[parent].path) if parent >= 0 else 0 :])
            yield Interval(name, *place, attributes, level(at, place))
        if parent < 0 and rest:
            attributes = {"qnn.ops.count": int(is_left.sum()), "qnn.timing": "estimated"}
            if run.cycles:
                attributes["qnn.op.cycles"] = _number(run.cycles_of(np.flatnonzero(is_left)))
            yield Interval("other ops", *places[-1], attributes)

    if shift is None:
        waiting = max(window[1] - window[0] - (run.busy_time or window[1] - window[0]), 0)
        window = window[0] + waiting, window[1]
    yield from level(-1, window)


def _op_interval(run: Run, index: int, length: float, place: Window) -> Interval:
    op = run.op(index)
    measured = not op.estimated and abs(place[1] - place[0] - length) <= 1
    attributes: Attributes = {"qnn.op.name": op.name, "qnn.timing": _timing(measured)}
    if op.type is not None:
        attributes["qnn.op.type"] = op.type
    if op.cycles is not None:
        attributes["qnn.op.cycles"] = _number(op.cycles)
    if op.node != op.name:
        attributes["qnn.op.node"] = op.node
    described = {"module": op.module, "shapes": shown_shapes(op), "dtype": op.dtype}
    if group := run.fused_with(index):
        described["fused"] = fused.type_of(group)
    attributes |= {f"qnn.op.{key}": value for key, value in described.items() if value}
    if index in run.details:
        attributes |= event_attributes(run.details[index])
    return Interval(op.name or "(unnamed)", *place, attributes)


def stages(rows: Sequence[RawEvent], window: Window) -> tuple[Attributes, list[Interval]]:
    """Turn `rows`, the profiling events of a load or finalize, into what its span needs.

    Returns the span's attributes, and the intervals for its child spans. An event that gives a time
    becomes an interval inside `window`, the start and end in microseconds, unless it is of one of
    the backend's own types and has no children. Those events and the others, such as counts, become
    attributes of the span or interval that holds them. Only the first `_MAX_STAGES` rows are used.
    """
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
    """The offset to add to the timestamps of the events `rows`, so that they fall in `window`.

    QNN does not say which clock its timestamps use. `window` is the call's start and end in
    microseconds. `clocks` has the offsets to try, one for each clock that it might be, and the
    first that puts the earliest event inside the window is returned. If none does, the result makes
    the earliest event start with the call.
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
    """Convert a number so that it can be exported as a span attribute.

    An integer too large for OTLP's signed 64 bits becomes a float. Infinity and NaN, which JSON
    lacks, become text.
    """
    return value if abs(value) < 2**63 else float(value) if math.isfinite(value) else str(value)


def _timing(measured: bool) -> str:
    return "measured" if measured else "estimated"
