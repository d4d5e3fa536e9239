"""Exports a profile as OpenTelemetry spans, as a Chrome trace, or as a CSV of its ops."""

import csv
import heapq
import io
import json
import time
from collections.abc import Iterator
from typing import Any

from opentelemetry import trace

from ..._words import printable
from .. import _timeline as timeline
from .._data import LABELS, PADDING, ProfileData, identity
from .._op import FIGURES, shown_shapes
from .._spans import write
from .._timeline import Interval
from .._tracing import Tracing, tracer_of
from .text import caveats

_MAX_LENGTH = 86_400 * 10**6  # microseconds; more is a damaged value
_LONGEST_FLUSH = 5  # seconds; after a longer one, the collector is not waited for again


def _length(call: ProfileData) -> int:
    return min(max(round((call.duration or 0) * 1e6), len(call._rows), 1), _MAX_LENGTH)


def _calls(profile: ProfileData, start: int, max_ops: int | None) -> Iterator[Interval]:
    """Yield a timeline interval for each call in `profile`, with its ops or stages nested inside.

    A profile has no start times, so the calls are laid one after another from `start`, in
    microseconds. In an execute call, the costliest ops and groups of ops get up to `max_ops`
    intervals, or all get one if that is None. Any other call, such as a load, has its stages
    instead.
    """
    for call in profile._calls:
        window = start, start + _length(call)
        attributes = identity(**{label: getattr(call, label) for label in (*LABELS, *PADDING)})
        if call.operation == "execute":
            limit = 2 * len(call._rows) if max_ops is None else max_ops  # groups count too
            children = call._part_runs().end_to_end(window, limit)
            children = children or [timeline.device(call._as_run(), window, limit)]
        else:
            noted, children = timeline.stages(call._rows, window)
            attributes |= noted
        name = f"qnn.{call.operation} {call.model or ''}".rstrip()
        yield Interval(name, *window, attributes, children)
        start = window[1]


def emit_spans(profile: ProfileData, tracing: Tracing) -> None:
    provider = tracing.tracer_provider or trace.get_tracer_provider()
    start = max(time.time_ns() // 1000 - sum(map(_length, profile._calls)), 1)
    calls = _calls(profile, start, tracing.op_spans_per_call)
    # A long capture would overflow a batching processor, and here waiting does no harm.
    flush = getattr(provider, "force_flush", None)
    # Each call is a trace of its own: in one, the finalize would dwarf the runs.
    no_parent = trace.set_span_in_context(trace.INVALID_SPAN)
    for made, _ in enumerate(write(tracer_of(provider), no_parent, calls), 1):
        if flush and made % 512 == 0:
            began = time.monotonic()
            if flush() is False or time.monotonic() - began > _LONGEST_FLUSH:
                flush = None


def chrome_trace(profile: ProfileData) -> str:
    title = (profile.model or "profile") + " (emulator timings)" * bool(profile.emulated)
    entries: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "tid": 1, "args": {"name": title}}
    ]

    def add(interval: Interval, track: int) -> None:
        name, start, end, attributes, children = interval
        entries.append(
            {
                "ph": "X",
                "name": name,
                "cat": attributes.get("qnn.timing", "measured"),
                "ts": start,
                "dur": end - start,
                "pid": 1,
                "tid": track,
                "args": attributes,
            }
        )
        # Viewers drop a slice that overlaps its sibling, so ops that ran at once get tracks.
        busy: list[tuple[int, int]] = []  # heaps: until when and which lane, and the free lanes
        free: list[int] = []
        for child in sorted(children, key=lambda child: child.start):
            while busy and busy[0][0] <= child.start:
                heapq.heappush(free, heapq.heappop(busy)[1])
            lane = heapq.heappop(free) if free else len(busy)
            heapq.heappush(busy, (child.end, lane))
            add(child, track + lane)

    for call in _calls(profile, 0, None):
        add(call, 1)
    other = {"notes": " ".join(caveats(profile))}
    return json.dumps({"traceEvents": entries, "otherData": other}, allow_nan=False)


def ops_csv(profile: ProfileData) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = printable(value)
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text  # no formula

    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow((*FIGURES, "emulated", "module", "shapes", "dtype", "group"))
    groups = {
        name: row.type for row in profile.by_op() if row.fused for name in (row.name, *row.fused)
    }
    for row in profile.by_op(fused=False):
        described = row.module, shown_shapes(row), row.dtype, groups.get(row.name)
        writer.writerow(map(cell, (*row[: len(FIGURES)], profile.emulated, *described)))
    return output.getvalue()
