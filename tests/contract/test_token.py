"""`CancelToken`."""

import gc
import itertools
import signal
import sys
import threading
import tracemalloc
import weakref

import anyio
import pytest

import aioqnn
from aioqnn import CancelToken
from aioqnn._dispatch import history
from tests.conformance import block_until
from tests.support import needs

from .marks import every_loop, modes
from .rig import at_line, inputs, settle


def test_the_first_reason_counts_and_flows_down_only():
    parent = CancelToken()
    first, second = parent.child(), parent.child()
    grandchild = second.child()
    first.cancel("first")
    assert (parent.cancelled, second.cancelled, first.cancelled) == (False, False, True)
    parent.cancel("all")
    parent.cancel("again")
    assert [each.reason for each in (first, grandchild, parent.child())] == ["first", "all", "all"]


def test_a_timeout_counts_from_creation_and_needs_no_loop():
    token = CancelToken(timeout=0.002)
    block_until(lambda: token.child(timeout=600).cancelled)
    assert not CancelToken(timeout=600).cancelled


@pytest.mark.parametrize("timeout", ["1", float("nan"), True])
def test_a_timeout_is_a_number(timeout):
    with pytest.raises(aioqnn.InputError, match="seconds"):
        CancelToken(timeout)


def test_a_parent_holds_no_child_and_a_child_needs_no_parent_kept():
    root = CancelToken()
    dropped, leaf = weakref.ref(root.child()), root.child().child()
    gc.collect()
    root.cancel()
    assert (dropped(), leaf.cancelled) == (None, True)


def test_a_long_line_of_children():
    root = leaf = CancelToken()
    for _ in range(5000):
        leaf = leaf.child()
    root.cancel()
    assert leaf.cancelled


@every_loop
async def test_wait_returns_on_a_cancel_from_another_thread_or_on_a_timeout():
    token = CancelToken()
    async with anyio.create_task_group() as group:
        group.start_soon(token.wait)
        group.start_soon(token.child().wait)
        await settle()
        threading.Thread(target=token.cancel).start()
    await token.wait()
    timed = CancelToken(timeout=0.002)
    await timed.wait()
    assert timed.cancelled


@every_loop
async def test_one_token_cancels_its_calls_from_another_thread_and_no_others(rig):
    token = CancelToken()
    async with rig.open(lanes=1, max_pending=4):
        calls = [await rig.running(1, cancel=token)]
        calls += [await rig.start(tag, cancel=token.child()) for tag in range(2, 8)]
        other = await rig.start(8, cancel=CancelToken())
        threading.Thread(target=token.cancel, args=["shutting down"]).start()
        for call in calls:
            assert "shutting down" in str(await call.raises(aioqnn.AbortedError))
        rig.qnn.resume()
        await other.succeeds()
    assert rig.qnn.executed() == [1, 8]


@modes("blocking-signals", "async-signals")
async def test_a_cancel_reaches_the_device_while_the_loop_is_busy(rig):
    token = CancelToken()
    async with rig.open(lanes=1):
        calls = [await rig.running(1, cancel=token), await rig.start(2, cancel=token)]
        last = await rig.start(3)
        threading.Thread(target=token.cancel).start()
        block_until(lambda: rig.statuses(3) == [0])
        for call in calls:
            await call.raises(aioqnn.AbortedError)
        await last.succeeds()
    assert rig.qnn.executed() == [1, 3]


@modes("blocking-signals")
@needs.linux("SIGUSR1")
async def test_a_signal_handler_may_cancel(rig):
    token = CancelToken()
    previous = signal.signal(signal.SIGUSR1, lambda *_: token.cancel("interrupted"))
    try:
        async with rig.open():
            call = await rig.running(1, cancel=token)
            signal.raise_signal(signal.SIGUSR1)
            await call.raises(aioqnn.AbortedError)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@modes("blocking-signals")
@pytest.mark.parametrize("covered", [True, False], ids=["that call", "a queued call"])
async def test_a_cancel_may_come_at_any_line_of_a_submission(rig, covered):
    async with rig.open(2) as backend:
        await rig.running(1, 0)
        await rig.models[1].works()
        for line in itertools.count():
            token = CancelToken()
            queued = await rig.start(2, 0, cancel=token)
            with at_line(line, token.cancel):
                new = await rig.start(3, 0 if covered else 1, cancel=token if covered else None)
            reached = token.cancelled
            token.cancel()
            await queued.raises(aioqnn.AbortedError)
            await (new.raises(aioqnn.AbortedError) if covered else new.succeeds())
            assert backend.statistics().waiting == 0
            if not reached:
                break
        assert line > 20


@modes("async-signals")
async def test_a_long_lived_token_keeps_nothing_of_its_calls(rig, monkeypatch):
    async def cover(count):
        for _ in range(count):
            await rig.model.graph.execute(x, cancel=token)
            await rig.model.graph.execute(x, cancel=token.child())

    token, x = CancelToken(timeout=3600), inputs(1)
    monkeypatch.setattr(history, "KEPT_CALLS", 2)  # so that the timeline's own bounds are reached
    monkeypatch.setattr(history, "_KEPT_PERIODS", 8)
    async with rig.open():
        rig.qnn.set(journaling=False)
        await cover(10)
        signals = rig.qnn.handles()["signal"]
        tracemalloc.start()
        await cover(200)
        gc.collect()
        # The interpreter keeps the names of attributes that it has looked up.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        package = tracemalloc.Filter(True, f"{aioqnn.__path__[0]}/*")
        kept = tracemalloc.take_snapshot().filter_traces([package]).traces
        tracemalloc.stop()
        assert len(kept) < 100
        assert rig.qnn.handles()["signal"] == signals
