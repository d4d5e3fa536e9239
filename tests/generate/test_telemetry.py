import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import aioqnn
from aioqnn.profile import Tracing

from .conftest import generated


async def traced(bundle, work, **budgets):
    exporter, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    meters = MeterProvider([reader])
    tracing = Tracing(tracer_provider=tracers, meter_provider=meters, **budgets)
    async with (
        aioqnn.Backend(tracing=tracing) as backend,
        aioqnn.open_generator(bundle, backend=backend, name="tiny", profile="detailed") as model,
    ):
        await work(model.session())
    spans = exporter.get_finished_spans()
    [root] = [span for span in spans if span.name == "text_completion tiny"]
    below = [span for span in spans if span.context.trace_id == root.context.trace_id]
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    return root, below, {metric.name: metric.data.data_points for metric in metrics}


async def test_one_span_holds_the_steps_and_their_parts_and_ops(bundle):
    root, spans, metrics = await traced(bundle, lambda s: generated(s, [3] * 6, max_tokens=3))
    told = root.attributes
    assert (told["gen_ai.usage.input_tokens"], told["gen_ai.usage.output_tokens"]) == (6, 3)
    assert told["gen_ai.response.finish_reasons"] == ("length",)
    steps = [span for span in spans if span.parent and span.parent.span_id == root.context.span_id]
    assert [span.name for span in steps] == ["qnn.execute tiny"] * 4
    first = told["gen_ai.response.time_to_first_chunk"]
    assert steps[1].end_time - 1e6 < root.start_time + first * 1e9 < steps[2].start_time + 1e6
    assert any("qnn.op.name" in span.attributes for span in spans)
    assert metrics["gen_ai.server.time_to_first_token"][0].sum == first
    assert metrics["gen_ai.server.time_per_output_token"][0].count == 1


async def test_steps_past_the_budget_are_only_counted(bundle):
    work = lambda session: generated(session, [3], max_tokens=9, stop=())  # noqa: E731
    root, spans, metrics = await traced(bundle, work, stage_spans_per_second=0)
    assert (spans, root.attributes["qnn.steps.omitted"]) == ([root], 9)
    assert sum(point.value for point in metrics["qnn.calls"]) == 9


class BannedError(aioqnn.InputError):
    def __init__(self, word):
        super().__init__(word)


@pytest.mark.parametrize("kind", [ValueError, aioqnn.InputError, BannedError])
async def test_a_samplers_error_is_recorded_without_its_words(bundle, kind):
    def sample(logits):
        raise kind("secret")

    async def work(session):
        with pytest.raises(ValueError, match="secret"):
            await generated(session, [3], sample=sample)

    root, _, _ = await traced(bundle, work)
    assert root.attributes["qnn.outcome"] == "error"
    assert "secret" not in root.to_json()
