"""Who held the device: `timeline()`, `statistics().models`, and what a late call says."""

import asyncio
import gc
import itertools
import json
import random
import re
import sys
import time
import weakref
from collections import Counter

import anyio
import pytest

import aioqnn
from aioqnn._dispatch import dispatcher
from aioqnn._dispatch.delays import delay_of
from aioqnn._dispatch.history import CallLog, ModelLog, PythonCallLog
from aioqnn.backend import engine_of

from .marks import modes
from .rig import inputs

NAMES = ("camera", "chat", "search")
PRIORITIES = ("low", "normal", "normal_high", "high")


async def load_three(rig):
    rig.models = [await rig.load(index, name=name) for index, name in enumerate(NAMES)]


def covered(periods, start, end):
    """The seconds of a window in which at least one of the periods lasted."""
    total = 0
    for begin, finish in sorted(periods):
        total += max(min(finish, end) - max(begin, start), 0)
        start = max(start, finish)
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="the journal's clock is not Python's")
async def test_a_seeded_mix_agrees_with_the_backends_own_record(rig, monkeypatch):
    chance, plans, errors = random.Random(21), [], {}
    rig.qnn.delay("execute", 0.002, up_to=0.006)
    # A job holds its lane from just before the backend has it until just after, and on a busy
    # machine those moments are long. So note what held a lane as each call timed out.
    on_lanes = {}

    def noting(log, end, history, running):
        on_lanes[log.queued / 1e9] = [
            (other.model.name, start / 1e9) for other, start in running.items() if other is not log
        ]
        return delay_of(log, end, history, running)

    monkeypatch.setattr(dispatcher, "delay_of", noting)

    async def one(tag, model, priority, timeout):
        plans.append((tag, NAMES[model], priority, timeout))
        try:
            await rig.models[model].works(tag, priority=priority, timeout=timeout)
        except aioqnn.TimedOutError as error:
            errors[tag] = error, time.perf_counter()

    async with rig.open(0) as backend:
        await load_three(rig)
        async with anyio.create_task_group() as tasks:
            for tag in range(60):
                timeout = chance.choice([None, None, 0.001, 0.01, 0.03])
                tasks.start_soon(one, tag, chance.randrange(3), chance.choice(PRIORITIES), timeout)
                if tag % 10 == 9:
                    await anyio.sleep(0.01)
        await rig.idle()
        timeline, statistics = backend.timeline(), backend.statistics()

    # The backend's periods lie inside ours, so the two give a lower and an upper bound.
    ran = [(int(one.tag), one.began + 1e-6, one.ended) for one in rig.qnn.journal("execute")]
    calls = {plan[0]: call for plan, call in zip(plans, timeline, strict=True)}
    assert 0 < len(errors) < 60

    def bounds(name, start, least_end, most_end, without=None):
        others = {tag for tag, call in calls.items() if call.model == name and tag != without}
        theirs = [(began, ended) for tag, began, ended in ran if tag in others]
        ours = [(calls[tag].started, calls[tag].ended) for tag in others if calls[tag].started]
        ours += [(since, most_end) for model, since in on_lanes.get(start, ()) if model == name]
        return covered(theirs, start, least_end), covered(ours, start, most_end)

    for tag, name, priority, timeout in plans:
        call = calls[tag]
        outcome = "timeout" if tag in errors else "ok"
        assert (call.model, call.priority, call.outcome) == (name, priority, outcome)
        its = [(began, ended) for other, began, ended in ran if other == tag]
        assert all(call.queued <= call.started <= a and b <= call.ended for a, b in its)
        assert its or tag in errors
        if tag in errors:
            error, caught = errors[tag]
            held = {
                one: bounds(one, call.queued, call.queued + timeout, caught, tag) for one in NAMES
            }
            assert {one for one in NAMES if held[one][0]} <= {*error.blocked_by}
            assert all(held[one][1] for one in error.blocked_by)
            for first, second in itertools.pairwise(error.blocked_by):
                assert held[first][1] >= held[second][0] - 1e-5, (tag, held)

    for name, model in statistics.models.items():
        outcomes = Counter(call.outcome for call in timeline if call.model == name)
        assert (model.completed, model.timed_out) == (outcomes["ok"], outcomes["timeout"])
        least, most = bounds(name, 0, float("inf"), float("inf"))
        assert least - 1e-6 <= model.busy_time <= most + 1e-6
    assert statistics.completed + statistics.timed_out == 60

    slices = json.loads(timeline.to_chrome_trace())["traceEvents"]
    tracks = {one["tid"]: one["args"]["name"] for one in slices if one["name"] == "thread_name"}
    assert {*NAMES} <= {*tracks.values()}
    runs = sorted(
        (one["tid"], one["ts"], one["dur"], one["name"]) for one in slices if "dur" in one
    )
    assert len(runs) == sum(call.started is not None for call in timeline)
    assert all(tracks[tid].startswith(name) for tid, _, _, name in runs)
    for (tid, start, length, _), (next_tid, next_start, *_) in itertools.pairwise(runs):
        assert tid != next_tid or start + length <= next_start + 0.01
    for name in NAMES:
        assert re.search(rf"^{name} *\|[ .+#!]{{60}}\| \d+ calls", str(timeline), re.MULTILINE)


