"""What it costs to leave per-op tracing on.

python -m benchmarks.tracing [--seconds 2] [--rounds 7] [--calls 100000]
"""

import argparse
import asyncio
import gc
import statistics
import tempfile
import time
import timeit
from pathlib import Path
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
from tests.support import models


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


async def throughput(model, seconds, rounds):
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
        for _ in range(rounds):  # in turns, so that a change in the machine's load hits both
            without = await back_to_back(bare, inputs, trace.NoOpTracer(), seconds)
            with_sdk = await back_to_back(watched, inputs, tracer, seconds)
            ratios.append(statistics.mean(without) / statistics.mean(with_sdk))
            rates.append(1 / statistics.mean(without))
            requests += len(with_sdk)

        holds = []
        with timed(Backlog, "work", holds), timed(CallRecord, "finish", holds):
            requests += len(await back_to_back(watched, inputs, tracer, seconds * 3))
    provider.shutdown()

    print(f"A graph of {ops} ops, {statistics.median(rates):.0f} calls a second with no SDK")
    print(f"  the application's spans lost: {requests - exporter.requests} of {requests} (must: 0)")
    print(f"  op spans exported: {exporter.ops}")
    print(
        f"  throughput with the SDK / without: {statistics.median(ratios):.3f} "
        f"(rounds: {min(ratios):.3f} to {max(ratios):.3f}; must: 0.90, aim: 0.97)"
    )
    walls, own = (sorted(column) for column in zip(*holds, strict=True))
    print(
        f"  longest hold of the loop by span building: {walls[-1] * 1e3:.2f} ms (must: 2); "
        f"{own[-1] * 1e3:.2f} ms of CPU; 99th percentile {walls[len(walls) * 99 // 100] * 1e3:.2f} ms"
    )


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
    print(f"Telemetry with no SDK and profiling off: {best * 1e6:.2f} us a call (must: 2)")


async def memory(model, calls):
    provider, _ = sdk()
    tracing = Tracing(
        tracer_provider=provider, meter_provider=MeterProvider([InMemoryMetricReader()])
    )
    inputs, sizes = model.sample(), []
    async with aioqnn.Backend(profile="detailed", tracing=tracing) as backend:
        graph = (await backend.load(model)).graph()
        for _ in range(5):
            for _ in range(calls // 5):
                await graph.execute(inputs)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    provider.shutdown()
    listed = ", ".join(f"{size:.1f}" for size in sizes)
    print(f"Memory after each fifth of {calls:,} traced calls of a MatMul: {listed} MB")
    print(f"  last / first: {sizes[-1] / sizes[0]:.3f} (must be flat)")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of each side of a round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=100_000, help="for the memory figure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        await idle_cost()
        await throughput(models.chain(Path(folder, "chain.onnx")), options.seconds, options.rounds)
        await memory(models.matmul(Path(folder, "matmul.onnx")), options.calls)


if __name__ == "__main__":
    asyncio.run(main())
