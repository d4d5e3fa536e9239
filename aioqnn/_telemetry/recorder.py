"""`Recorder`, through which a backend's loads and calls report to OpenTelemetry."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import anyio
import anyio.lowlevel
from opentelemetry import metrics, trace

from .._dispatch.history import CallLog
from ..profile._tracing import Tracing, tracer_of
from .generation import GenerationRecord
from .metrics import Gauges, GaugeSource, Instruments
from .operations import Operation
from .records import CallRecord, GraphTelemetry, Telemetry

#: How many seconds it may take to notice a global provider that derives from neither of the API's
#: base classes.
_LOOK_AGAIN = 0.1
_TRACER_CLASSES = trace.TracerProvider.__subclasses__
_METER_CLASSES = metrics.MeterProvider.__subclasses__


def _count_in_the_api(classes: list[type[Any]]) -> int:
    api = ("opentelemetry.trace", "opentelemetry.metrics")
    return sum(each.__module__.startswith(api) for each in classes)


_STAND_INS = _count_in_the_api(_TRACER_CLASSES()) + _count_in_the_api(_METER_CLASSES())


def _global_tracers() -> trace.TracerProvider:
    try:
        return trace.get_tracer_provider()
    except Exception:  # OTEL_PYTHON_TRACER_PROVIDER names none, as the API has just logged
        return trace.NoOpTracerProvider()


def _global_meters() -> metrics.MeterProvider:
    try:
        return metrics.get_meter_provider()
    except Exception:  # the same, for OTEL_PYTHON_METER_PROVIDER
        return metrics.NoOpMeterProvider()


class Recorder:
    """Connects one `Backend` to OpenTelemetry.

    It finds the providers, and makes the objects that record the span and the metrics of each call,
    load and generation of tokens. Create this on the backend's event loop.

    `tracing` has the providers and the limits on spans, or is None for the defaults. `backend`,
    `soc` and `emulated` become attributes of spans and metrics. `gauges` is a function that returns
    the numbers of waiting and running calls, and the device's busy seconds.
    """

    def __init__(
        self,
        tracing: Tracing | None,
        *,
        backend: str,
        soc: str | None,
        emulated: bool,
        gauges: Gauges,
    ) -> None:
        self._tracing = tracing or Tracing()
        self._telemetry = Telemetry(self._tracing, backend, soc, emulated)
        self._source: GaugeSource | None = GaugeSource(gauges, self._telemetry.attributes)
        # The API's stand-ins, for as long as the application has set no provider.
        self._no_tracers: trace.TracerProvider | None = None
        self._no_meters: metrics.MeterProvider | None = None
        self._next_look = 0.0
        self._use_tracers(self._tracing.tracer_provider or _global_tracers())
        self._use_meters(self._tracing.meter_provider or _global_meters())

    def _use_tracers(self, provider: trace.TracerProvider) -> None:
        self._no_tracers = provider if isinstance(provider, trace.ProxyTracerProvider) else None
        if self._no_tracers is None and not isinstance(provider, trace.NoOpTracerProvider):
            self._telemetry.tracer = tracer_of(provider)

    def _use_meters(self, provider: metrics.MeterProvider) -> None:
        self._no_meters = None
        if isinstance(provider, metrics.NoOpMeterProvider):
            return
        # The stand-in's class has no public name, but it is the API's only other provider.
        if type(provider).__module__.startswith("opentelemetry.metrics"):
            self._no_meters = provider
        else:
            self._telemetry.instruments = Instruments.join(provider, self._source)

    def _is_on(self) -> bool:
        """Whether there is a tracer provider or a meter provider, from `Tracing` or set globally.

        The API's no-op providers count as none. It looks for the global ones again, since an
        application may set one after the backend has opened.
        """
        # The API's getters read the environment, at a tenth of a small call's cost. So they are
        # asked on every call only once some provider's class has been imported.
        imported = len(_TRACER_CLASSES()) + len(_METER_CLASSES()) > _STAND_INS
        if imported or monotonic() > self._next_look:
            self._look_for_providers()
        return self._telemetry.tracer is not None or self._telemetry.instruments is not None

    def _look_for_providers(self) -> None:
        self._next_look = monotonic() + _LOOK_AGAIN
        if self._no_tracers and (tracers := trace.get_tracer_provider()) is not self._no_tracers:
            self._use_tracers(tracers)
        if self._no_meters and (meters := metrics.get_meter_provider()) is not self._no_meters:
            self._use_meters(meters)

    def graph(self, model: str, graph: str) -> "GraphRecorder":
        return GraphRecorder(self._is_on, GraphTelemetry(self._telemetry, model, graph))

    def operation(self, kind: str, model: str) -> Operation:
        """Make a context manager that records the span and the duration of the work in its block.

        `kind` names the work, such as ``"load"`` or ``"finalize"``, and `model` is the model's
        name.
        """
        self._is_on()
        return Operation(self._telemetry, kind, model)

    def generation(
        self, model: str, prompt: int, most: int | None, operation: str = "text_completion"
    ) -> GenerationRecord:
        """Start the span of one generation of tokens by `model`, under the current span.

        Returns the object that records the generation's progress. `prompt` is the number of input
        tokens, and `most` is the limit on output tokens, or None if there is none. `operation` is
        the value of ``gen_ai.operation.name``.
        """
        self._is_on()
        return GenerationRecord(self._telemetry, operation, model, prompt, most)

    async def aclose(self) -> None:
        """Write the queued spans without blocking the event loop, then stop reporting gauges."""
        try:
            with anyio.CancelScope(shield=True):
                while self._telemetry.backlog.work():
                    await anyio.lowlevel.checkpoint()
        finally:
            self.close()

    def close(self) -> None:
        """Write all the queued spans at once, then stop reporting gauges.

        Any thread may call it.
        """
        while self._telemetry.backlog.work():
            pass
        source, self._source = self._source, None
        if source is not None and self._telemetry.instruments is not None:
            self._telemetry.instruments.remove(source)


class GraphRecorder:
    def __init__(self, is_on: Callable[[], bool], graph: GraphTelemetry) -> None:
        self._is_on = is_on
        self._graph = graph

    def start(self, priority: str, log: CallLog | None = None) -> CallRecord | None:
        """Make the object that records the span and the metrics of one call, which starts now.

        `priority` is the call's priority. `log` is its entry in the history of calls, through which
        other calls' spans can link to it, or None if it has no entry. Returns None if the
        application has set no OpenTelemetry provider.
        """
        if self._graph.shared.tracer is None and not self._is_on():
            return None
        return CallRecord(self._graph, priority, self._is_on, log)
