"""A system that has no more threads to give."""

import _thread
import threading
from contextlib import contextmanager

import pytest

import aioqnn
from aioqnn._tasks import threads, workers
from tests.conformance.controller import block_until
from tests.support.threads import end_idle

from .marks import every_loop, modes
from .rig import settle


@contextmanager
def no_threads():
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    block_until(lambda: not threads.any_busy())
    end_idle()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_thread, "start_new_thread", refuse)
        patch.setattr(threading.Thread, "start", refuse)
        yield


@modes("blocking")
async def test_work_that_needs_a_thread_says_so_and_works_again_later(rig):
    async with rig.open() as backend:
        for attempt in (
            aioqnn.Backend(rig.qnn.path).__aenter__,
            rig.load,
            backend.create_context,
            lambda: workers.compute(int),
            lambda: workers.compute_to_end(int),
        ):
            with no_threads(), pytest.raises(aioqnn.QnnError, match="refused a thread"):
                await attempt()
        await (await rig.load()).works()
        assert await workers.compute(int) == 0


@modes("blocking")
@every_loop
async def test_aclose_still_closes(rig):
    async with rig.open(models=2) as backend:
        with no_threads():
            await rig.models[1].context.aclose()
            assert rig.qnn.live()["context"] == 1
            await rig.model.works()
            await backend.aclose()
            assert rig.qnn.live() == {}


@modes("blocking", "async-signals")
async def test_aclose_outwaits_a_running_call_without_blocking_the_loop(rig):
    async with rig.open() as backend:
        call = await rig.running(1)
        with no_threads():
            rig.tasks.start_soon(backend.aclose)
            await call.raises(aioqnn.ClosedError)
            await settle()
            assert rig.qnn.live()["context"] == 1
            call.release()
            await backend.aclose()
            assert (rig.qnn.live(), rig.qnn.breaches()) == ({}, [])
