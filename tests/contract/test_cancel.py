"""Cancelling a call in each state that it goes through, in each way."""

import pytest

import aioqnn
from tests.conformance import block_until, until

from .marks import every_loop, modes
from .rig import settle, ways_to_cancel

ABORTED, IDLE = 6031, 9001


@every_loop
@pytest.mark.parametrize("max_pending", [1, 8], ids=["waiting for room", "queued"])
async def test_a_waiting_call_never_reaches_the_device(rig, max_pending):
    async with rig.open(lanes=1, max_pending=max_pending) as backend:
        for how in ways_to_cancel():
            first = await rig.running(1)
            ahead, victim, behind = [await rig.start(tag, how=how) for tag in (2, 3, 4)]
            victim.cancel()
            await victim.is_cancelled()
            first.release()
            for call in (first, ahead, behind):
                await call.succeeds()
        assert backend.statistics().cancelled == len(ways_to_cancel())
    assert rig.qnn.executed() == [1, 2, 4] * len(ways_to_cancel())


@every_loop
async def test_a_call_cancelled_as_it_is_given_room_passes_the_room_on(rig):
    async with rig.open(lanes=1, max_pending=1):
        for how in ways_to_cancel():
            for turns in range(4):
                first = await rig.running(1)
                waiting = [await rig.start(tag, how=how) for tag in (2, 3, 4, 5)]
                first.release()
                block_until(lambda: not rig.qnn.gauge("executions"))
                await settle(turns)
                for call in waiting[:3]:
                    if not call.done:
                        call.cancel()
                await waiting[3].succeeds()


@every_loop
async def test_about_to_start(rig):
    async with rig.open(lanes=1):
        for tag, how in enumerate(ways_to_cancel()):
            call = await rig.running(tag, at="execute:start", how=how)
            before = len(rig.qnn.journal("signalTrigger"))
            call.cancel()
            await call.is_cancelled()
            if rig.aborts:  # the trigger finds the signal idle, and has to try again
                await until(lambda n=before: len(rig.qnn.journal("signalTrigger")) > n + 1)
                assert rig.qnn.journal("signalTrigger")[before].status == IDLE
                rig.qnn.hold("execute", 1)
            call.release()
            await rig.idle()
            assert rig.statuses(tag) == [ABORTED if rig.aborts else 0]


@every_loop
async def test_running(rig):
    async with rig.open(lanes=1):
        for tag, how in enumerate(ways_to_cancel()):
            call, behind = await rig.running(tag, how=how), await rig.start(9)
            call.cancel()
            await call.is_cancelled()
            if not rig.aborts:  # it runs on, and the caller did not wait for it
                assert rig.statuses(tag) == [None]
                call.release()
            await behind.succeeds()
            assert rig.statuses(tag) == [ABORTED if rig.aborts else 0]


@every_loop
async def test_computed_but_not_yet_reported(rig):
    async with rig.open(lanes=1):
        for tag, how in enumerate(ways_to_cancel()):
            call, behind = await rig.running(tag, at="execute:end", how=how), await rig.start(9)
            call.cancel()
            await call.is_cancelled()
            call.release()
            await behind.succeeds()
        assert set(rig.statuses(9)) == {0}


@every_loop
async def test_finished_but_not_yet_delivered(rig):
    async with rig.open(lanes=1) as backend:
        for tag, how in enumerate(ways_to_cancel()):
            call = await rig.running(tag, how=how)
            rig.qnn.hold("execute", 1)
            behind = await rig.start(9)
            call.release()
            block_until(lambda: [held.tag for held in rig.qnn.holding()] == [9])
            call.cancel()  # the loop has not run since the call finished
            await until(lambda call=call: call.done)
            if isinstance(call.outcome, aioqnn.Outputs):  # the two raced, and either may win
                await call.succeeds()
            else:
                await call.is_cancelled()
            rig.qnn.resume()
            await behind.succeeds()
        counts = backend.statistics()
        assert counts.completed + counts.cancelled == 2 * len(ways_to_cancel())
    assert rig.qnn.journal("signalTrigger") == []


