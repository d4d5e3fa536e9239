"""What ran when: the times of each call, and the periods in which each model held the device.

Every call keeps a log, so the C extension has twins of the two classes that a call writes to
(`c/call_log.h`), and those are used wherever it is installed. Times are in
`time.perf_counter_ns()`, and 0 stands for a time that has not come.
"""

from bisect import bisect_right
from collections import deque
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from . import extension

KEPT_CALLS = 4096
#: A model keeps this many periods on the device. Past that, the older half is thinned out.
_KEPT_PERIODS = 2048
_KEPT_TRACED = 16


class PythonModelTotals:
    """Running totals of one model's successful calls, and when the model was on the device.

    `completed` counts the calls. `waited` and `ran` are their nanoseconds before and after they
    started, and `priority` is that of the call that ran last.

    `periods` lists, in order and apart, the periods with at least one of its calls on the device.
    Each is its end time and the total nanoseconds up to then, so that any window's share is found
    by bisection. Past `most_periods` of them, the older ones are thinned out.
    """

    def __init__(self) -> None:
        self.completed = 0
        self.waited = self.ran = 0
        self.priority = 0
        self.periods = [(0, 0)]
        self.most_periods = 0


class PythonCallLog:
    """The times of one `execute`. It holds none of the call's arrays, and outlives its caller.

    `model` has the totals of the model that is called, and `priority` is the call's. `queued` is
    when the log was made. `started` and `ended` are when its first part started and its last one
    ended, or 0. `on_device` and `on_host` are how long it ran in each place, and `shared` is the
    part of `on_device` in which an earlier call to its model was there too. All are in nanoseconds.

    `outcome` becomes "ok", "timeout", "cancelled" or "error". `span` is its OpenTelemetry
    `SpanContext`, if it is sampled.
    """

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

    def __init__(self, model: "ModelLog", priority: int) -> None:
        self.model, self.priority, self.queued = model, priority, perf_counter_ns()
        self.started = self.ended = 0
        self.on_device = self.on_host = 0
        self.shared = 0
        self.outcome: str | None = None
        self.span: Any = None

    def succeeded(self) -> None:
        """Mark the call as successful, and add its waiting and running times to its model's."""
        model, self.outcome = self.model, "ok"
        model.completed += 1
        if started := self.started:
            model.waited += started - self.queued
            model.ran += self.ended - started

    def ran_on_device(self, start: int, end: int) -> None:
        """Record that the call was on the device between two times of `time.perf_counter_ns`."""
        model, length = self.model, end - start
        self.started, self.ended = self.started or start, end
        self.on_device += length
        model.priority = self.priority
        last, total = model.periods[-1]
        if start >= last and len(model.periods) < model.most_periods:  # the usual case
            model.periods.append((end, total + length))
        else:
            self.shared += length - model.merge_period(start, end)


if TYPE_CHECKING or extension.compiled() is None:
    ModelTotals = PythonModelTotals
    CallLog = PythonCallLog
else:
    ModelTotals, CallLog = extension.compiled().ModelTotals, extension.compiled().CallLog


class ModelLog(ModelTotals):
    """The counts and times of all calls to models of one name, and when they held the device."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.most_periods = name, _KEPT_PERIODS
        self.failures = {"timeout": 0, "cancelled": 0, "error": 0}
        self.on_host = 0  # nanoseconds
        #: Its last calls that ran and have a sampled span, for other calls' spans to link to.
        self.traced: deque[CallLog] = deque(maxlen=_KEPT_TRACED)

    @property
    def busy(self) -> int:
        """The nanoseconds so far in which at least one call to the model was on the device."""
        return self.periods[-1][1]

    def busy_between(self, start: int, end: int) -> int:
        """For how many nanoseconds between two times the model had a call on the device.

        The times are of `time.perf_counter_ns`. A call that is still running is not counted.
        """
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
        """Record that a call to the model was on the device from `start` to `end`, in nanoseconds.

        The period may overlap or precede those that are recorded already. It returns by how many
        nanoseconds the model's total time on the device has grown, in which overlaps count once.
        """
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


class History:
    """The logs of one backend's last calls, and the totals of each of its models.

    Only the event loop's thread writes them, and any thread may read a copy.
    """

    def __init__(self) -> None:
        self.calls: deque[CallLog] = deque(maxlen=KEPT_CALLS)
        self.models: dict[str, ModelLog] = {}

    def model(self, name: str) -> ModelLog:
        return self.models.get(name) or self.models.setdefault(name, ModelLog(name))

    def failures(self) -> int:
        """How many calls so far, to any model, were cancelled, timed out or failed."""
        return sum(sum(log.failures.values()) for log in [*self.models.values()])
