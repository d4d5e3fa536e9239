"""What it costs to leave per-op tracing on: ``python -m benchmarks.tracing``."""

import gc
import statistics
import time
import timeit
from contextlib import contextmanager
from unittest import mock

import psutil
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import aioqnn
from aioqnn._telemetry.budgets import Backlog
from aioqnn._telemetry.recorder import Recorder
from aioqnn._telemetry.records import CallRecord
from aioqnn.profile import Tracing
from benchmarks.harness import report, run
from tests.support import models

ROUNDS = 150
SECONDS = 0.1  # for each side of a round: short, so that a drift in the machine's speed hits all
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
        sides = [(bare, trace.NoOpTracer(), []), (bare, tracer, []), (watched, tracer, [])]
        # The budgets' clock stops while the other sides run, as for a program that never rests.
        with mock.patch("aioqnn._telemetry.budgets.time") as clock:
            stopped_for = 0.0
            clock.monotonic = lambda: time.monotonic() - stopped_for
            for _ in range(ROUNDS):
                for graph, its_tracer, times in sides:
                    times += (turn := await back_to_back(graph, inputs, its_tracer, SECONDS))
                    stopped_for += sum(turn) if graph is bare else 0
            with watching_the_loop() as (holds, collections):
                requests = len(await back_to_back(watched, inputs, tracer, 10))
    provider.shutdown()

    without, app_only, with_sdk = (statistics.mean(times) for *_, times in sides)
    requests += sum(len(times) for *_, times in sides[1:])
    print(f"A graph of {ops} ops, {1 / without:.0f} calls a second with no SDK")
    lost = {"lost": requests - exporter.requests, "of": requests, "op spans": exporter.ops}
    report("The application's own spans", lost, "0 lost", 0)
    report("Throughput with the SDK / without", {"": without / with_sdk}, ">= 0.90, aim 0.97", 3)
    report("  with only the application's span", {"": without / app_only}, digits=3)
    for what, column in (
        ("Span building holds the loop, ms", 0),
        ("  of which its own CPU time", 1),
    ):
        times = sorted(hold[column] * 1e3 for hold in holds)
        report(what, {"p99.9": times[len(times) * 999 // 1000], "max": times[-1]}, "<= 2")
    longest = {"max": max(collections, default=0) * 1e3}
    report("  not counted: Python's collector, wherever it ran, ms", longest)


@contextmanager
def watching_the_loop():
    """Time each piece of span work, by the clock and by this thread's CPU time.

    Any allocation may set off the garbage collector, whose pauses depend on all that the process
    holds. Those are taken out and given apart.
    """
    holds, collections = [], []
    collecting = [0.0, 0.0]

    def clocks():
        return time.perf_counter() - collecting[0], time.thread_time() - collecting[1]

    def on_collection(phase, info):
        if phase == "stop":
            collections.append(time.perf_counter() - on_collection.started[0])
            collecting[0] += collections[-1]
            collecting[1] += time.thread_time() - on_collection.started[1]
        on_collection.started = time.perf_counter(), time.thread_time()

    def timed(owner, name):
        method = getattr(owner, name)

        def wrapper(*arguments):
            before = clocks()
            result = method(*arguments)
            after = clocks()
            holds.append((after[0] - before[0], after[1] - before[1]))
            return result

        return mock.patch.object(owner, name, wrapper)

    gc.callbacks.append(on_collection)
    with timed(Backlog, "work"), timed(CallRecord, "finish"), timed(CallRecord, "_open"):
        yield holds, collections
    gc.callbacks.remove(on_collection)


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
    # A span costs the same on any graph, so the tiny one is the worst case.
    for width in (128, 8):
        await throughput(models.mlp(scratch / f"mlp{width}.onnx", layers=64, n=width))
    await memory(models.matmul(scratch / "matmul.onnx"))


if __name__ == "__main__":
    run(main)
