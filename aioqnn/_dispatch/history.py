"""What ran when: the times of each call, and the periods in which each model held the device.

It is always kept, so a call pays for only a few assignments here. Times are in
`time.perf_counter_ns()`, and 0 stands for a time that has not come.
"""

from bisect import bisect_right
from collections import deque
from time import perf_counter_ns
from typing import Any

KEPT_CALLS = 4096
#: A model keeps this many periods on the device. Past that, the older half is thinned out.
_KEPT_PERIODS = 2048
_KEPT_TRACED = 16


class ModelLog:
    """The totals of the models of one name, and when they were on the device."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.outcomes = {"ok": 0, "timeout": 0, "cancelled": 0, "error": 0}
        self.priority = 0  # of the call that ran last
        self.on_host = 0  # nanoseconds
        self.waited = self.ran = 0  # nanoseconds before and after the start, of calls that were ok
        #: Its last calls that ran and have a sampled span, for other calls' spans to link to.
        self.traced: deque[CallLog] = deque(maxlen=_KEPT_TRACED)
        # Periods with at least one of its calls on the device, in order and apart: when each ended,
        # and the nanoseconds of all up to then. So any window's share is found by bisection.
        self.periods = [(0, 0)]

    @property
    def busy(self) -> int:
        """The nanoseconds so far in which at least one of its calls was on the device."""
        return self.periods[-1][1]

    def busy_between(self, start: int, end: int) -> int:
        """The same within a window, as far as its calls have ended."""
        if self.periods[-1][0] <= start:
            return 0
        return self._busy_before(end) - self._busy_before(start)

    def _busy_before(self, time: int) -> int:
        at = bisect_right(self.periods, (time + 1,))
        before = self.periods[at - 1][1]
        if at == len(self.periods):
            return before
        end, total = self.periods[at]
        return max(before, total - (end - time))

    def merge_period(self, start: int, end: int) -> int:
        """Add a period that may overlap or precede others. Gives how much `busy` has grown."""
        periods, earlier = self.periods, self.busy
        at = bisect_right(periods, (start + 1,))
        later = [(start, end)]
        for index in range(at, len(periods)):
            its_end, total = periods[index]
            later.append((its_end - (total - periods[index - 1][1]), its_end))
        merged = [periods[at - 1]]
        for its_start, its_end in sorted(later):
            last, total = merged[-1]
            if its_end > last:
                merged.append((its_end, total + its_end - max(its_start, last)))
        periods[at - 1 :] = merged
        if len(periods) >= _KEPT_PERIODS:  # the totals stay exact, and old times become coarser
            del periods[1 : _KEPT_PERIODS // 2 : 2]
        return self.busy - earlier


class CallLog:
    """The times of one `execute`. It holds none of the call's arrays, and outlives its caller."""

    # Slots, since Python reads and writes an attribute slowly if the class has a default for it.
    __slots__ = (
        "ended",
        "model",
        "on_device",
        "on_host",
        "outcome",
        "priority",
        "queued",
        "shared",
        "span",
        "started",
    )

    def __init__(self, model: ModelLog, priority: int) -> None:
        self.model, self.priority, self.queued = model, priority, perf_counter_ns()
        #: When its first part started and its last one ended, on the device or on the host.
        self.started = self.ended = 0
        self.on_device = self.on_host = 0  # nanoseconds
        self.shared = 0  # the part of `on_device` in which an earlier call to its model was there
        self.outcome: str | None = None  # "ok", "timeout", "cancelled" or "error"
        self.span: Any = None  # its OpenTelemetry `SpanContext`, if it is sampled

    def succeeded(self) -> None:
        model, self.outcome = self.model, "ok"
        model.outcomes["ok"] += 1
        if started := self.started:
            model.waited += started - self.queued
            model.ran += self.ended - started

    def ran_on_device(self, start: int, end: int) -> None:
        model, length = self.model, end - start
        if self.started:
            self.on_device += length
        else:
            self.started, self.on_device = start, length
        self.ended = end
        model.priority = self.priority
        periods = model.periods
        last, total = periods[-1]
        if start >= last and len(periods) < _KEPT_PERIODS:  # the usual case, in fewer steps
            periods.append((end, total + length))
        else:
            self.shared += length - model.merge_period(start, end)

    def ran_on_host(self, start: int, end: int) -> None:
        self.started, self.ended = self.started or start, end
        self.on_host += end - start
        self.model.on_host += end - start


class History:
    """One backend's logs. Only its loop's thread writes them, and any thread may read a copy."""

    def __init__(self) -> None:
        #: It has room for one more than are kept. Freeing an old log is slow, since the processor's
        #: cache has lost it, so the dispatcher drops the oldest while the device is at work.
        self.calls: deque[CallLog] = deque(maxlen=KEPT_CALLS + 1)
        self.models: dict[str, ModelLog] = {}

    def last_calls(self) -> list[CallLog]:
        return [*self.calls][-KEPT_CALLS:]

    def model(self, name: str) -> ModelLog:
        return self.models.get(name) or self.models.setdefault(name, ModelLog(name))

    def count(self, *outcomes: str) -> int:
        """How many calls to any model have had one of these outcomes."""
        return sum(log.outcomes[one] for log in [*self.models.values()] for one in outcomes)
