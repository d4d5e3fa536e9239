"""Programs as people write them: cameras, pipelines of streams, and `open_graph` under limits."""

import asyncio
import copy
import pickle
import subprocess
import sys
import warnings

import anyio
import pytest

import aioqnn
from aioqnn._runtime import closing
from tests.conformance import until
from tests.conformance.controller import PATIENCE

from .marks import every_loop, modes
from .rig import check, inputs, on_asyncio, settle


async def camera(frames):
    for tag in range(frames):
        yield inputs(tag)
    await anyio.sleep_forever()


@modes("blocking")
@pytest.mark.parametrize("frames", [1, 100], ids=["awaiting a frame", "awaiting room"])
async def test_a_cameras_cleanup_may_await(rig, frames):
    released = []

    async def source():
        try:
            for tag in range(frames):
                yield inputs(tag)
            await asyncio.Event().wait()
        finally:
            await settle()
            released.append(True)

    async with rig.open():
        async with rig.model.graph.stream(source()) as results:
            rig.model.check(0, await anext(results))
        assert released


@modes("blocking")
@every_loop
async def test_a_source_that_is_no_generator_stays_open(rig):
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        async with rig.open():
            for tag in range(2):
                send.send_nowait(inputs(tag))
                async with rig.model.graph.stream(receive) as results:
                    rig.model.check(tag, await anext(results))


@modes("blocking")
@every_loop
@pytest.mark.parametrize("frames", [1, 100])
async def test_one_stream_may_feed_another(rig, frames):
    async def first_stage():
        with anyio.fail_after(PATIENCE):  # must be left by the task that entered it
            async with rig.models[0].graph.stream(camera(frames)) as results:
                async for _ in results:
                    yield inputs(0)

    async with rig.open(models=2):
        tasks = len(anyio.get_running_tasks())
        async with rig.models[1].graph.stream(first_stage(), depth=1):
            await until(lambda: rig.backend.statistics().completed > min(frames, 5))
        await settle()
        assert len(anyio.get_running_tasks()) == tasks


@modes("blocking")
async def test_a_generator_that_yields_from_a_stream_may_be_dropped(rig):
    async def detections():
        try:
            async with rig.model.graph.stream(camera(100)) as results:
                async for outputs in results:
                    yield outputs
        finally:
            ended.set()

    async def reader():
        async for outputs in detections():
            rig.model.check(0, outputs)
            break
        await ended.wait()  # asyncio closes the generator, in a task of its own
        await settle()
        return await rig.model.works(1)

    ended = asyncio.Event()
    async with rig.open():
        await asyncio.wait([task := asyncio.create_task(reader())])
    assert not task.cancelled()
    rig.model.check(1, task.result())


@modes("blocking")
@every_loop
async def test_what_stops_a_source_is_never_taken_for_its_end(rig):
    kind = asyncio.CancelledError if on_asyncio() else SystemExit
    read = anyio.Event()

    async def source():
        yield inputs(0)
        await read.wait()
        raise kind("the source's")

    async with rig.open(), rig.model.graph.stream(source()) as results:
        rig.model.check(0, await anext(results))
        read.set()
        await settle()
        with pytest.raises(kind) as raised:
            await anext(results)
    assert raised.value.args == ("the source's",)


@modes("blocking")
@every_loop
async def test_an_error_in_a_sources_cleanup_is_raised(rig):
    async def source():
        try:
            while True:
                yield inputs(0)
        finally:
            raise KeyError

    async with rig.open():
        with pytest.raises(KeyError):
            async with rig.model.graph.stream(source()) as results:
                await anext(results)


@modes("blocking")
@every_loop
async def test_a_token_ends_a_stream_whose_camera_is_silent(rig):
    token = aioqnn.CancelToken()
    async with rig.open(), rig.model.graph.stream(camera(1), cancel=token) as results:
        rig.model.check(0, await anext(results))
        token.cancel("enough")
        with anyio.fail_after(PATIENCE), pytest.raises(aioqnn.AbortedError, match="enough"):
            await anext(results)


