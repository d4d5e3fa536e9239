"""A backend's telemetry: what its loads and calls report to OpenTelemetry."""

from collections.abc import Callable

import anyio
import anyio.lowlevel
from opentelemetry import metrics, trace

from ..profile._tracing import SCOPE, Tracing
from .metrics import Gauges, Instruments, Source
from .records import CallRecord, GraphTelemetry, Operation, Telemetry

# Until a provider is set, each of the API's getters searches the environment, for a microsecond.
# Looking at the variable behind them is 30 times quicker. If it ever moves, we ask every time.
_TRACE_GLOBALS = trace.get_tracer_provider.__globals__
_METRICS_GLOBALS = metrics.get_meter_provider.__globals__


class Recorder:
    """One for each `Backend`, made on its loop."""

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
        self._source: Source | None = Source(gauges, self._telemetry.attributes)
        self._needs_tracer = self._needs_meter = True
        self._find_tracer()
        self._find_meter()

    def _find_tracer(self) -> None:
        provider = self._tracing.tracer_provider or trace.get_tracer_provider()
        self._needs_tracer = isinstance(provider, trace.ProxyTracerProvider)
        if not self._needs_tracer and not isinstance(provider, trace.NoOpTracerProvider):
            self._telemetry.tracer = provider.get_tracer(SCOPE)

    def _find_meter(self) -> None:
        provider = self._tracing.meter_provider or metrics.get_meter_provider()
        self._needs_meter = provider is _METRICS_GLOBALS.get("_PROXY_METER_PROVIDER")
        if not self._needs_meter and not isinstance(provider, metrics.NoOpMeterProvider):
            self._telemetry.instruments = Instruments.join(provider, self._source)

    def _is_on(self) -> bool:
        """Whether anything listens. An application may set its providers after we start."""
        if self._needs_tracer and _TRACE_GLOBALS.get("_TRACER_PROVIDER", True) is not None:
            self._find_tracer()
        if self._needs_meter and _METRICS_GLOBALS.get("_METER_PROVIDER", True) is not None:
            self._find_meter()
        return self._telemetry.tracer is not None or self._telemetry.instruments is not None

    def graph(self, model: str, graph: str) -> "GraphRecorder":
        return GraphRecorder(self._is_on, GraphTelemetry(self._telemetry, model, graph))

    def operation(self, kind: str, model: str) -> Operation:
        """A context manager to hold around a load, a finalize or the like."""
        self._is_on()
        return Operation(self._telemetry, kind, model)

    async def aclose(self) -> None:
        """Hand over the spans that are still to be made, without holding the loop."""
        try:
            with anyio.CancelScope(shield=True):
                while self._telemetry.backlog.work():
                    await anyio.lowlevel.checkpoint()
        finally:
            self.close()

    def close(self) -> None:
        """The same at once, from any thread."""
        while self._telemetry.backlog.work():
            pass
        source, self._source = self._source, None
        if source is not None and self._telemetry.instruments is not None:
            self._telemetry.instruments.remove(source)


class GraphRecorder:
    def __init__(self, is_on: Callable[[], bool], graph: GraphTelemetry) -> None:
        self._is_on = is_on
        self._graph = graph

    def start(self, priority: str) -> CallRecord | None:
        """Call in the caller's context. Gives None when no SDK listens."""
        return CallRecord(self._graph, priority) if self._is_on() else None
