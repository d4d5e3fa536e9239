"""What it costs to leave per-op tracing on: ``python -m benchmarks.tracing``."""

import gc
import statistics
import time
import timeit
from unittest import mock

import psutil
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import aioqnn
from aioqnn.profile import Tracing
from aioqnn.profile._recorder import Recorder
from aioqnn.profile._records import CallRecord
from aioqnn.profile._spans import Backlog
from benchmarks.harness import report, run
from tests.support import models

ROUNDS = 9
SECONDS = 2  # for each side of a round
CALLS = 100_000


class SlowExporter(SpanExporter):
    """Takes 100 ms for each batch, and counts what it gets."""

    requests = ops = 0

    def export(self, spans):
        self.requests += sum(span.name == "request" for span in spans)
        self.ops += sum("qnn.op.name" in span.attributes for span in spans)
        time.sleep(0.1)
        return SpanExportResult.SUCCESS


def sdk():
    provider, exporter = TracerProvider(), SlowExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider, exporter


async def back_to_back(graph, inputs, tracer, seconds):
    """How long each request took."""
    times = []
    end = (last := time.perf_counter()) + seconds
    while last < end:
        with tracer.start_as_current_span("request"):
            await graph.execute(inputs)
        times.append((now := time.perf_counter()) - last)
        last = now
    return times


async def throughput(model):
    provider, exporter = sdk()
    inputs, tracer = model.sample(), provider.get_tracer("app")
    async with (
        aioqnn.Backend(profile="detailed") as plain,
        aioqnn.Backend(profile="detailed", tracing=Tracing(tracer_provider=provider)) as traced,
    ):
        bare, watched = [(await backend.load(model)).graph() for backend in (plain, traced)]
        await watched.execute(inputs)
        ops = len((await bare.execute(inputs)).profile.ops)
        ratios, rates, requests = [], [], 0
        for _ in range(ROUNDS):  # in turns, so that a change in the machine's load hits both
            without = await back_to_back(bare, inputs, trace.NoOpTracer(), SECONDS)
            with_sdk = await back_to_back(watched, inputs, tracer, SECONDS)
            ratios.append(statistics.mean(without) / statistics.mean(with_sdk))
            rates.append(1 / statistics.mean(without))
            requests += len(with_sdk)

        holds = []
        with timed(Backlog, "work", holds), timed(CallRecord, "finish", holds):
            requests += len(await back_to_back(watched, inputs, tracer, SECONDS * 3))
    provider.shutdown()

    print(f"A graph of {ops} ops, {statistics.median(rates):.0f} calls a second with no SDK")
    lost = {"lost": requests - exporter.requests, "of": requests, "op spans": exporter.ops}
    report("The application's own spans", lost, "0 lost", 0)
    spread = {"median": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}
    report("Throughput with the SDK / without", spread, ">= 0.90, aim 0.97", 3)
    walls, own = (sorted(column) for column in zip(*holds, strict=True))
    held = {"p99": walls[len(walls) * 99 // 100], "max": walls[-1], "max CPU": own[-1]}
    report("Span building holds the loop, ms", {k: v * 1e3 for k, v in held.items()}, "<= 2")


def timed(owner, name, holds):
    """Note each call's time on the clock, and without what the system gave to other threads."""
    method = getattr(owner, name)

    def wrapper(*arguments):
        wall, cpu = time.perf_counter(), time.thread_time()
        result = method(*arguments)
        holds.append((time.perf_counter() - wall, time.thread_time() - cpu))
        return result

    return mock.patch.object(owner, name, wrapper)


async def idle_cost():
    recorder = Recorder(None, backend="htp", soc=None, emulated=True, gauges=lambda: (0, 0, 0.0))
    names = {"telemetry": recorder.graph("model", "graph")}
    assert names["telemetry"].start("normal") is None  # then execute does nothing more for it
    best = min(timeit.repeat("telemetry.start('normal')", globals=names, number=100_000)) / 100_000
    report("Telemetry with no SDK and profiling off, us", {"a call": best * 1e6}, "< 2")


async def memory(model):
    provider, _ = sdk()
    tracing = Tracing(
        tracer_provider=provider, meter_provider=MeterProvider([InMemoryMetricReader()])
    )
    inputs, sizes = model.sample(), []
    async with aioqnn.Backend(profile="detailed", tracing=tracing) as backend:
        graph = (await backend.load(model)).graph()
        for _ in range(5):
            for _ in range(CALLS // 5):
                await graph.execute(inputs)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    provider.shutdown()
    after = {f"{CALLS // 5 * (fifth + 1):,}:": size for fifth, size in enumerate(sizes)}
    report("MB in memory after so many traced calls of a MatMul", after, "flat", 1)


async def main(scratch):
    await idle_cost()
    await throughput(models.chain(scratch / "chain.onnx"))
    await memory(models.matmul(scratch / "matmul.onnx"))


if __name__ == "__main__":
    run(main)
