"""Programs that exit or fork at a bad moment, for test_processes.py to run.

python -m tests.contract.scenarios NAME LIBRARY MODE BINARY
"""

import asyncio
import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np

import aioqnn
from aioqnn._runtime import process
from tests.conformance import Conformance, block_until, until

X = np.ones((8, 8), np.float32)
kept = []


async def busy(library, binary, callers=8):
    """Open a backend, never to close it, and keep calls in flight on it."""

    async def caller():
        while True:
            await graph.execute(x, profile="detailed")

    backend = await aioqnn.Backend(library).__aenter__()
    graph = (await backend.load(binary)).graph()
    x = np.ones(graph.inputs["x"].shape, np.float32)
    kept.extend([backend, *(asyncio.create_task(caller()) for _ in range(callers))])
    await until(lambda: backend.statistics().running)


def exit_mid_call(library, qnn, binary):
    """One loop is left stopped, and another is still running on a daemon thread."""
    started = threading.Event()

    async def in_thread():
        await busy(library, binary)
        started.set()
        await asyncio.Event().wait()

    threading.Thread(target=asyncio.run, args=[in_thread()], daemon=True).start()
    started.wait()
    kept.append(loop := asyncio.new_event_loop())
    loop.run_until_complete(busy(library, binary))
    sys.exit(3)


def exit_hung(library, qnn, binary):
    async def main():
        qnn.hang()
        await busy(library, binary)
        await qnn.held()
        qnn.hang("contextCreateFromBinary")
        kept.append(asyncio.create_task(kept[0].load(binary)))
        await qnn.held("contextCreateFromBinary")

    process.EXIT_GRACE = 0.05
    asyncio.run(main())
    sys.exit(3)


def fork(library, qnn, binary):
    """The conformance backend ends a child that calls it, with status 70."""

    def refused(use):
        try:
            asyncio.run(use())
        except aioqnn.ClosedError as error:
            assert "spawn" in str(error), error
        else:
            raise AssertionError("the child could use its parent's backend")

    async def open_another():
        async with aioqnn.Backend(library):
            pass

    def child_uses():
        refused(lambda: state["graph"].execute(X))
        refused(lambda: state["backend"].load(binary))
        refused(open_another)
        token.cancel()

    def child_closes():
        asyncio.run(state["backend"].aclose())

    def child_collects():
        state.clear()
        gc.collect()

    def child_exits():
        pass

    def child_runs_the_loop():  # and must not take the byte that is to wake the parent's
        loop.run_until_complete(asyncio.sleep(0))

    async def begin():
        state["backend"] = backend = await aioqnn.Backend(library).__aenter__()
        state["graph"] = graph = (await backend.load(binary)).graph()
        expected = (await graph.execute(X))["y"]
        qnn.hold()
        state["calls"] = [asyncio.create_task(graph.execute(X, cancel=token)) for _ in range(4)]
        await qnn.held()
        return expected

    async def end():
        for outputs in await asyncio.wait_for(asyncio.gather(*state["calls"]), 20):
            assert np.array_equal(outputs["y"], expected)
        await state["backend"].aclose()

    state, token, loop = {}, aioqnn.CancelToken(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # the children leave tasks pending
    expected = loop.run_until_complete(begin())
    for child in (child_uses, child_closes, child_collects, child_exits, child_runs_the_loop):
        if child is child_runs_the_loop:
            qnn.resume()
            block_until(lambda: not state["backend"].statistics().running + qnn.gauge("executions"))
        if not (pid := os.fork()):
            child()
            sys.exit(0)  # by way of atexit and the interpreter's own clean-up
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0, child.__name__
    loop.run_until_complete(end())
    loop.close()
    assert (qnn.breaches(), qnn.live()) == ([], {})
    sys.exit(3)


if __name__ == "__main__":
    name, library, mode, binary = sys.argv[1:]
    qnn = Conformance(library) if mode else None
    if qnn:
        qnn.mode(mode)
    globals()[name](library, qnn, Path(binary))
