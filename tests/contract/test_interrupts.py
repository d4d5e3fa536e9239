"""A signal handler may raise at any moment, and the program may then go on or end."""

import asyncio
import itertools
import subprocess
import sys
from contextlib import contextmanager, suppress

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn._dispatch.dispatcher import Dispatcher
from aioqnn._tasks.loops import current_loop
from tests.conformance.controller import PATIENCE
from tests.support import needs

from .exits import is_the_signals
from .marks import modes

LOOPS = pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])


class Interrupter:
    """Raises KeyboardInterrupt at each line in turn that aioqnn runs inside a method."""

    def __init__(self, method):
        self._code, self._seen = getattr(Dispatcher, method).__code__, set()
        self.raised = 0
        self.is_spent = False

    def _is_inside(self, frame):
        return frame is not None and (frame.f_code is self._code or self._is_inside(frame.f_back))

    def _called(self, frame, event, _):
        ours = frame.f_code.co_filename.startswith(aioqnn.__path__[0])
        return self._line if ours and self._is_inside(frame) else None

    def _line(self, frame, event, _):
        place = frame.f_code, frame.f_lineno, frame.f_back.f_code
        if event == "line" and place not in self._seen:
            self._seen.add(place)
            self.raised += 1
            raise KeyboardInterrupt  # which also ends the tracing
        return self._line

    @contextmanager
    def once(self):
        before, previous = self.raised, sys.gettrace()
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(previous)
        self.is_spent = self.raised == before


def run_on(loop, main):
    """Run `main`, going on after each interrupt. Trio cannot, and must end its run instead."""
    if loop == "trio":
        try:
            return pytest.importorskip("trio").run(main)
        except BaseException as error:
            if not is_the_signals(error):
                raise
            return None
    with asyncio.Runner(loop_factory=pytest.importorskip(loop).new_event_loop) as runner:
        task = runner.get_loop().create_task(main())
        while not task.done():
            with suppress(KeyboardInterrupt):
                runner.get_loop().run_until_complete(task)
        return task.result()


async def calls(model, **options):
    """Three at once, so that an interrupt of one has others to harm."""

    async def call(tag):
        with suppress(KeyboardInterrupt):
            await model.works(tag, out=np.empty((8, 8), np.float32), **options)

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for tag in range(3):
                tasks.start_soon(call, tag)


@LOOPS
@modes("async-signals")
@pytest.mark.parametrize("method", ["submit", "deliver", "end"])
@pytest.mark.repeats(loop="uvloop")
def test_an_interrupt_at_each_line_harms_no_other_call(rig, method, loop):
    interrupter = Interrupter(method)

    async def main():
        async with rig.open(max_pending=2) as backend:
            dispatcher = backend._engine.dispatcher
            while not interrupter.is_spent:
                with interrupter.once():
                    await calls(rig.model, profile="basic")
                await calls(rig.model)
                assert not dispatcher.calls and not dispatcher._in_flight
                assert (backend.statistics().waiting, backend.statistics().running) == (0, 0)

    while not interrupter.is_spent:
        run_on(loop, main)
    assert interrupter.raised >= 8


@LOOPS
@modes("async-signals")
def test_an_interrupt_at_each_line_of_cancel_leaves_no_slot_pinned(rig, loop):
    interrupter = Interrupter("cancel")

    async def main():
        async with rig.open(lanes=1):
            while not interrupter.is_spent:
                running = await rig.running(1, how="token")
                for call in (await rig.start(2, how="token"), running):
                    with suppress(KeyboardInterrupt), interrupter.once():
                        call.cancel()
                    if not interrupter.is_spent:
                        break
                rig.qnn.resume()
                await rig.model.works()

    run_on(loop, main)
    assert interrupter.raised >= 3


@LOOPS
@modes("blocking")
def test_an_interrupt_at_each_line_of_close_lets_every_caller_go(rig, loop):
    interrupter = Interrupter("close")

    async def main():
        with interrupter.once():
            async with rig.open(lanes=1):
                out = np.empty((8, 8), np.float32)
                started = [await rig.running(1, out=out), await rig.start(2)]
            for call in started:
                await call._end()

    while not interrupter.is_spent:
        run_on(loop, main)
    assert interrupter.raised >= 5


async def test_a_handler_may_cancel_a_task_at_any_line_of_its_wake_up():
    for line in itertools.count():
        waiter, lines = current_loop().waiter(), itertools.count()

        def trace(frame, event, _, waiter=waiter, line=line, lines=lines):
            if event == "line" and next(lines) == line:
                waiter.cancel()
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            waiter.wake()
        finally:
            sys.settrace(previous)
        if not waiter.cancelled():
            break
    assert line >= 3


async def test_a_task_whose_wake_up_asyncio_lost_can_be_cancelled(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    async def sleep():
        await waiter

    waiter = current_loop().waiter()
    task = asyncio.create_task(sleep())
    await asyncio.sleep(0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(asyncio.get_running_loop(), "call_soon", interrupted)
        waiter.wake()
    task.cancel()
    await asyncio.wait([task], timeout=PATIENCE)
    assert task.cancelled()


@needs.linux("fork and SIGALRM")
def test_exits_by_a_signal_at_a_random_moment():
    command = [sys.executable, "-m", "tests.contract.exits", "--count", "2"]
    program = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True)
    assert program.returncode == 0, program.stdout + program.stderr
    assert program.stdout.count("{'exited': ") == 6
