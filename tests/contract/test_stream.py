"""`graph.stream()` and `out=`."""

import itertools
import weakref

import anyio
import numpy as np
import pytest

import aioqnn
from tests.conformance import until

from .marks import every_loop, modes
from .rig import inputs, settle, ways_to_cancel


def frames(tags, pulled=None):
    for tag in tags:
        if pulled is not None:
            pulled.append(tag)
        yield inputs(tag)


async def async_frames(tags, pulled=None):
    for frame in frames(tags, pulled):
        await anyio.lowlevel.checkpoint()
        yield frame


SOURCES = pytest.mark.parametrize("source", [frames, async_frames])


@every_loop
async def test_results_keep_the_order_of_inputs(rig):
    rig.qnn.delay("execute", 0, up_to=0.001)
    async with rig.open():
        for source, count in itertools.product((frames, async_frames), (0, 2, 12)):
            async with rig.model.graph.stream(source(range(count))) as results:
                got = [outputs async for outputs in results]
            for tag, outputs in zip(range(count), got, strict=True):
                rig.model.check(tag, outputs)


@SOURCES
async def test_depth_calls_are_in_flight_and_no_more(rig, source):
    pulled = []
    async with rig.open(lanes=1) as backend:
        endless = source(itertools.count(), pulled)
        async with rig.model.graph.stream(endless, depth=3) as results:
            rig.model.check(0, await anext(results))
            await until(lambda: backend.statistics().completed >= 3)
            await rig.idle()
            assert len(pulled) <= 4


async def test_a_result_does_not_wait_for_the_next_input(rig):
    async def camera():
        yield inputs(1)
        await anyio.sleep_forever()

    async with rig.open(), rig.model.graph.stream(camera()) as results:
        rig.model.check(1, await anext(results))


@every_loop
async def test_break_strands_nothing(rig):
    async with rig.open(lanes=1) as backend:
        for source in (frames, async_frames):
            tasks, before = len(anyio.get_running_tasks()), len(rig.qnn.executed())
            rig.qnn.hold("execute:start")
            rig.tasks.start_soon(release_first, rig)
            async with rig.model.graph.stream(source(range(50))) as results:
                async for _ in results:
                    await rig.arrival(1, "execute:start")
                    break
            await settle()
            assert (backend.statistics().waiting, len(anyio.get_running_tasks())) == (0, tasks)
            rig.qnn.resume()
            await rig.idle()
            assert rig.qnn.executed()[before:] == [0, 1]


async def release_first(rig):
    (await rig.arrival(0, "execute:start")).release()


@SOURCES
@pytest.mark.parametrize("fault", ["backend", "input", "source"])
async def test_an_error_comes_bare_and_in_its_place(rig, source, fault):
    def tags():
        yield from (0, 1)
        if fault == "source":
            raise KeyError("no frame")
        yield from (2, 3)

    async with rig.open(lanes=1):
        rig.qnn.fail("execute", 1100, after=2, count=fault == "backend")
        stream = [inputs(0), inputs(1), np.zeros(3)] if fault == "input" else source(tags())
        kind = {"backend": aioqnn.ExecutionError, "input": aioqnn.InputError, "source": KeyError}
        got = []
        with pytest.raises(kind[fault]):
            async with rig.model.graph.stream(stream) as results:
                async for outputs in results:
                    got.append(outputs)
        assert len(got) == 2


@modes("blocking")
@every_loop
async def test_an_error_in_the_body_comes_bare(rig):
    async with rig.open():
        with pytest.raises(KeyError):
            async with rig.model.graph.stream(async_frames(range(9))) as results:
                async for _ in results:
                    raise KeyError


async def test_out_is_filled_and_returned(rig):
    y = np.zeros((8, 8), np.float32)
    async with rig.open():
        assert (await rig.model.works(out={"y": y}))["y"] is y


@every_loop
async def test_a_cancelled_call_with_out_waits_until_the_backend_lets_go(rig):
    async with rig.open(lanes=1):
        for how in ways_to_cancel():
            out = {"y": np.zeros((8, 8), np.float32)}
            call = await rig.running(1, hang=True, how=how, out=out)
            for _ in range(2):
                call.cancel()
                await settle()
            assert not call.done
            call.release()
            await call.is_cancelled()
            assert rig.qnn.gauge("executions") == 0


