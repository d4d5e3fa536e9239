"""Budgets, outcomes and metrics, with calls made by hand."""

import asyncio
import gc
import subprocess
import sys
import time
import types
import weakref

import anyio
import pytest
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode

from aioqnn._telemetry import budgets
from aioqnn._telemetry.budgets import Budget
from aioqnn._telemetry.recorder import Recorder
from aioqnn.errors import AbortedError, ExecutionError, TimedOutError
from tests.profile.captures import US, event, htp_events, profile_of
from tests.profile.conftest import Telemetry

MANY_OPS = htp_events({f"op{i}": i for i in range(1, 201)})


def recorder_for(tracing, gauges=lambda: (0, 0, 0.0)):
    return Recorder(tracing, backend="htp", soc="soc", emulated=True, gauges=gauges)


def finish(record, rows=None, error=None):
    start = time.perf_counter_ns()
    record.finish(error, (start, time.perf_counter_ns()), rows and profile_of(rows))


@pytest.fixture
def clock(monkeypatch):
    """The budgets' clock, which moves only when the test says."""

    class Clock:
        now = 0.0
        perf_counter_ns = staticmethod(time.perf_counter_ns)

        def monotonic(self):
            return self.now

    monkeypatch.setattr(budgets, "time", clock := Clock())
    return clock


@pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])
def test_children_are_made_after_the_result_and_in_slices(telemetry, loop):
    async def main():
        recorder = recorder_for(telemetry.tracing())
        finish(recorder.graph("net", "main").start("normal"), MANY_OPS)
        seen = [len(telemetry.spans)]
        with anyio.fail_after(10):
            while seen[-1] < 133:
                await anyio.lowlevel.checkpoint()
                seen.append(len(telemetry.spans))
        return seen

    options = {"use_uvloop": True} if loop == "uvloop" else {}
    seen = anyio.run(main, backend=loop.replace("uvloop", "asyncio"), backend_options=options)
    assert seen[0] == 1
    assert len(set(seen)) > 3
    telemetry.assert_nested()


async def test_a_call_keeps_its_128_heaviest_ops_and_counts_the_rest(telemetry):
    recorder = recorder_for(telemetry.tracing())
    finish(recorder.graph("net", "main").start("normal"), MANY_OPS)
    await recorder.aclose()
    assert [span.name for span in telemetry.op_spans()] == [f"op{i}" for i in range(73, 201)]
    assert telemetry.one("other ops").attributes["qnn.op.cycles"] == sum(range(73))
    assert telemetry.one("accelerator").attributes["qnn.ops.omitted"] == 72
    device = telemetry.one("device").attributes
    assert device["qnn.event.time_for_hvx_hmx_power_on_and_acquire_us"] == 90_000


async def test_op_spans_have_a_budget_for_each_second(telemetry, clock):
    recorder = recorder_for(telemetry.tracing(op_spans_per_second=300))
    graph = recorder.graph("net", "main")
    for clock.now in (0, 0, 0, 0.2, 0.7):
        finish(graph.start("normal"), MANY_OPS)
        await recorder.aclose()
    omitted = [span.attributes["qnn.ops.omitted"] for span in telemetry.named("accelerator")]
    assert omitted == [72, 72, 200, 200, 72]
    assert len(telemetry.op_spans()) == 3 * 128


@pytest.mark.parametrize(
    ("setting", "spans"), [({"op_spans_per_second": 5}, 4), ({"op_spans_per_call": 0}, 0)]
)
async def test_small_budgets(telemetry, setting, spans):
    recorder = recorder_for(telemetry.tracing(**setting))
    finish(recorder.graph("net", "main").start("normal"), MANY_OPS)
    recorder.close()
    assert len(telemetry.op_spans()) == spans
    assert telemetry.one("accelerator").attributes["qnn.ops.omitted"] == 200 - spans


async def test_past_the_stage_budget_a_call_has_one_span_that_says_so(telemetry, clock):
    recorder = recorder_for(telemetry.tracing(stage_spans_per_second=4))
    for _ in range(3):
        finish(recorder.graph("net", "main").start("normal"))
    await recorder.aclose()
    calls = telemetry.named("qnn.execute net")
    assert [len(telemetry.children(call)) for call in calls] == [2, 2, 0]
    assert calls[2].attributes["qnn.stages.omitted"] == 2
    assert calls[2].attributes["qnn.queue.duration"] > 0


async def test_a_loop_that_never_turns_does_not_pile_up_work(telemetry, monkeypatch):
    monkeypatch.setattr(budgets, "_MAX_BACKLOG", 3)
    recorder = recorder_for(telemetry.tracing())
    for _ in range(10):
        finish(recorder.graph("net", "main").start("normal"))
    await recorder.aclose()
    assert len(telemetry.named("device")) == 3


async def test_sampling_reserves_room_and_gives_back_what_it_does_not_use(telemetry, clock):
    recorder = recorder_for(telemetry.tracing(op_spans_per_second=300))
    graph = recorder.graph("net", "main")
    records = [graph.start("normal") for _ in range(3)]
    assert [record.wants_detail() for record in records] == [True, True, False]
    records[0].finish(asyncio.CancelledError(), None, None)
    assert records[2].wants_detail()
    finish(records[1], MANY_OPS)
    finish(records[2], MANY_OPS)
    await recorder.aclose()
    assert len(telemetry.op_spans()) == 2 * 128


async def test_a_span_that_does_not_record_wants_no_detail():
    telemetry = Telemetry(sampler=ALWAYS_OFF)
    record = recorder_for(telemetry.tracing()).graph("net", "main").start("normal")
    assert not record.wants_detail()
    finish(record, MANY_OPS)
    assert not telemetry.spans
    assert telemetry.metrics()["qnn.calls"].data.data_points[0].value == 1


