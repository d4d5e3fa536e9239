"""A stream whose own tasks are cut short never leaves its reader waiting."""

import asyncio
import gc

import pytest

import aioqnn
from aioqnn._tasks.streaming import Stream
from tests.conformance.controller import PATIENCE

from .marks import modes
from .rig import inputs, settle
from .test_interrupts import run_on


async def read(graph, count=3):
    async with asyncio.timeout(PATIENCE), graph.stream(map(inputs, range(count)), 2) as results:
        return [outputs async for outputs in results]


@modes("blocking")
async def test_an_exit_as_the_source_ends_is_not_lost(rig, monkeypatch):
    def interrupted(*_):
        monkeypatch.setattr(Stream, "_end", end)
        raise SystemExit

    end = Stream._end
    monkeypatch.setattr(Stream, "_end", interrupted)
    async with rig.open():
        with pytest.raises(SystemExit):
            await read(rig.model.graph)


@modes("blocking")
def test_the_reader_is_told_when_ctrl_c_has_ended_a_call(rig, monkeypatch):
    async def interrupted(*_, **__):
        await settle()
        raise KeyboardInterrupt

    async def main():
        async with rig.open():
            monkeypatch.setattr(rig.model.graph, "execute", interrupted)
            with pytest.raises(aioqnn.ClosedError, match="before this result came"):
                await read(rig.model.graph)

    run_on("asyncio", main)
    gc.collect()  # asyncio logs the task that the interrupt ended: here, and not in a later test


@modes("blocking")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # AnyIO's, of such a task
async def test_the_reader_is_told_when_every_other_task_is_cancelled(rig):
    async with rig.open():
        rig.qnn.hold("execute")
        for turns in range(1, 16):  # so that each task is also met before its first step
            reader = asyncio.create_task(read(rig.model.graph))
            before = asyncio.all_tasks()
            for _ in range(turns):
                await asyncio.sleep(0)
            for task in asyncio.all_tasks() - before:
                task.cancel()
            await asyncio.wait([reader], timeout=PATIENCE)
            with pytest.raises(aioqnn.ClosedError, match="before this result came"):
                reader.result()
    gc.collect()
