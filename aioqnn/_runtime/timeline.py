"""`Timeline`: a backend's last calls, as values, as bars and as a Chrome trace."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast, overload

from .._dispatch.history import CallLog
from .._words import plural
from .choices import PRIORITY_NAMES, Priority

Outcome = Literal["ok", "timeout", "cancelled", "error"]

_COLUMNS = 60
_LEGEND = "# running   + running part of the time   . waiting   ! timed out"


@dataclass(frozen=True, kw_only=True, slots=True)
class TimelineCall:
    """One `execute` in a `Timeline`: its model, priority and outcome, and when it waited and ran.

    ``queued``, ``started`` and ``ended`` are seconds on the clock of `time.perf_counter`, or None
    for what has not happened. ``host_time`` is how long it ran on the host.
    """

    model: str
    priority: Priority
    outcome: Outcome | None  #: None while its caller still waits
    queued: float
    started: float | None  #: on the device or the host; None if it has not
    ended: float | None  #: when it stopped running, or gave up waiting; None if it has not
    host_time: float  #: the seconds between `started` and `ended` that it ran on the host


class Timeline(Sequence[TimelineCall]):
    """A backend's last 4,096 `calls`, in the order that they were made.

        print(backend.timeline())

    It prints as a bar for each model, and is a snapshot: later calls do not change it. `taken` is
    the time of the snapshot, up to which unfinished calls are drawn.
    """

    def __init__(self, calls: Sequence[TimelineCall], taken: float) -> None:
        self._calls = tuple(calls)
        self._start = min((call.queued for call in calls), default=taken)
        self._end = max((call.ended or taken for call in calls), default=taken)

    @overload
    def __getitem__(self, index: int) -> TimelineCall: ...

    @overload
    def __getitem__(self, index: slice) -> "Timeline": ...

    def __getitem__(self, index: int | slice) -> "TimelineCall | Timeline":
        if isinstance(index, slice):
            return Timeline(self._calls[index], self._end)
        return self._calls[index]

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[TimelineCall]:
        return iter(self._calls)

    def _by_model(self) -> dict[str, list[TimelineCall]]:
        models: dict[str, list[TimelineCall]] = {}
        for call in self._calls:
            models.setdefault(call.model, []).append(call)
        return models

    def __repr__(self) -> str:
        if not self._calls:
            return "No calls yet."
        models = {
            name if name.isprintable() else ascii(name): calls
            for name, calls in self._by_model().items()
        }
        width = max(map(len, models))
        lines = [f"{plural(len(self), 'call')} in {self._end - self._start:.3f} s"]
        for name, calls in models.items():
            late = sum(call.outcome == "timeout" for call in calls)
            totals = plural(len(calls), "call") + f", {late} timed out" * bool(late)
            lines.append(f"{name:<{width}} |{self._bar(calls)}| {totals}")
        return "\n".join([*lines, f"{'':<{width}}  {_LEGEND}"])

    def _bar(self, calls: Sequence[TimelineCall]) -> str:
        scale = _COLUMNS / max(self._end - self._start, 1e-9)

        def columns(start: float, end: float) -> Iterator[tuple[int, float]]:
            """Yield each column of the bar that the time from `start` to `end` touches.

            With each column's index comes the share of that column, from 0 to 1, that the time
            covers.
            """
            left, right = (start - self._start) * scale, (end - self._start) * scale
            for column in range(min(int(left), _COLUMNS - 1), min(int(right) + 1, _COLUMNS)):
                yield column, min(right, column + 1) - max(left, column)

        marks, running = [" "] * _COLUMNS, [0.0] * _COLUMNS
        timeouts = set()
        for call in calls:
            end = call.ended or self._end
            for column, _ in columns(call.queued, call.started or end):
                marks[column] = "."
            for column, share in columns(call.started, end) if call.started else ():
                running[column] += share
            if call.outcome == "timeout":
                timeouts |= {column for column, _ in columns(end, end)}
        return "".join(
            "!" if column in timeouts else "#" if share >= 0.5 else "+" if share else mark
            for column, (mark, share) in enumerate(zip(marks, running, strict=True))
        )

    def to_chrome_trace(self) -> str:
        """The calls as JSON for Perfetto or ``chrome://tracing``, with a track for each model.

        A call's wait is a slice of its own, on the track ``NAME queue``.
        """
        events: list[dict[str, Any]] = []
        for pid, (name, calls) in enumerate(self._by_model().items(), 1):
            events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
            # When each track's last slice ends, since viewers drop slices that overlap.
            ends: list[float] = []
            for number, call in enumerate(sorted(calls, key=lambda call: call.started or 0)):
                end = call.ended or self._end
                args = {"priority": call.priority, "outcome": call.outcome or "unfinished"}
                wait = {"name": f"{name} queue", "cat": "queue", "id": f"{pid}.{number}"}
                wait_ends = {"b": call.queued, "e": call.started or end}
                for phase, time in wait_ends.items():
                    events.append({"ph": phase, "pid": pid, "args": args, **wait, **self._at(time)})
                if call.started is None:
                    continue
                row = next((at for at, last in enumerate(ends) if last <= call.started), len(ends))
                thread = {"pid": pid, "tid": 1000 * pid + row}
                if row == len(ends):
                    named = {"name": f"{name} ({row + 1})" if row else name}
                    events.append({"ph": "M", "name": "thread_name", "args": named, **thread})
                ends[row : row + 1] = [end]
                times = self._at(call.started) | {"dur": round((end - call.started) * 1e6, 3)}
                events.append({"ph": "X", "name": name, "args": args, **thread, **times})
        return json.dumps({"traceEvents": events})

    def _at(self, time: float) -> dict[str, float]:
        return {"ts": round((time - self._start) * 1e6, 3)}


def timeline_of(logs: Sequence[CallLog], running: Mapping[CallLog, int], now: int) -> Timeline:
    """Make a `Timeline` of the calls in `logs`, as they stand at the time `now`.

    `running` gives the start time of each call that is still on the device. All times are
    nanoseconds from `perf_counter_ns`.
    """
    calls = []
    for log in logs:
        started, is_over = log.started or running.get(log), log.outcome and log not in running
        calls.append(
            TimelineCall(
                model=log.model.name,
                priority=PRIORITY_NAMES[log.priority],
                outcome=cast(Outcome | None, log.outcome),
                queued=log.queued / 1e9,
                started=started / 1e9 if started else None,
                ended=log.ended / 1e9 if is_over and log.ended else None,
                host_time=log.on_host / 1e9,
            )
        )
    return Timeline(calls, now / 1e9)
