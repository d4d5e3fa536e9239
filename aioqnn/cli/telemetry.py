"""An OpenTelemetry SDK for the commands, set up from the standard ``OTEL_*`` variables."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace

from aioqnn._words import needs_extra
from aioqnn.cli import terminal
from aioqnn.cli.otel_settings import drop_invalid, keep_installed, setting, warn

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_PACKAGES = {
    "otlp_proto_http": "opentelemetry-exporter-otlp-proto-http",
    "otlp_proto_grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "zipkin_json": "opentelemetry-exporter-zipkin-json",
}
#: What the SDK's "process" detector adds: paths, and arguments that may hold a prompt.
_PRIVATE_RESOURCES = ("process.command", "process.executable.path")
_TIMEOUT = 3  # seconds for one export, where the exporters' own default is 10
_BACK_OFF = 10  # seconds without exports after one has failed


class _BackingOff:
    """Wraps a span `exporter`, and drops spans for 10 seconds after an export has failed.

    Otherwise each batch would wait for a dead collector. `lost` counts the spans that were not
    exported.
    """

    def __init__(self, exporter: Any) -> None:
        self._exporter, self._retry_at = exporter, 0.0
        self.lost = 0

    def export(self, spans: Sequence[Any]) -> Any:
        from opentelemetry.sdk.trace.export import SpanExportResult

        result = SpanExportResult.FAILURE
        if time.monotonic() >= self._retry_at:
            with suppress(OSError):  # the Zipkin exporter raises where the others give a failure
                result = self._exporter.export(spans)
            if result is SpanExportResult.FAILURE:
                self._retry_at = time.monotonic() + _BACK_OFF
        self.lost += len(spans) * (result is SpanExportResult.FAILURE)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._exporter, name)


@contextmanager
def exporting(*, prometheus: bool = False) -> Iterator[bool]:
    """Export the block's spans and metrics as the ``OTEL_*`` variables say, and flush at the end.

    Yields whether spans are exported. With `prometheus`, metrics are also collected into the
    registry of ``prometheus_client``. If nothing is to be exported, the SDK is not imported. A
    setting that cannot be followed gives a warning, and never stops the command.

    A command prints its report inside the block, so that the report does not wait for a collector.
    """
    drop_invalid()
    is_disabled = setting("OTEL_SDK_DISABLED").lower() == "true"
    span_names = [] if is_disabled else _exporter_names("TRACES")
    metric_names = [] if is_disabled else _exporter_names("METRICS")
    # If the variables name that exporter, they already put one into the same registry.
    prometheus = prometheus and not is_disabled and "prometheus" not in metric_names
    own_readers = _prometheus_readers() if prometheus else []
    if not (span_names or metric_names or own_readers):
        yield False
        return
    try:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        warn(needs_extra("nothing is exported: what the OTEL_* variables ask for", "trace"))
        yield False
        return

    detected = Resource.create()
    resource = Resource(
        {k: v for k, v in detected.attributes.items() if not k.startswith(_PRIVATE_RESOURCES)},
        detected.schema_url,
    )
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "aioqnn"}))
    span_exporters: list[Any] = [*map(_BackingOff, _exporters("traces", span_names))]
    metric_exporters = [*_exporters("metrics", metric_names), *own_readers]
    flush = ExitStack()
    if span_exporters:
        tracers = TracerProvider(resource=resource)
        for exporter in span_exporters:
            tracers.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(tracers)
        flush.callback(tracers.shutdown)
    if metric_exporters:
        readers = [
            each if isinstance(each, MetricReader) else PeriodicExportingMetricReader(each)
            for each in metric_exporters
        ]
        meters = MeterProvider(readers, resource)
        metrics.set_meter_provider(meters)
        flush.callback(meters.shutdown)
    # After an error the SDK flushes at exit instead, once the error has been printed.
    yield bool(span_exporters)
    with terminal.progress("Exporting telemetry"):
        flush.close()
    if lost := sum(exporter.lost for exporter in span_exporters):
        warn(
            f"{lost:,} spans were not exported. Check that a collector listens where the OTEL_* "
            "variables say.",
        )


def _prometheus_readers() -> list[Any]:
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
    except ImportError:
        warn("/metrics has no metrics of aioqnn's: install the 'serve' extra again.")
        return []
    return [PrometheusMetricReader()]


def _exporter_names(signal: str) -> list[str]:
    endpoint = setting(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    if signal == "TRACES":
        # The shared endpoint is often a Jaeger, which refuses metrics, so those are opt-in.
        endpoint = endpoint or setting("OTEL_EXPORTER_OTLP_ENDPOINT")
    variable = f"OTEL_{signal}_EXPORTER"
    built_in = ["none", "otlp", "console", *(["zipkin"] if signal == "TRACES" else [])]
    keep_installed(variable, f"opentelemetry_{signal.lower()}_exporter", built_in)
    chosen = setting(variable) or ("otlp" if endpoint else "none")
    return [name for name in chosen.split(",") if name != "none"]


def _exporters(signal: str, names: Sequence[str]) -> Iterator[Any]:
    for name in names:
        try:
            exporter = _exporter(signal, name)
        except Exception as error:  # each package has its own, for its own variables
            warn(f'{signal} are not exported by "{name}": {error}')
        else:
            yield exporter


def _exporter(signal: str, name: str) -> Any:
    if name == "otlp":
        protocol = (
            setting(f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL")
            or setting("OTEL_EXPORTER_OTLP_PROTOCOL")
            or "http/protobuf"
        )
        name = _OTLP_EXPORTERS[protocol]
    installed = entry_points(group=f"opentelemetry_{signal}_exporter")
    if name == "zipkin" and name not in installed.names:
        name = "zipkin_json"
    if name not in installed.names:
        raise LookupError(f"it is not installed. Run: pip install {_PACKAGES[name]}")
    exporter = installed[name].load()
    if name == "console":
        return exporter(out=sys.stderr)
    timeouts = ("ZIPKIN",) if name == "zipkin_json" else ("OTLP", f"OTLP_{signal.upper()}")
    if name in _PACKAGES and not any(setting(f"OTEL_EXPORTER_{one}_TIMEOUT") for one in timeouts):
        return exporter(timeout=_TIMEOUT)
    return exporter()
