"""Priorities, lanes, backpressure and statistics."""

import gc
import struct
import tracemalloc

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn._dispatch import history
from tests.conformance import until

from .rig import settle

PRIORITIES = ("low", "normal", "normal_high", "high")


async def all_succeed(calls):
    for call in calls:
        await call.succeeds()


async def drain(rig, calls):
    rig.qnn.resume()
    await all_succeed(calls)
    return rig.qnn.executed()


async def test_calls_go_by_priority_and_then_arrival_across_models(rig):
    async with rig.open(3, lanes=1):
        calls = [await rig.running(0, priority="high")]
        for tag in range(1, 13):
            calls.append(await rig.start(tag, tag % 3, priority=PRIORITIES[tag % 4]))
        assert await drain(rig, calls) == [0, 3, 7, 11, 2, 6, 10, 1, 5, 9, 4, 8, 12]


async def test_a_contexts_priority_goes_to_qnn_and_a_calls_only_to_the_queue(rig):
    async with rig.open(0, lanes=1):
        low, high = await rig.load(0, priority="low"), await rig.load(1, priority="high")
        calls = [await rig.running(0, high), await rig.start(1, low), await rig.start(2, high)]
        calls += [
            await rig.start(3, high, priority="low"),
            await rig.start(4, low, priority="high"),
        ]
        assert await drain(rig, calls) == [0, 2, 4, 1, 3]
    entries = rig.qnn.journal("contextCreateFromBinary", "contextSetConfig")
    told = [value for entry in entries for option, value in entry.configs if option == 1]
    assert [struct.unpack_from("I", value)[0] for value in told] == [0, 200]


async def test_a_priority_that_qnn_refuses_is_kept_for_the_queue(rig):
    async with rig.open(lanes=1):
        rig.qnn.fail("contextCreateFromBinary", 5010)
        with pytest.warns(RuntimeWarning, match="priority"):
            high = await rig.load(1, priority="high")
        calls = [await rig.running(0), await rig.start(1), await rig.start(2, high)]
        assert await drain(rig, calls) == [0, 2, 1]


@pytest.mark.parametrize("model", [0, 1], ids=["same model", "another model"])
async def test_a_low_call_goes_after_sixteen_have_passed_it(rig, model):
    async with rig.open(2, lanes=1):
        calls = [await rig.running(0, priority="high")]
        calls += [await rig.start(tag, model, priority="low") for tag in (101, 102)]
        calls += [await rig.start(tag, priority="high") for tag in range(1, 41)]
        order = await drain(rig, calls)
    assert order == [*range(17), 101, *range(17, 33), 102, *range(33, 41)]


async def test_two_lanes_run_and_a_call_that_outranks_both_gets_a_third(rig):
    async with rig.open(5) as backend:
        calls = [await rig.running(1, 0, priority="low"), await rig.running(2, 1)]
        rig.qnn.hold()
        calls.append(await rig.start(3, 2))  # outranks only one
        calls.append(await rig.start(4, 3, priority="normal_high"))
        await rig.arrival(4)
        calls.append(await rig.start(5, 4, priority="high"))  # one more lane, not two
        assert (backend.statistics().running, backend.statistics().waiting) == (3, 2)
        assert (await drain(rig, calls))[:3] == [1, 2, 4]
    assert rig.qnn.gauge("most_executions") == 3


async def test_a_busy_model_does_not_hold_up_the_others(rig):
    async with rig.open(2, lanes=3):
        calls = [await rig.running(1, at="execute:start"), await rig.start(2), await rig.start(3)]
        await rig.models[1].works(4)
        assert await drain(rig, calls) == [1, 4, 2, 3]


async def test_a_load_uses_no_lane(rig):
    async with rig.open(2):
        calls = [await rig.running(1, 0), await rig.running(2, 1)]
        await rig.load(2)
        rig.qnn.hold("contextCreateFromBinary")
        async with anyio.create_task_group() as group:
            group.start_soon(rig.load)
            [load] = await rig.qnn.held("contextCreateFromBinary")
            for call in calls:
                call.release()
            await all_succeed([*calls, await rig.start(3, 0), await rig.start(4, 1)])
            load.release()


