"""Closing a context or a backend under its calls."""

import asyncio
import warnings

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn._runtime import closing
from tests.conformance import until

from .marks import every_loop, modes
from .rig import inputs, on_asyncio, settle

WHAT = pytest.mark.parametrize("what", ["context", "backend"])


def closable(rig, what):
    return rig.backend if what == "backend" else rig.model.context


def start_closing(rig, what):
    """Gives an event that is set when `aclose` has returned."""

    async def close():
        await closable(rig, what).aclose()
        closed.set()

    closed = anyio.Event()
    rig.tasks.start_soon(close)
    return closed


@every_loop
@WHAT
async def test_closing_fails_every_unfinished_call_and_stops_or_outwaits_the_running(rig, what):
    async with rig.open(lanes=1, max_pending=2):
        calls = [await rig.running(1), await rig.start(2), await rig.start(3)]
        closed = start_closing(rig, what)
        for call in calls:
            await call.raises(aioqnn.ClosedError)
        if not rig.aborts:
            await settle()
            assert not closed.is_set()
            calls[0].release()
        await closed.wait()
        assert "context" not in rig.qnn.live()
    assert rig.qnn.executed() == [1]


async def test_closing_one_context_neither_waits_for_another_nor_fails_it(rig):
    async with rig.open(2):
        running, queued = await rig.running(1, 1), await rig.start(2, 1)
        await rig.models[0].context.aclose()
        running.release()
        await running.succeeds()
        await queued.succeeds()


@WHAT
async def test_a_second_close_returns_only_when_the_first_is_through(rig, what):
    async with rig.open():
        rig.qnn.hold("contextFree")
        closers = [start_closing(rig, what), start_closing(rig, what)]
        await rig.qnn.held("contextFree")
        await settle()
        assert not any(closed.is_set() for closed in closers)
        rig.qnn.resume()
        for closed in closers:
            await closed.wait()
        await closable(rig, what).aclose()
    await rig.model.context.aclose()
    assert len(rig.qnn.journal("contextFree")) == 1


async def test_a_backend_may_close_while_one_of_its_contexts_is_closing(rig):
    async with rig.open():
        rig.qnn.hold("contextFree")
        start_closing(rig, "context")
        await rig.qnn.held("contextFree")
        closed = start_closing(rig, "backend")
        await settle()
        rig.qnn.resume()
        await closed.wait()


@every_loop
@modes("blocking", "async-signals")
@WHAT
async def test_closing_survives_cancellation(rig, what):
    async def close():
        with scope:
            tasks.append(on_asyncio() and asyncio.current_task())
            await closable(rig, what).aclose()

    async with rig.open():
        call, scope, tasks = await rig.running(1, hang=True), anyio.CancelScope(), []
        scope.cancel()
        async with anyio.create_task_group() as group:
            group.start_soon(close)
            await call.raises(aioqnn.ClosedError)
            for _ in range(2 if on_asyncio() else 0):
                tasks[0].cancel()
                await settle()
            call.release()
        assert "context" not in rig.qnn.live()
        assert what == "context" or rig.qnn.live() == {}


async def test_use_after_close_never_reaches_a_newer_context(rig):
    async with rig.open() as backend:
        await rig.model.context.aclose()
        newer = await rig.load(1)
        with pytest.raises(aioqnn.ClosedError):
            await rig.model.works()
        await rig.model.context.aclose()
        await newer.works()
    for use in (newer.works, rig.load, backend.create_context, newer.context.to_bytes):
        with pytest.raises(aioqnn.ClosedError):
            await use()
    with pytest.raises(aioqnn.ClosedError):
        async with newer.graph.stream([inputs(1)]) as results:
            await anext(results)
    assert backend.statistics().completed == 1


@modes("blocking-signals", "async-signals")
@WHAT
async def test_nothing_is_freed_under_a_trigger_that_is_still_on_its_way(rig, what):
    async with rig.open():
        call = await rig.running(1)
        rig.qnn.hold("signalTrigger")
        closed = start_closing(rig, what)
        await rig.qnn.held("signalTrigger")
        call.release()
        await until(lambda: not rig.backend.statistics().running)
        await settle()
        rig.qnn.resume()
        await closed.wait()


@WHAT
async def test_what_hangs_past_the_grace_period_is_freed_only_when_it_lets_go(
    rig, what, monkeypatch
):
    async with rig.open():
        out = {"y": np.zeros((8, 8), np.float32)} if what == "backend" else None
        call = await rig.running(1, hang=True, out=out)
        with monkeypatch.context() as patch, pytest.warns(Warning, match="has not let go"):
            patch.setattr(closing, "GRACE", 0.02)
            await closable(rig, what).aclose()
        await call.raises(aioqnn.ClosedError)
        assert rig.qnn.journal("contextFree", "backendFree") == []
        call.release()
        await until(lambda: "context" not in rig.qnn.live())
    await until(lambda: not rig.qnn.live())


@modes("blocking-signals")
@pytest.mark.parametrize("point", ["contextCreateFromBinary", "contextFree", "backendFree"])
async def test_a_hang_outside_execute_does_not_stop_a_close_either(rig, point, monkeypatch):
    async with rig.open() as backend:
        rig.qnn.hang(point)
        if point == "contextCreateFromBinary":
            with anyio.CancelScope() as scope:
                async with anyio.create_task_group() as group:
                    group.start_soon(rig.load)
                    await rig.qnn.held(point)
                    scope.cancel()
        monkeypatch.setattr(closing, "GRACE", 0.02)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            await backend.aclose()
        assert "has not let go" in str(caught[0].message)
    await until(lambda: not rig.qnn.live())