@modes("blocking", "async")
@pytest.mark.parametrize(
    ("lanes", "holders", "priority", "remedy"),
    [
        (2, [(1, "normal"), (2, "normal")], "normal", "Give it a higher priority than the calls"),
        (2, [(1, "high"), (2, "high")], "high", "Give the calls to chat a lower priority"),
        (1, [(1, "low")], "high", "With lanes=1 it cannot start beside a running call to chat"),
        (1, [(0, "normal")], "normal", "Calls come faster than they run"),
    ],
)
async def test_a_call_that_never_started_names_who_held_the_device(
    rig, lanes, holders, priority, remedy
):
    async with rig.open(0, lanes=lanes) as backend:
        await load_three(rig)
        for tag, (model, its_priority) in enumerate(holders):
            await rig.running(tag, model, priority=its_priority)
        with pytest.raises(aioqnn.TimedOutError) as caught:
            await rig.models[0].works(timeout=0.005, priority=priority)
        assert caught.value.blocked_by == tuple(NAMES[model] for model, _ in holders)
        assert "and never started" in str(caught.value) and remedy in str(caught.value)
        *running, late = backend.timeline()
        assert all(one.started and not one.ended and not one.outcome for one in running)
        assert (late.outcome, late.started) == ("timeout", None) and late.ended > late.queued


@modes("blocking", "async")
async def test_a_call_that_shared_the_device_or_ran_alone_says_so(rig):
    async with rig.open(0) as backend:
        await load_three(rig)
        other = await rig.running(1, 1, priority="low")
        token = aioqnn.CancelToken(0.1)
        late = await rig.running(2, 0, priority="high", cancel=token)
        error = await late.raises(aioqnn.TimedOutError)
        assert error.blocked_by == ("chat",) and "on the device" in str(error)
        assert "already outranks chat" in str(error) and "higher priority" not in str(error)
        assert backend.timeline()[-1].ended is None  # it still holds the device
        other.release(), late.release()
        await rig.idle()
        assert backend.timeline()[-1].ended is not None

        alone = await rig.running(3, 0, timeout=0.1)
        error = await alone.raises(aioqnn.TimedOutError)
        assert error.blocked_by == () and "held by" not in str(error)


@modes("blocking")
async def test_a_timeout_that_no_priority_could_meet_is_not_blamed_on_others(rig):
    async with rig.open(0, lanes=1) as backend:
        await load_three(rig)
        camera = engine_of(backend).dispatcher.history.model("camera")
        camera.completed, camera.ran = 2, 120 * 10**9
        await rig.running(0, 1)
        with pytest.raises(aioqnn.TimedOutError, match=r"held by chat .* takes about 60\.0 s"):
            await rig.models[0].works(timeout=0.005)


@modes("blocking")
async def test_models_count_what_waits_and_runs_and_a_cancellation_says_why_it_was_late(rig):
    async with rig.open(0, lanes=1, max_pending=2) as backend:
        await load_three(rig)
        await rig.running(0, 1)
        waiting = [await rig.start(tag, 2, how="token") for tag in range(1, 5)]
        models = backend.statistics().models
        assert {name: (one.waiting, one.running) for name, one in models.items()} == {
            "camera": (0, 0),
            "chat": (0, 1),
            "search": (4, 0),
        }
        waiting[0].cancel()
        assert "held by chat" in (await waiting[0].raises(aioqnn.AbortedError)).__notes__[0]
        with pytest.raises(TimeoutError) as caught:
            async with asyncio.timeout(0.005):
                await rig.models[0].graph.execute(inputs(9))
        assert "held by chat" in caught.value.__cause__.__notes__[0]
        assert backend.statistics().models["search"].cancelled == 1


@modes("blocking")
async def test_the_timeline_keeps_the_last_calls(rig):
    async with rig.open() as backend:
        assert (len(backend.timeline()), str(backend.timeline())) == (0, "No calls yet.")
        rig.qnn.hollow()
        x = inputs(0)
        for _ in range(4100):
            await rig.model.graph.execute(x)
        await rig.model.graph.execute(x, priority="high")
        timeline = backend.timeline()
        assert len(timeline) == 4096 and timeline[-1].priority == "high"
        assert str(timeline[-2:]).startswith("2 calls")


@pytest.mark.emulated("windows", "aarch64")
@pytest.mark.parametrize("log_class", [CallLog, PythonCallLog], ids=["installed", "python"])
def test_a_log_adds_its_times_to_its_models_totals(log_class):
    model, before = ModelLog("m"), time.perf_counter_ns()
    first, second = log_class(model, 1), log_class(model, 3)
    assert before <= first.queued <= second.queued <= time.perf_counter_ns()
    assert (first.model, first.outcome, first.span, first.started) == (model, None, None, 0)
    first.queued, second.queued = 100, 110
    first.ran_on_device(120, 150)
    first.ran_on_device(160, 200)
    second.ran_on_device(190, 230)
    first.succeeded()
    second.succeeded()
    assert (first.started, first.ended, first.on_device, first.shared) == (120, 200, 70, 0)
    assert (second.on_device, second.shared, second.outcome) == (40, 10, "ok")
    assert (model.completed, model.waited, model.ran) == (2, 20 + 80, 80 + 40)
    assert (model.busy, model.priority) == (30 + 70, 3)


def test_a_model_and_its_traced_calls_are_collected():
    model = ModelLog("m")
    model.traced.append(CallLog(model, 0))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("log_class", [CallLog, PythonCallLog], ids=["installed", "python"])
def test_a_models_busy_time_counts_overlaps_once_in_any_order_and_stays_small(log_class):
    chance, model, periods = random.Random(0), ModelLog("m"), []
    for step in range(6000):
        start = 1000 + 10 * step + chance.randrange(30)
        periods.append((start, start + chance.randrange(1, 12)))
        log_class(model, 0).ran_on_device(*periods[-1])
    assert model.busy == covered(periods, 0, 10**6) and len(model.periods) <= 2048
    for start in range(58_000, 61_000, 173):
        assert model.busy_between(start, start + 500) == covered(periods, start, start + 500)