async def test_one_lane_serialises_every_native_call(rig):
    rig.qnn.delay("execute", 0.0005)
    rig.qnn.delay("contextCreateFromBinary", 0.002)

    async def visit():
        model = await rig.load(2)
        await model.works()
        await model.context.aclose()
        visits.append(model)

    visits = []
    async with rig.open(2, lanes=1, profile="detailed"):
        for _ in range(4):
            rig.tasks.start_soon(visit)
        await all_succeed(
            [await rig.start(i, i % 2, priority=PRIORITIES[i % 4], timeout=600) for i in range(24)]
        )
        await until(lambda: len(visits) == 4)
    assert (rig.qnn.gauge("most_calls"), rig.qnn.gauge("most_executions")) == (1, 1)


async def test_past_max_pending_a_call_waits_before_it_allocates(rig):
    converted = []

    class Lazy:
        def __array__(self, dtype=None, copy=None):
            converted.append(self)
            return np.zeros((8, 8), np.float32)

    async with rig.open(lanes=1, max_pending=2) as backend:
        calls = [await rig.running(1), await rig.start(2), await rig.start(3)]
        rig.tasks.start_soon(rig.model.graph.execute, Lazy())
        await settle()
        assert (converted, backend.statistics().waiting) == ([], 3)
        await drain(rig, calls)
        await until(lambda: backend.statistics().completed == 4)
        assert converted


async def test_priorities_hold_among_calls_that_wait_for_room(rig):
    async with rig.open(lanes=1, max_pending=2):
        calls = [await rig.running(1, priority="low")]
        calls += [await rig.start(tag, priority="low") for tag in range(2, 12)]
        calls.append(await rig.start(50, priority="high"))
        assert (await drain(rig, calls)).index(50) <= 2


async def test_a_queue_full_of_low_calls_does_not_keep_a_high_one_from_its_lane(rig):
    async with rig.open(2, max_pending=2):
        calls = [await rig.running(1, priority="low", at="execute:start")]
        calls += [await rig.start(tag, priority="low") for tag in range(2, 6)]
        for call in [await rig.start(tag, 1, priority="high") for tag in (50, 51)]:
            await call.succeeds()
        assert await drain(rig, calls) == [1, 50, 51, 2, 3, 4, 5]


async def test_low_calls_that_wait_for_room_are_not_starved_either(rig):
    async with rig.open(lanes=1, max_pending=1):
        calls = [await rig.running(0, priority="high"), await rig.start(101, priority="low")]
        calls += [await rig.start(tag, priority="high") for tag in range(1, 61)]
        assert (await drain(rig, calls)).index(101) < 40


async def test_cancelled_calls_behind_a_hung_one_keep_no_memory(rig, monkeypatch):
    async def come_and_go(count):
        for _ in range(count):
            call = await rig.start(1)
            call.cancel()
            await call.is_cancelled()

    monkeypatch.setattr(history, "KEPT_CALLS", 2)  # so that the timeline's own bound is reached
    async with rig.open(lanes=1, max_pending=2):
        await rig.running(0, hang=True)
        for _ in ("queued", "waiting for room"):
            await come_and_go(5)
            tracemalloc.start()
            await come_and_go(60)
            gc.collect()  # it also empties Python's free lists, which tracemalloc counts
            package = tracemalloc.Filter(True, f"{aioqnn.__path__[0]}/*")
            kept = tracemalloc.take_snapshot().filter_traces([package]).traces
            tracemalloc.stop()
            assert len(kept) < 60
            await rig.start(2)


async def test_statistics_count_each_call_once(rig):
    async with rig.open(lanes=1) as backend:
        first, failing, cancelled = await rig.running(1), await rig.start(2), await rig.start(3)
        await (await rig.start(4, timeout=0.005)).raises(aioqnn.TimedOutError)
        before = backend.statistics()
        assert (before.running, before.waiting, before.completed) == (1, 2, 0)
        cancelled.cancel()
        await cancelled.is_cancelled()
        rig.qnn.fail("execute", 1100, after=1)
        first.release()
        await failing.raises(aioqnn.ExecutionError)
        now = backend.statistics()
    assert (now.running, now.waiting, now.restarts) == (0, 0, 0)
    assert (now.completed, now.failed, now.cancelled, now.timed_out) == (1, 1, 1, 1)
    assert now.busy_time >= 0.003  # the first call was held while the fourth timed out
    with pytest.raises(AttributeError):
        now.completed = 0