@pytest.mark.parametrize(
    ("error", "outcome", "error_type"),
    [
        (None, "ok", None),
        (asyncio.CancelledError(), "cancelled", None),
        (AbortedError("stop"), "cancelled", None),
        (TimedOutError("late"), "timeout", "TimedOutError"),
        (ExecutionError("broke", code=1100), "error", "ExecutionError"),
    ],
)
async def test_outcomes(telemetry, error, outcome, error_type):
    recorder_for(telemetry.tracing()).graph("net", "main").start("low").finish(error, None, None)
    [span] = telemetry.spans
    [point] = telemetry.metrics()["qnn.calls"].data.data_points
    for attributes in (span.attributes, point.attributes):
        assert (attributes["qnn.outcome"], attributes.get("error.type")) == (outcome, error_type)
    assert span.status.status_code == (StatusCode.ERROR if error_type else StatusCode.UNSET)
    assert span.attributes.get("qnn.error.code") == getattr(error, "code", None)


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_a_broken_processor_is_logged_and_fails_no_call(telemetry, caplog, hook):
    broken = type("Broken", (SpanProcessor,), {hook: lambda *_, **__: 1 / 0})
    telemetry.provider.add_span_processor(broken())
    recorder = recorder_for(telemetry.tracing())
    finish(recorder.graph("net", "main").start("normal"), MANY_OPS)
    await recorder.aclose()
    assert "ZeroDivisionError" in caplog.text


async def test_a_cancelled_close_still_hands_over_the_spans(telemetry):
    recorder = recorder_for(telemetry.tracing())
    finish(recorder.graph("net", "main").start("normal"), MANY_OPS)
    closing = asyncio.create_task(recorder.aclose())
    await asyncio.sleep(0)
    closing.cancel()
    await asyncio.wait([closing])
    assert closing.cancelled()
    assert len(telemetry.op_spans()) == 128


async def test_gauges_add_up_backends_and_outlive_none(telemetry):
    class Gauges:
        def __init__(self, *values):
            self.values = values

        def __call__(self):
            return self.values

    def observed():
        metrics = telemetry.metrics()
        names = ("qnn.calls.waiting", "qnn.calls.running", "qnn.device.busy_time")
        return [metrics[name].data.data_points[0].value for name in names]

    first, second = Gauges(3, 1, 0.5), Gauges(4, 2, 1.0)
    closed, dropped = (recorder_for(telemetry.tracing(), each) for each in (first, second))
    assert observed() == [7, 3, 1.5]
    first.values = (0, 0, 0.75)
    await closed.aclose()
    assert observed() == [4, 2, 1.75]
    references = [weakref.ref(first), weakref.ref(second)]
    del first, second, dropped
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert observed() == [0, 0, 1.75]


async def test_an_operation_nests_its_stages_and_the_backends_events(telemetry, monkeypatch):
    now = 10**15
    clock = types.SimpleNamespace(time_ns=lambda: now, perf_counter_ns=lambda: now)
    monkeypatch.setattr("aioqnn._telemetry.records.time", clock)
    recorder = recorder_for(telemetry.tracing())
    with recorder.operation("load", "net") as operation:
        start = now
        now += 4 * 10**6
        operation.stages = [
            ("lower", start + 1000, start + 10**6),
            ("compile", start, start + 3 * 10**6),
        ]
        operation.timing = now, now + 2 * 10**6
        now += 3 * 10**6
        operation.events = [event("RPC time", 1002, US, 9 * 10**6), event("init", 100, US, 700)]
        operation.cache = "miss"
    await recorder.aclose()

    def tree(span):
        return {child.name: tree(child) for child in telemetry.children(span)}

    load = telemetry.one("qnn.load net")
    assert tree(load) == {"compile": {"lower": {}}, "device": {"init": {}}}
    assert load.attributes["qnn.cache"] == "miss"
    assert telemetry.one("device").attributes["qnn.event.rpc_time_us"] == 9 * 10**6
    telemetry.assert_nested()
    profile = operation.profile()
    assert (profile.operation, profile.cache, profile.runs) == ("load", "miss", ())
    assert profile.duration == (load.end_time - load.start_time) / 1e9
    assert [(e.name, len(e.children)) for e in profile.events] == [("compile", 1), ("device", 2)]


def test_global_providers_are_found_when_set_later_and_never_set_by_us():
    script = """
import asyncio, sys
from opentelemetry import metrics, trace
from aioqnn._telemetry.recorder import Recorder

async def main():
    recorder = Recorder(None, backend="htp", soc=None, emulated=True, gauges=lambda: (0, 0, 0))
    graph = recorder.graph("net", "main")
    assert graph.start("normal") is None
    assert "opentelemetry.sdk" not in sys.modules

    from opentelemetry.sdk.metrics import MeterProvider, export
    from opentelemetry.sdk.trace import TracerProvider

    metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
    record = graph.start("normal")
    assert not record.wants_detail()
    record.finish(None, None, None)
    assert "qnn.execute.duration" in reader.get_metrics_data().to_json()
    trace.set_tracer_provider(TracerProvider())
    assert graph.start("normal").wants_detail()

asyncio.run(main())
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")


def test_a_budget_fills_at_a_quarter_of_its_rate_while_it_runs_short(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("aioqnn._telemetry.budgets.time", clock)
    now = 0.0
    budget, granted = Budget(100), []
    for second in (0, 1, 2, 5):  # 3 and 4 are idle
        granted.append(0)
        for step in range(1000):
            now = second + step / 1000
            if budget.has(1):
                budget.spend(1)
                granted[-1] += 1
    assert granted[1:3] == [pytest.approx(25, abs=1)] * 2
    assert granted[0] == granted[3] > 100