@every_loop
async def test_twice_over(rig):
    async with rig.open(lanes=1) as backend:
        for tag, how in enumerate(set(ways_to_cancel()) - {"token"}):
            token = aioqnn.CancelToken()
            call = await rig.running(tag, hang=True, how=how, cancel=token)
            call.cancel()
            token.cancel()
            token.cancel()
            call.cancel()
            await until(lambda call=call: call.done)
            assert not isinstance(call.outcome, aioqnn.Outputs)
            call.release()
            await rig.idle()
            assert backend.statistics().cancelled == tag + 1
        await rig.model.works()


async def test_a_token_that_is_already_cancelled_stops_the_call_at_the_door(rig):
    token = aioqnn.CancelToken()
    token.cancel("the user left")
    async with rig.open():
        with pytest.raises(aioqnn.AbortedError, match="the user left"):
            await rig.model.works(cancel=token)
    assert rig.qnn.executed() == []


@modes("blocking-signals", "async-signals")
async def test_a_late_trigger_hits_no_other_call(rig):
    async with rig.open(lanes=1):
        call = await rig.running(1, how="token")
        rig.qnn.hold("signalTrigger", 1)
        call.cancel()
        [trigger] = await rig.qnn.held("signalTrigger")
        call.release()
        await call.is_cancelled()
        for tag in range(2, 10):
            await rig.model.works(tag, cancel=aioqnn.CancelToken())
        last = await rig.running(10, how="token")
        trigger.release()
        await until(lambda: not rig.qnn.gauge("triggering"))
        last.release()
        await last.succeeds()
    assert rig.qnn.executed() == list(range(1, 11))


@modes("blocking-signals", "async-signals")
async def test_a_trigger_that_blocks_delays_no_other_abort(rig):
    async with rig.open(2):
        deaf, other = await rig.running(1, 0, hang=True), await rig.running(2, 1)
        deaf.cancel()
        await until(lambda: rig.qnn.gauge("triggering"))
        other.cancel()
        await until(lambda: rig.statuses(2) == [ABORTED])
        await rig.models[1].works()


@modes("blocking-signals", "async-signals")
async def test_a_trigger_that_fails_costs_no_lane(rig):
    rig.qnn.fail("signalTrigger", 1003, count=100)
    async with rig.open(lanes=1):
        for tag in range(8):
            call = await rig.running(tag)
            call.cancel()
            await call.is_cancelled()
            await until(lambda tag=tag: len(rig.qnn.journal("signalTrigger")) > tag)
            call.release()
        await rig.model.works()


@modes("async-signals")
@pytest.mark.parametrize("misses", [False, True], ids=["hits", "misses the running call"])
async def test_calls_that_an_abort_sweeps_away_are_submitted_again(rig, misses):
    rig.qnn.set(width=1)
    async with rig.open(lanes=3):
        victim = await rig.running(1, hang=misses)
        bystanders = [await rig.start(2), await rig.start(3, timeout=600)]
        await until(lambda: rig.qnn.gauge("queued") == 2)
        victim.cancel()
        await victim.is_cancelled()
        await until(lambda: ABORTED in rig.statuses(2) and ABORTED in rig.statuses(3))
        victim.release()
        for call in bystanders:
            await call.succeeds()
    assert rig.statuses(1) == [0 if misses else ABORTED]


@modes("async-signals")
async def test_no_number_of_cancelled_neighbours_fails_a_call(rig):
    rig.qnn.set(width=1)
    async with rig.open(lanes=3) as backend:
        first, bystander = await rig.running(1), await rig.start(2)
        while not bystander.done and rig.statuses(2).count(ABORTED) < 220:
            for _ in range(55):  # reading the journal costs more than a round does
                victim = await rig.start(3)
                await until(lambda: rig.qnn.gauge("queued") == 2 or bystander.done)
                victim.cancel()
                await victim.is_cancelled()
                await until(
                    lambda: backend.statistics().running < 3 and not rig.qnn.gauge("triggering")
                )
        first.release()
        await bystander.succeeds()


async def test_a_backend_that_aborts_everything_gives_an_error_and_no_endless_loop(rig):
    async with rig.open():
        rig.qnn.set(journaling=False)
        rig.qnn.fail("execute", ABORTED, count=-1)
        call = await rig.start(1)
        await until(lambda: call.done)
        assert call.outcome.code == ABORTED
