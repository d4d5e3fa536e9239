import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from aioqnn.profile import Tracing
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.support import needs


class Telemetry:
    """An SDK that keeps what it gets, and is not the global one."""

    def __init__(self, **provider_options):
        resource = Resource({"service.name": "app"})
        self.provider = TracerProvider(
            resource=resource, shutdown_on_exit=False, **provider_options
        )
        self.tracer = self.provider.get_tracer("app")
        self._exporter = InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._reader = InMemoryMetricReader()
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False)

    def tracing(self, **budgets):
        return Tracing(tracer_provider=self.provider, meter_provider=self.meters, **budgets)

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def one(self, name):
        [span] = self.named(name)
        return span

    def children(self, parent):
        own = parent.context.span_id
        return [span for span in self.spans if span.parent and span.parent.span_id == own]

    def op_spans(self):
        return [span for span in self.spans if "qnn.op.name" in span.attributes]

    def assert_nested(self):
        by_id = {span.context.span_id: span for span in self.spans}
        for span in self.spans:
            assert span.end_time - span.start_time >= 1000, span.name
            if span.parent:
                parent = by_id[span.parent.span_id]
                assert parent.start_time <= span.start_time, span.name
                assert span.end_time <= parent.end_time, span.name

    def metrics(self):
        [resource] = self._reader.get_metrics_data().resource_metrics
        [ours] = (scope for scope in resource.scope_metrics if scope.scope.name == "aioqnn")
        return {metric.name: metric for metric in ours.metrics}


@pytest.fixture
def telemetry():
    telemetry = Telemetry()
    yield telemetry
    telemetry.provider.shutdown()


@pytest.fixture
def resnet_csv():
    return needs.public_folder("AIOQNN_SAMPLES") / "winml-cli" / "optrace_resnet50.csv"