async def test_a_queued_call_with_out_has_nothing_to_wait_for(rig):
    y = np.zeros((8, 8), np.float32)
    async with rig.open(lanes=1):
        await rig.running(1, hang=True)
        await (await rig.start(2, timeout=0.002, out={"y": y})).raises(aioqnn.TimedOutError)
    assert not y.any()


@every_loop
@modes("blocking")
async def test_latest_runs_only_the_newest_input_and_keeps_no_other(rig, monkeypatch):
    monkeypatch.setattr("aioqnn._tasks.streaming._LONGEST_CATCH_UP", 60)  # for a busy machine
    send, receive = anyio.create_memory_object_stream(100)
    async with rig.open(), send, receive:
        async with rig.model.graph.stream(receive, latest=True) as results:
            for newest in (9, 19, 29):  # they pile up as when a reader blocks the loop
                frames = [inputs(tag) for tag in range(newest - 9, newest + 1)]
                kept = [weakref.ref(frame) for frame in frames]
                while frames:
                    send.send_nowait(frames.pop(0))
                if newest == 29:
                    send.close()
                    await until(lambda: results.dropped == 27)  # nobody reads meanwhile
                rig.model.check(newest, await anext(results))
                assert not any(ref() is not None for ref in kept[:-1])
            assert [outputs async for outputs in results] == []
        assert (rig.qnn.executed(), results.dropped) == ([9, 19, 29], 27)


@every_loop
@modes("blocking", "async")
@pytest.mark.parametrize("max_pending", [1, 8])
async def test_latest_replaces_an_input_that_waits_for_the_device_and_keeps_its_place(
    rig, max_pending
):
    send, receive = anyio.create_memory_object_stream(100)

    async def arrives(tag):
        await send.send(inputs(tag))
        await settle(30)

    async def read(results):
        async for outputs in results:
            got.append(outputs)

    got = []
    async with rig.open(2, lanes=1, max_pending=max_pending) as backend, send, receive:
        holder = await rig.running(50)
        async with (
            rig.model.graph.stream(receive, latest=True) as results,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(read, results)
            await arrives(1)
            behind = await rig.start(51)
            for tag in (2, 3, 4):
                await arrives(tag)
            await until(lambda: backend.statistics().waiting == 2)
            rig.qnn.hold("execute", 1)
            holder.release()
            running = await rig.arrival(4)
            for tag in (5, 6):  # too late for the call that is on the device
                await arrives(tag)
            send.close()
            await settle()
            running.release()
        await behind.succeeds()
        assert (rig.qnn.executed(), results.dropped) == ([50, 4, 51, 6], 4)
        for tag, outputs in zip((4, 6), got, strict=True):
            rig.model.check(tag, outputs)
        assert [call.outcome for call in backend.timeline()] == ["ok"] * 4


@modes("blocking")
async def test_replacing_the_latest_input_does_not_starve_a_low_priority(rig):
    send, receive = anyio.create_memory_object_stream(100)
    async with rig.open(2, lanes=1) as backend, send, receive:
        rig.qnn.hold("execute", 17)
        for tag in range(17 + 1):
            await rig.start(tag, 1, priority="high")
        async with rig.model.graph.stream(receive, latest=True, priority="low") as results:
            rig.tasks.start_soon(results.__anext__)
            for tag in range(17):
                running = await rig.arrival(tag)
                await send.send(inputs(100 + tag))
                await settle(30)
                await until(lambda left=18 - tag: backend.statistics().waiting == left)
                running.release()
            await until(lambda: backend.statistics().completed == 19)
        assert rig.qnn.executed()[-3:] == [16, 116, 17]


@every_loop
@modes("blocking")
async def test_latest_copes_with_a_source_that_never_waits_or_fails_or_is_no_async_one(rig):
    async def endless():
        while True:
            yield inputs(1)

    async def failing():
        yield inputs(2)
        raise OSError("unplugged")

    async with rig.open():
        async with rig.model.graph.stream(endless(), latest=True) as results:
            rig.model.check(1, await anext(results))
        async with rig.model.graph.stream(failing(), latest=True) as results:
            rig.model.check(2, await anext(results))
            with pytest.raises(OSError, match="unplugged"):
                await anext(results)
        with pytest.raises(aioqnn.InputError, match="needs an async source"):
            async with rig.model.graph.stream([inputs(1)], latest=True):
                pass