@modes("blocking")
@every_loop
@pytest.mark.parametrize("what", ["context", "backend"])
async def test_a_close_ends_a_stream_whose_camera_is_silent(rig, what):
    async with rig.open() as backend, rig.model.graph.stream(camera(1)) as results:
        rig.model.check(0, await anext(results))
        await (backend if what == "backend" else rig.model.context).aclose()
        with (
            anyio.fail_after(PATIENCE),
            pytest.raises(aioqnn.ClosedError, match="before the stream"),
        ):
            await anext(results)


@modes("blocking")
@every_loop
@pytest.mark.parametrize("limit", ["timeout", "token", "token's timeout"])
async def test_open_graphs_limits_cover_a_backend_that_hangs_as_it_opens(rig, limit):
    async def cancel(token):
        await rig.qnn.held("backendCreate")
        token.cancel()

    async def fail_to_open(seconds):
        token = aioqnn.CancelToken(seconds if limit == "token's timeout" else None)
        options = {"timeout": seconds} if limit == "timeout" else {"cancel": token}
        kind = aioqnn.AbortedError if limit == "token" else aioqnn.TimedOutError
        async with anyio.create_task_group() as tasks:
            if limit == "token":
                tasks.start_soon(cancel, token)
            with anyio.fail_after(seconds + PATIENCE), pytest.raises(kind):
                async with aioqnn.open_graph(b"", backend=rig.qnn.path, **options):
                    pass

    def all_are_freed():
        made, freed = rig.qnn.handles().get("backend", (0, 0))
        return made == freed > 0 and not rig.qnn.live()

    rig.qnn.hang("backendCreate")
    try:
        for seconds in (0.2, 2, 20):  # on a busy machine, time may be up before QNN is called
            await fail_to_open(seconds)
            if rig.qnn.holding("backendCreate"):
                break
        assert rig.qnn.holding("backendCreate")
    finally:
        rig.qnn.resume()
    await until(all_are_freed)


@modes("blocking")
async def test_leaving_open_graph_waits_out_a_hang_only_once(rig, monkeypatch):
    source = rig.sources[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async with aioqnn.open_graph(source.binary, backend=rig.qnn.path) as graph:
            check(1, await graph.execute(inputs(1)), source.w)
            rig.qnn.hang()
            call = asyncio.create_task(graph.execute(inputs(2)))
            await rig.qnn.held()
            monkeypatch.setattr(closing, "GRACE", 0.02)
    rig.qnn.resume()
    with pytest.raises(aioqnn.ClosedError):
        await call
    await until(lambda: not rig.qnn.live())
    assert sum("has not let go" in str(each.message) for each in caught) == 1


@modes("blocking-signals")
async def test_a_load_cancelled_while_its_signal_is_made_is_aborted(rig):
    async with rig.open(models=0):
        rig.qnn.hang("signalCreate", 1)
        rig.qnn.hold("contextCreateFromBinary", 1)
        load = asyncio.create_task(rig.load())
        (making,) = await rig.qnn.held("signalCreate")
        load.cancel()
        await asyncio.wait([load])
        making.release()
        await (await rig.load(timeout=PATIENCE)).works()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_token_is_never_copied_into_one_that_its_cancel_would_miss(duplicate):
    with pytest.raises(TypeError, match="process"):
        duplicate(aioqnn.CancelToken())


@pytest.mark.skipif(sys.platform != "linux", reason="destructors are skipped only on Linux")
def test_ctrl_c_during_the_wait_at_exit_still_skips_the_destructors():
    program = """
import ctypes, sys
from aioqnn._runtime import process

class Busy:
    def shut_down(self, deadline):
        raise KeyboardInterrupt

libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)  # as a destructor does under a running call
process.live.add(Busy())
sys.exit(3)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 3


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
@modes("blocking")
@pytest.mark.parametrize("frames", [0, 1, 100])
async def test_a_stream_among_eager_tasks(rig, frames):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with rig.open(), rig.model.graph.stream(camera(frames)) as results:
        with anyio.fail_after(PATIENCE):
            for tag in range(min(frames, 10)):
                rig.model.check(tag, await anext(results))
