"""Callers cannot tell how the backend executes."""

import asyncio
import contextvars
import ctypes
import sys
import time

import anyio
import pytest

import aioqnn
from tests.conformance import MODES, Conformance, until
from tests.support import needs

from .marks import every_loop, modes
from .rig import Model


@every_loop
async def test_each_concurrent_call_gets_its_own_result_and_profile(rig):
    async with rig.open(3):
        levels = ("off", "basic", "detailed", "off")
        calls = [await rig.start(tag, tag % 3, profile=levels[tag % 4]) for tag in range(32)]
        for call in calls:
            profile, level = (await call.succeeds()).profile, levels[call.tag % 4]
            assert (profile is None) == (level == "off")
            assert bool(profile and profile.ops) == (level == "detailed")
    assert sorted(rig.qnn.executed()) == list(range(32))
    native = {entry.function for entry in rig.qnn.journal("graphExecute", "graphExecuteAsync")}
    assert native == {"graphExecuteAsync" if rig.asynchronous else "graphExecute"}


@every_loop
async def test_calls_may_finish_out_of_order(rig):
    async with rig.open(2):
        first, second = await rig.running(1, 0), await rig.running(2, 1)
        second.release()
        await second.succeeds()
        assert not first.done
        first.release()
        await first.succeeds()


@modes("async", "async-signals")
async def test_a_callback_may_come_before_execute_async_returns(rig):
    rig.qnn.set(early=True)
    async with rig.open(2):
        for call in [await rig.start(tag, tag % 2, profile="detailed") for tag in range(16)]:
            assert (await call.succeeds()).profile.ops


@modes("async", "async-signals")
async def test_a_full_queue_in_the_backend_blocks_a_lane_and_not_the_loop(rig):
    rig.qnn.set(depth=1)
    async with rig.open():
        first, second = await rig.running(1), await rig.start(2)
        await until(lambda: rig.qnn.gauge("blocked"))
        first.release()
        await first.succeeds()
        await second.succeeds()


@pytest.mark.parametrize("point", ["execute:start", "execute"])
async def test_a_failure_reaches_its_own_caller_only(rig, point):
    async with rig.open(lanes=1) as backend:
        doomed, next_one = await rig.running(1, at=point), await rig.start(2)
        doomed.release(1100)
        error = await doomed.raises(aioqnn.ExecutionError)
        assert error.code == 1100
        assert "GENERAL" in str(error)
        await next_one.succeeds()
        assert (backend.statistics().failed, backend.statistics().completed) == (1, 1)


@pytest.mark.parametrize("dispatcher", ["c"], indirect=True)
@needs.linux("usleep")
async def test_the_c_core_drains_its_queue_while_python_holds_the_gil(rig):
    # Calls through PyDLL keep the GIL, and nothing takes it before the switch interval is up.
    qnn, pause = Conformance(rig.qnn.path, ctypes.PyDLL), ctypes.PyDLL(None).usleep
    async with rig.open(lanes=1):
        calls = [await rig.running(0), *[await rig.start(i, profile="basic") for i in range(1, 9)]]
        interval, deadline = sys.getswitchinterval(), time.monotonic() + 20
        sys.setswitchinterval(60)
        try:
            qnn.resume()
            while [entry.status for entry in qnn.journal("execute")] != [0] * 9:
                assert time.monotonic() < deadline
                pause(1000)
        finally:
            sys.setswitchinterval(interval)
        for call in calls:
            await call.succeeds()


@modes(*MODES, "blocking-timeouts")
async def test_capabilities_say_what_really_works(rig, mode):
    async with rig.open(0) as backend:
        found = backend.capabilities
    assert (found.execute_async, found.abort) == (rig.asynchronous, rig.aborts)
    assert (found.timeout, found.abort_load) == ("-" in mode, rig.aborts)


@modes("blocking-signals")
@pytest.mark.parametrize("lie", ["cannot make signals", "execute takes none"])
async def test_signals_are_not_trusted_on_a_claim_alone(rig, lie):
    if lie == "cannot make signals":  # as on x86
        rig.qnn.set(abort_signals=False, timeout_signals=False)
    else:  # as on Windows
        rig.qnn.claim(308, value=False)
    async with rig.open() as backend:
        await rig.model.works(timeout=600)
        assert (backend.capabilities.abort, backend.capabilities.timeout) == (False, False)


@modes("blocking")
async def test_execute_async_is_not_called_unless_advertised(rig):
    rig.qnn.set(execute_async=2)  # as the CPU backend: it accepts and never calls back
    async with rig.open():
        await rig.model.works()


@modes("async")
async def test_an_advertised_execute_async_that_refuses_is_given_up(rig):
    rig.qnn.set(execute_async=0)
    async with rig.open():
        for call in [await rig.start(tag) for tag in range(4)]:
            await call.succeeds()
        assert not rig.backend.capabilities.execute_async


@modes("blocking-signals", "async-signals")
async def test_advertised_signals_that_calls_refuse_are_given_up(rig):
    rig.qnn.set(refuse_signals=True)
    async with rig.open():
        await rig.model.works(timeout=60)
        await rig.model.works(cancel=aioqnn.CancelToken())
        assert (rig.backend.capabilities.abort, rig.backend.capabilities.timeout) == (False, False)


@modes("blocking")
@every_loop
async def test_a_caller_that_never_rests_stays_itself_and_lets_others_run(rig):
    async def count():
        while True:
            await anyio.lowlevel.checkpoint()
            turns.append(None)

    turns, request = [], contextvars.ContextVar("request")
    async with rig.open(), anyio.create_task_group() as tasks:
        tasks.start_soon(count)
        task = anyio.get_current_task().id
        for tag in range(50):
            request.set(tag)
            await rig.model.works(tag)
            assert (request.get(), anyio.get_current_task().id) == (tag, task)
        assert len(turns) >= 40
        tasks.cancel_scope.cancel()


@modes("blocking")
def test_a_caller_that_exits_as_it_resumes_leaves_the_backend_working(rig):
    async def leave():
        await model.works(1)
        raise SystemExit(3)

    with asyncio.Runner() as runner:
        backend = runner.run(aioqnn.Backend(rig.qnn.path).__aenter__())
        model = Model(runner.run(backend.load(rig.sources[0].binary)), rig.sources[0])
        with pytest.raises(SystemExit):
            runner.run(leave())
        runner.run(model.works(2, timeout=10))
        runner.run(backend.aclose())
