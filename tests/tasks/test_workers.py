"""Worker threads: used again, bounded where they compute, and safe to ask for at any moment."""

import asyncio
import contextvars
import itertools
import os
import threading
import warnings
import weakref
from contextlib import suppress

import anyio
import pytest

import aioqnn
from aioqnn._tasks import threads, workers
from tests.conformance import until
from tests.conformance.controller import PATIENCE, block_until
from tests.contract.marks import every_loop
from tests.contract.rig import at_line, settle
from tests.support import needs
from tests.support.threads import end_idle


@pytest.fixture(autouse=True)
def _quiet():
    block_until(lambda: not threads.any_busy())
    end_idle()


async def occupy_computers(tasks):
    """Keeps every computing thread busy until its event is set."""
    events, begun = [threading.Event() for _ in range(threads.COMPUTE_LIMIT)], []
    for event in events:
        tasks.start_soon(workers.compute, lambda one: (begun.append(1), one.wait(PATIENCE)), event)
    await until(lambda: len(begun) == len(events))
    return events


@every_loop
async def test_work_in_turn_shares_threads():
    ways = workers.offload, workers.compute, workers.compute_to_end
    used = {await way(threading.get_native_id) for way in ways * 50}
    assert len(used) < 20  # one, but for work that ends before its caller waits


@needs.linux("/proc")
async def test_an_idle_thread_ends(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.001)
    thread = await workers.offload(threading.get_native_id)
    await until(lambda: not os.path.exists(f"/proc/self/task/{thread}"))


async def test_a_thread_that_has_logged_is_not_listed_after_its_end(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.001)
    thread = await workers.offload(threading.current_thread)  # as every log record does
    await until(lambda: thread not in threading.enumerate())


async def test_no_work_is_lost_to_a_thread_that_is_ending(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.00002)
    async with asyncio.timeout(PATIENCE):
        for number in range(1000):
            assert await (workers.offload, workers.compute)[number % 2](int, number) == number


@pytest.mark.parametrize("way", [workers.offload, workers.compute])
async def test_an_idle_thread_keeps_nothing_of_its_work(way, monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 10 * PATIENCE)
    argument = threading.Event()
    kept = weakref.ref(argument), weakref.ref(await way(lambda _: threading.Event(), argument))
    del argument
    await until(lambda: not any(ref() for ref in kept))


async def test_context_variables_do_not_pass_from_one_piece_of_work_to_the_next():
    variable, seen = contextvars.ContextVar("variable", default="clean"), []
    for count in 1, 2:
        workers.spawn(lambda: (seen.append(variable.get()), variable.set("used")))
        await until(lambda count=count: len(seen) == count and not threads.any_busy())
    assert seen == ["clean", "clean"]


async def test_a_thousand_computations_take_few_threads():
    used = await asyncio.gather(*(workers.compute(threading.get_native_id) for _ in range(1000)))
    assert len(set(used)) <= 2 * threads.COMPUTE_LIMIT


async def test_blocked_work_holds_up_nothing_else():
    release = threading.Event()
    hung = asyncio.gather(*(workers.offload(release.wait, PATIENCE) for _ in range(50)))
    await settle()
    assert (await workers.compute(int, "1"), await workers.offload(release.set)) == (1, None)
    assert all(await hung)


async def test_computations_go_by_priority_and_a_cancelled_one_never_runs():
    order = []
    async with anyio.create_task_group() as tasks:
        first, *others = await occupy_computers(tasks)
        calls = [
            asyncio.create_task(workers.compute(order.append, name, priority=priority))
            for name, priority in [("early", 0), ("cancelled", 0), ("late", 0), ("urgent", 1)]
        ]
        await settle()
        calls.pop(1).cancel()
        await settle()
        await workers.offload(first.set)
        await asyncio.gather(*calls)
        for event in others:
            event.set()
    assert order == ["urgent", "early", "late"]


@pytest.mark.parametrize("already", [False, True])
async def test_sleeping_work_is_woken_when_its_caller_gives_up(already):
    begun, go, woken, errors = threading.Event(), threading.Event(), threading.Event(), []

    def work():
        if already:
            begun.set()
            go.wait(PATIENCE)
        with workers.when_given_up(woken.set):
            begun.set()
            woken.wait(PATIENCE)
        with pytest.raises(aioqnn.AbortedError) as caught:
            workers.check_wanted()
        errors.append(caught.value)

    task = asyncio.create_task(workers.offload(work))
    await until(begun.is_set)
    task.cancel()
    await asyncio.wait([task])
    go.set()
    await until(lambda: errors and woken.is_set())


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("hand_over", [threads.start, threads.queue])
@pytest.mark.parametrize("intruder", ["interrupt", "finalizer"])
def test_a_hand_over_survives_an_intruder_at_every_line(hand_over, warm, intruder, monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.02)

    def intrude():
        intruded.set()
        if intruder == "interrupt":
            raise KeyboardInterrupt
        hand_over(ran.set)

    for line in itertools.count():
        intruded, ran, own = threading.Event(), threading.Event(), threading.Event()
        end_idle()
        if warm:
            threads.start(lambda: None)
            block_until(lambda: threads._idle)
        with suppress(KeyboardInterrupt), at_line(line, intrude):
            hand_over(own.set)
        if not intruded.is_set():
            break
        if intruder == "interrupt":
            hand_over(ran.set)
        else:
            assert own.wait(PATIENCE)
        assert ran.wait(PATIENCE)
        block_until(lambda: not threads.any_busy() and not threads._computing)
    assert line > 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_threads_of_its_own():
    async def both():
        async with asyncio.timeout(PATIENCE):
            return await workers.offload(int, "3") + await workers.compute(int, "4")

    asyncio.run(both())
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        status = 1
        try:
            status = asyncio.run(both())
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
