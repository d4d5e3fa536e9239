"""`timeout=` and a token's timeout. These wait for real time, but never depend on how long."""

import time

import pytest

import aioqnn
from tests.conformance import MODES, block_until, until

from .marks import every_loop, modes

TIMED_OUT = 6033
LIMITS = {
    "timeout": lambda seconds: {"timeout": seconds},
    "token": lambda seconds: {"cancel": aioqnn.CancelToken(timeout=seconds)},
    "parent": lambda seconds: {"cancel": aioqnn.CancelToken(timeout=seconds).child()},
}


async def time_out_while_running(rig, limit, *, hang=False):
    """Give the journal's entry for a call whose time ran out on the device."""
    (rig.qnn.hang if hang else rig.qnn.hold)("execute")
    for doublings in range(12):  # on a busy machine a short one may end before the call starts
        before, began, seconds = len(rig.qnn.executed()), time.monotonic(), 0.01 * 2**doublings
        call = await rig.start(1, **LIMITS[limit](seconds))
        await call.raises(aioqnn.TimedOutError)
        assert time.monotonic() - began >= seconds * 0.8  # uvloop's clock counts milliseconds
        await until(lambda: rig.backend.statistics().running == rig.qnn.gauge("executions"))
        if len(rig.qnn.executed()) > before:
            return rig.qnn.journal("execute")[-1]
    raise AssertionError("no call ever started")


@every_loop
@pytest.mark.parametrize("max_pending", [1, 8], ids=["waiting for room", "queued"])
async def test_time_spent_waiting_counts(rig, max_pending):
    async with rig.open(lanes=1, max_pending=max_pending) as backend:
        first, second = await rig.running(1), await rig.start(2)
        for call in [await rig.start(3, **limit(0.005)) for limit in LIMITS.values()]:
            await call.raises(aioqnn.TimedOutError)
        first.release()
        await second.succeeds()
        assert (backend.statistics().timed_out, backend.statistics().cancelled) == (3, 0)
    assert rig.qnn.executed() == [1, 2]


async def test_a_call_past_its_deadline_is_dropped_even_while_the_loop_is_busy(rig):
    async with rig.open(lanes=1):
        first = await rig.running(1)
        late, last = await rig.start(2, timeout=0.03), await rig.start(3)
        time.sleep(0.031)  # so that the loop's timer has no chance to fire
        first.release()
        block_until(lambda: 3 in rig.qnn.executed())
        await late.raises(aioqnn.TimedOutError)
        await last.succeeds()
    assert rig.qnn.executed() == [1, 3]


@pytest.mark.parametrize("timeout", [0, -1])
async def test_a_deadline_in_the_past_never_reaches_the_device(rig, timeout):
    async with rig.open():
        with pytest.raises(aioqnn.TimedOutError):
            await rig.model.works(timeout=timeout)
    assert rig.qnn.executed() == []


@modes("blocking-signals")
@pytest.mark.parametrize("timeout", [1e9, 1e30, float("inf")])
async def test_a_deadline_may_be_as_far_as_one_likes(rig, timeout):
    async with rig.open():
        await rig.model.works(timeout=timeout)
        await rig.model.works(cancel=aioqnn.CancelToken(timeout=timeout))


@modes("blocking-signals", "blocking-timeouts", "async-signals")
async def test_a_call_with_only_a_deadline_is_stopped_by_a_timeout_signal(rig):
    async with rig.open():
        entry = await time_out_while_running(rig, "timeout")
        await rig.idle()
        assert entry.arguments["timeout"] > 0
        assert rig.statuses(1)[-1] == TIMED_OUT
        assert rig.qnn.journal("signalTrigger") == []


@modes("blocking-signals", "blocking-timeouts", "async-signals")
@pytest.mark.parametrize("limit", ["token", "parent"])
async def test_a_tokens_deadline_stops_the_running_call(rig, limit):
    async with rig.open():
        await time_out_while_running(rig, limit)
        await rig.idle()
        assert rig.statuses(1)[-1] != 0


@modes("blocking-signals", "blocking-timeouts")
async def test_the_timeout_signal_gets_only_the_time_that_is_left(rig):
    async with rig.open(lanes=1):
        first, second = await rig.running(1), await rig.start(2, timeout=100)
        time.sleep(0.02)
        first.release()
        await second.succeeds()
    assert 50e6 < rig.qnn.journal("execute")[1].arguments["timeout"] <= 99.981e6


@every_loop
@modes(*MODES, "blocking-timeouts")
async def test_a_hung_backend_never_stops_a_timeout(rig):
    async with rig.open(lanes=1):
        await time_out_while_running(rig, "timeout", hang=True)
        for limit in LIMITS.values():
            await (await rig.start(2, **limit(0.002))).raises(aioqnn.TimedOutError)
        rig.qnn.resume()
        await rig.model.works()


@modes("async-signals")
async def test_a_call_that_another_ones_timeout_sweeps_away_is_submitted_again(rig):
    async with rig.open():
        for options in ({}, {"timeout": 600}):
            bystander = await rig.running(1, **options)
            bystander.release(TIMED_OUT)
            await bystander.succeeds()
