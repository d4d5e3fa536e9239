"""After an NPU restart calls run in their old order, whichever of them is back first."""

import itertools
from contextlib import suppress

import anyio
import pytest

from aioqnn._runtime.engine import Engine
from tests.conformance import RESTART, until
from tests.conformance.controller import PATIENCE

from .marks import every_loop, modes
from .rig import at_line


class Straggler:
    """Keeps the first call that waits for a recovery from coming back, until `go` is set."""

    def __init__(self, monkeypatch):
        self.go, self.is_late = anyio.Event(), False
        recover, callers = Engine.recover, []

        async def recover_slowly(engine):
            first = not callers
            callers.append(engine)
            await recover(engine)
            if first:
                self.is_late = True
                await self.go.wait()

        monkeypatch.setattr(Engine, "recover", recover_slowly)


async def restart_under_five_calls(rig, straggler):
    """Call 1 is the straggler. The others are queued again, and a sixth has come since."""
    calls = [await rig.running(1), await rig.start(2, 1, priority="low")]
    calls += [await rig.start(tag, tag % 2) for tag in (3, 4, 5)]
    rig.qnn.restart()
    await until(lambda: straggler.is_late)
    calls.append(await rig.start(6))
    await rig.load()  # native calls go on meanwhile, and a lane has had time to start a job
    return calls


@modes("async-signals")
@every_loop
async def test_no_call_overtakes_one_that_is_slow_to_come_back(rig, monkeypatch):
    straggler = Straggler(monkeypatch)
    async with rig.open(2, lanes=1):
        calls = await restart_under_five_calls(rig, straggler)
        straggler.go.set()
        for call in calls:
            await call.succeeds()
    assert rig.qnn.executed() == [1, 1, 3, 4, 5, 6, 2]


@modes("blocking")
@pytest.mark.parametrize("then", ["nothing", "another restart"])
async def test_the_others_go_on_when_that_call_is_cancelled(rig, monkeypatch, then):
    straggler = Straggler(monkeypatch)
    async with rig.open(2, lanes=1) as backend:
        first, *others = await restart_under_five_calls(rig, straggler)
        if then == "another restart":
            rig.qnn.fail("contextCreateFromBinary", RESTART)
            await rig.load()
            assert backend.statistics().restarts == 2
        first.cancel()
        await first.is_cancelled()
        for call in others:
            await call.succeeds()
    assert rig.qnn.executed() == [1, 3, 4, 5, 6, 2]


def interrupt_once(monkeypatch, owner, method):
    original = getattr(owner, method)

    def interrupted(*_):
        monkeypatch.setattr(owner, method, original)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, method, interrupted)


@modes("blocking")
@pytest.mark.parametrize("step", ["restart_barrier.forget", "dispatcher.end"])
async def test_an_interrupt_as_a_failed_call_ends_leaves_nothing_to_wait_for(
    rig, monkeypatch, step
):
    async with rig.open(max_pending=1) as backend:
        owner, method = step.split(".")
        interrupt_once(monkeypatch, getattr(backend._engine, owner), method)
        rig.qnn.fail("execute", 1002)
        with pytest.raises(KeyboardInterrupt):
            await rig.model.works()
        rig.qnn.restart()
        await rig.model.works(timeout=PATIENCE)


@modes("blocking")
async def test_an_interrupt_at_each_line_of_letting_the_queue_go(rig):
    def interrupt():
        raise KeyboardInterrupt

    async with rig.open() as backend:
        engine = backend._engine
        for line in itertools.count():
            engine.restart_barrier.hold(engine.dispatcher.core, 0)
            with suppress(KeyboardInterrupt), at_line(line, interrupt):
                engine.restart_barrier.forget(None)
                break
            await rig.model.works(timeout=PATIENCE)
    assert line >= 5
