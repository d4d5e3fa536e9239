"""Opening, loading and finalizing, when a step fails, is cancelled or runs out of time."""

import itertools
import socket
import threading
from contextlib import suppress

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn._runtime import process
from aioqnn._tasks import threads
from tests.conformance import until
from tests.support import graphs

from .marks import modes
from .resources import resources_return

LOAD = "contextCreateFromBinary"


async def whole_life(rig):
    rig.model = None
    async with aioqnn.Backend(rig.qnn.path, lanes=1) as rig.backend:
        rig.model = await rig.load()
        await rig.model.works(timeout=600, profile="basic")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
async def test_each_native_call_fails_in_turn_and_nothing_leaks(rig):
    await whole_life(rig)
    rig.qnn.set(journaling=False)
    errors = set()
    async with resources_return():
        for step in itertools.count():
            rig.qnn.fail("*", 1002, after=step)
            try:
                await whole_life(rig)
            except aioqnn.QnnError as error:
                errors.add(type(error))
            assert (rig.qnn.live(), rig.qnn.breaches()) == ({}, []), f"with call {step} failing"
            if rig.qnn.failures_left("*"):
                break
    assert errors >= {aioqnn.BackendNotFoundError, aioqnn.ModelError, aioqnn.ExecutionError}


@modes("async-signals")
@pytest.mark.parametrize("resource", ["lane", "worker", "socket"])
async def test_each_thread_and_socket_is_refused_in_turn_and_nothing_leaks(
    rig, resource, monkeypatch
):
    owner, name, refusal = {
        "worker": (threads, "start", threads.refusal()),
        "lane": (threading.Thread, "start", RuntimeError("can't start new thread")),
        "socket": (socket, "socketpair", OSError(24, "Too many open files")),
    }[resource]
    real = getattr(owner, name)

    def flaky(*arguments):
        if next(attempts) == step:
            raise refusal
        return real(*arguments)

    await whole_life(rig)
    async with resources_return():
        for step in itertools.count():
            attempts = itertools.count()
            with monkeypatch.context() as patch, suppress(aioqnn.QnnError, OSError):
                patch.setattr(owner, name, flaky)
                await whole_life(rig)
            await rig.backend.aclose()
            assert rig.qnn.live() == {}, f"with {resource} {step} refused"
            if next(attempts) <= step:
                break


async def test_each_step_is_cancelled_in_turn_and_nothing_leaks(rig):
    await whole_life(rig)
    steps = dict.fromkeys(entry.function for entry in rig.qnn.journal())
    del steps["propertyHasCapability"]
    others = set(process.live)
    async with resources_return():
        for step in steps:
            rig.qnn.hang(step)
            async with anyio.create_task_group() as group:
                group.start_soon(whole_life, rig)
                await rig.qnn.held(step)
                group.cancel_scope.cancel()
                rig.qnn.resume()
            # Held in its first step, an open has no handle yet, and goes on to make them.
            await until(lambda: process.live <= others, f"a cancellation in {step} to close all")
            assert rig.qnn.live() == {}, step


async def interrupted(rig, point, work, cancel, kind):
    """Run `work`, hold it at `point`, call `cancel`, and expect it to raise `kind` at once."""

    async def cancel_when_held():
        await rig.qnn.held(point)
        await anyio.to_thread.run_sync(cancel)

    rig.qnn.hold(point, 1)
    rig.tasks.start_soon(cancel_when_held)
    with pytest.raises(kind):
        await work
    if not rig.aborts:
        rig.qnn.resume()
    await until(lambda: rig.qnn.journal(point)[-1].status is not None)
    return rig.qnn.journal(point)[-1].status


async def test_a_cancelled_load_is_aborted_or_else_freed_when_it_ends(rig):
    token = aioqnn.CancelToken()
    async with rig.open(0):
        load = rig.load(cancel=token)
        status = await interrupted(rig, LOAD, load, token.cancel, aioqnn.AbortedError)
        assert status == (5012 if rig.aborts else 0)
        await until(lambda: rig.qnn.handles().get("context", (0, 0)) == (not status,) * 2)
        await (await rig.load()).works()


async def test_a_cancelled_finalize_is_aborted_where_there_are_signals(rig):
    token = aioqnn.CancelToken()
    async with rig.open(0) as backend:
        builder = (await backend.create_context()).builder("relu")
        x, y = builder.input("x", (4,), np.float32), builder.output("y", (4,), np.float32)
        builder.node("Relu", [x], [y])
        work = builder.finalize(cancel=token)
        status = await interrupted(rig, "graphFinalize", work, token.cancel, aioqnn.AbortedError)
        assert status == (6031 if rig.aborts else 0)
        await graphs.matmul(await backend.create_context())


@modes("blocking", "blocking-signals", "blocking-timeouts")
async def test_a_load_that_runs_out_of_time(rig):
    async with rig.open(0):
        rig.qnn.hold(LOAD)
        for doublings in range(12):  # on a busy machine a short one may end before the load starts
            with pytest.raises(aioqnn.TimedOutError):
                await rig.load(timeout=0.02 * 2**doublings)
            if rig.qnn.journal(LOAD):
                break
        if "signal" in rig.qnn.journal(LOAD)[0].arguments:
            await until(lambda: rig.qnn.journal(LOAD)[0].status in (5012, 5013))
        else:
            assert "signal" not in rig.qnn.handles()


async def test_closing_the_backend_fails_a_load_and_outwaits_it(rig):
    async def load():
        with pytest.raises(aioqnn.ClosedError):
            await rig.load()
        rig.qnn.resume()

    async with rig.open(0) as backend:
        rig.qnn.hang(LOAD)
        rig.tasks.start_soon(load)
        await rig.qnn.held(LOAD)
        await backend.aclose()
        assert rig.qnn.live() == {}
