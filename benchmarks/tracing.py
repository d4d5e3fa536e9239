"""What it costs to leave per-op tracing on: ``python -m benchmarks.tracing``.

``--only throughput`` measures one row, on a stand-in device that costs no CPU, in two minutes.
"""

import argparse
import gc
import statistics
import time
import timeit
from contextlib import asynccontextmanager, contextmanager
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
from tests.conformance.build import install
from tests.conformance.controller import Conformance
from tests.conformance.events import Event
from tests.support import models

OPS = 130
LATENCY = 0.002  # seconds
TURN = 1.0  # seconds for each side of a round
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
    """Make calls for `seconds`, each in a span of its own, and return how long each took."""
    times = []
    end = (last := time.perf_counter()) + seconds
    while last < end:
        with tracer.start_as_current_span("request"):
            await graph.execute(inputs)
        times.append((now := time.perf_counter()) - last)
        last = now
    return times


def scripted_profile():
    """The profiling events that the stand-in device reports for each call."""
    ops = [Event(f"op{n}:OpId_{n + 16} (cycles)", 404, 3, 9000 + n) for n in range(OPS)]
    total = sum(op.value for op in ops)
    return [
        Event("Number of HVX threads used", 8001, 4, 4),
        Event("RPC (execute) time", 3001, 1, 1950),
        Event("QNN accelerator (execute) time", 3010, 1, 1900),
        Event("Accelerator (execute) time (cycles)", 3003, 3, total, children=ops),
        Event("Accelerator (execute) time", 3004, 1, 1850),
        Event("Accelerator (execute excluding wait) time", 3012, 1, 1800),
        Event("QNN (execute) time", 400, 1, 2000),
    ]


@asynccontextmanager
async def on_a_stand_in(scratch):
    """A graph with no SDK, one with, their inputs, the application's tracer and the exporter."""
    provider, exporter = sdk()
    device, model = Conformance(install(scratch)), models.matmul(scratch / "stand-in.onnx")
    device.mode("blocking")
    device.script_profile(scripted_profile())
    tracing = Tracing(tracer_provider=provider)
    async with (
        aioqnn.Backend(device.path, profile="detailed") as plain,
        aioqnn.Backend(device.path, profile="detailed", tracing=tracing) as traced,
    ):
        graphs = [(await each.load(model, verify=False)).graph() for each in (plain, traced)]
        device.hollow(LATENCY)
        inputs = model.sample()
        for graph in graphs:
            assert len((await graph.execute(inputs)).profile.ops) == OPS
        yield *graphs, inputs, provider.get_tracer("app"), exporter
    provider.shutdown()


async def throughput(scratch, rounds, holds_too):
    async with on_a_stand_in(scratch) as (bare, watched, inputs, tracer, exporter):
        sides = [(bare, trace.NoOpTracer()), (bare, tracer), (watched, tracer)]
        rates, busy, requests = [[] for _ in sides], [[] for _ in sides], 0
        backlog = watched._recorder._graph.shared.backlog
        for _ in range(rounds):
            for (graph, its_tracer), its_rates, its_busy in zip(sides, rates, busy, strict=True):
                before, began = time.process_time(), time.perf_counter()
                turn = await back_to_back(graph, inputs, its_tracer, TURN)
                while backlog.work():  # or the next side would pay for this one's spans
                    pass
                its_busy.append((time.process_time() - before) / len(turn) * 1e6)
                its_rates.append(len(turn) / (time.perf_counter() - began))
                requests += len(turn) * (its_tracer is tracer)
        if holds_too:
            with watching_the_loop() as (holds, collections):
                requests += len(await back_to_back(watched, inputs, tracer, 10))

    def against_no_sdk(side):
        ratios = [its / base for its, base in zip(rates[side], rates[0], strict=True)]
        return {"median": statistics.median(ratios), "lowest": min(ratios)}

    print(f"{statistics.median(rates[0]):.0f} calls a second with no SDK")
    row = f"Traced / untraced throughput, {OPS} ops, {LATENCY * 1e3:.0f} ms a call"
    report(row, against_no_sdk(2), ">= 0.90, aim 0.97", 3)
    report("  with only the application's span", against_no_sdk(1), digits=3)
    names = "no SDK", "application's span", "traced"
    cpu = dict(zip(names, map(statistics.median, busy), strict=True))
    report("  the process's CPU time for a call, us", cpu, digits=0)
    lost = {"lost": requests - exporter.requests, "of": requests, "op spans": exporter.ops}
    report("The application's own spans", lost, "0 lost", 0)
    if holds_too:
        report_holds(holds, collections)


def report_holds(holds, collections):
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["throughput"])
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    await throughput(scratch, arguments.rounds, not arguments.only)
    if not arguments.only:
        await idle_cost()
        await memory(models.matmul(scratch / "matmul.onnx"))


if __name__ == "__main__":
    run(main)
