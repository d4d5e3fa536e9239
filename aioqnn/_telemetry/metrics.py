"""The OpenTelemetry instruments, made once for each meter provider."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from ..profile._timeline import Attributes
from ..profile._tracing import meter_of

Gauges = Callable[[], tuple[int, int, float]]
"""Gives the calls waiting, the calls running and the device's busy seconds so far."""

_Labels = tuple[tuple[str, str | bool | int | float], ...]

# The SDK's default buckets suit milliseconds. Calls take from tens of microseconds to seconds.
_CALL_BUCKETS = [round(step * 10.0**power, 6) for power in range(-5, 2) for step in (1, 2.5, 5)]
_LOAD_BUCKETS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 2.5, 5)]

# Re-entrant, because the garbage collector may close a backend on a thread that holds it.
_lock = threading.RLock()
_instruments: "weakref.WeakKeyDictionary[MeterProvider, Instruments]" = weakref.WeakKeyDictionary()


class GaugeSource:
    """Holds `gauges`, the function that reads one backend's gauges for OpenTelemetry.

    The gauges are its waiting calls, its running calls and its busy time, and they are reported
    with the given `attributes`. The meter provider refers to this object only weakly, so the
    provider keeps no backend alive.
    """

    def __init__(self, gauges: Gauges, attributes: Attributes) -> None:
        self.gauges = gauges
        self.labels: _Labels = tuple(attributes.items())
        self.counted_seconds = 0.0


class Instruments:
    """The metric instruments of one meter provider, which all backends share.

    They are histograms of the times of calls, queues, loads and tokens, and counts of calls and of
    the device's busy time. Backends must share them, since an SDK ignores the callbacks of a second
    instrument of one name.
    """

    def __init__(self, provider: MeterProvider) -> None:
        self._sources: weakref.WeakSet[GaugeSource] = weakref.WeakSet()
        self._busy_seconds: dict[_Labels, float] = {}  # outlives backends: a counter never falls
        meter = meter_of(provider)
        self.duration = meter.create_histogram(
            "qnn.execute.duration",
            "s",
            "Time from calling execute to its outcome",
            explicit_bucket_boundaries_advisory=_CALL_BUCKETS,
        )
        self.queue_time = meter.create_histogram(
            "qnn.queue.duration",
            "s",
            "Time from calling execute until the device took the call",
            explicit_bucket_boundaries_advisory=_CALL_BUCKETS,
        )
        self.load_time = meter.create_histogram(
            "qnn.operation.duration",
            "s",
            "Time to load or finalize a model",
            explicit_bucket_boundaries_advisory=_LOAD_BUCKETS,
        )
        self.first_token = meter.create_histogram(
            "gen_ai.server.time_to_first_token",
            "s",
            "Time from the start of a generation to its first token",
            explicit_bucket_boundaries_advisory=_LOAD_BUCKETS,
        )
        self.next_token = meter.create_histogram(
            "gen_ai.server.time_per_output_token",
            "s",
            "A generation's mean time for each token after the first",
            explicit_bucket_boundaries_advisory=_CALL_BUCKETS,
        )
        self.outcomes = meter.create_counter("qnn.calls", "{call}", "Finished calls, by outcome")
        meter.create_observable_up_down_counter(
            "qnn.calls.waiting", [lambda _: self._calls(0)], "{call}", "Calls in the queue"
        )
        meter.create_observable_up_down_counter(
            "qnn.calls.running", [lambda _: self._calls(1)], "{call}", "Calls on the device"
        )
        meter.create_observable_counter(
            "qnn.device.busy_time", [self._busy], "s", "Time spent in native execute calls"
        )

    def add(self, source: GaugeSource) -> None:
        with _lock:
            self._sources.add(source)
            self._busy_seconds.setdefault(source.labels, 0.0)

    def remove(self, source: GaugeSource) -> None:
        with _lock:
            if source in self._sources:
                self._count_busy_time(source)
                self._sources.discard(source)

    def _calls(self, which: int) -> list[Observation]:
        with _lock:
            totals = Counter(dict.fromkeys(self._busy_seconds, 0))
            for source in list(self._sources):
                totals[source.labels] += int(source.gauges()[which])
        return [Observation(total, dict(labels)) for labels, total in totals.items()]

    def _busy(self, _options: CallbackOptions) -> list[Observation]:
        with _lock:
            for source in list(self._sources):
                self._count_busy_time(source)
            return [Observation(s, dict(labels)) for labels, s in self._busy_seconds.items()]

    def _count_busy_time(self, source: GaugeSource) -> None:
        seconds = max(source.gauges()[2], source.counted_seconds)
        self._busy_seconds[source.labels] += seconds - source.counted_seconds
        source.counted_seconds = seconds

    @classmethod
    def join(cls, provider: MeterProvider, source: GaugeSource | None) -> "Instruments":
        """Return the metric instruments of `provider`, and create them if it has none yet.

        `source`, if given, reads one backend's numbers of calls and its busy time. The instruments
        report those from now on.
        """
        # Made outside the lock: a collecting SDK holds its own lock while it waits for ours.
        made = _instruments.get(provider) or _instruments.setdefault(provider, cls(provider))
        if source is not None:
            made.add(source)
        return made
