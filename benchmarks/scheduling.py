"""How soon a cancelled caller resumes, what an urgent call waits for, and what a long queue costs.

The library here has no signals, so a cancelled call runs on and only its caller is released.
"""

import asyncio
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import aioqnn
from aioqnn._execute import attempts
from tests.support import models

from .harness import DISPATCHERS, backend_on, ort_session, report, run

Call = Callable[..., Awaitable[object]]
SIDES = ("to_thread", *DISPATCHERS)
QUICK_STARTS: deque[int] = deque(maxlen=1)


class Calls(NamedTuple):
    """One way to run two models. `slow` is of low priority and `quick` of high."""

    slow: Call
    quick: Call


@asynccontextmanager
async def calls_on(side: str, slow: Path, quick: Path, **options: int) -> AsyncIterator[Calls]:
    row, square = {"x": np.ones((1, 8), np.float32)}, {"x": np.eye(8, dtype=np.float32)}
    if side == "to_thread":
        session = ort_session(quick)

        def run_quick() -> None:
            QUICK_STARTS.append(time.perf_counter_ns())
            session.run(None, square)

        yield Calls(
            partial(asyncio.to_thread, ort_session(slow).run, None, row),
            partial(asyncio.to_thread, run_quick),
        )
        return
    async with backend_on(side, **options) as backend:
        yield Calls(
            partial((await backend.load(slow, priority="low")).graph().execute, row),
            partial((await backend.load(quick, priority="high")).graph().execute, square),
        )


@asynccontextmanager
async def backlog(call: Call, size: int) -> AsyncIterator[list[int]]:
    """Keep `size` calls waiting. Gives a list whose one item counts the finished calls."""

    async def caller() -> None:
        while True:
            await call()
            finished[0] += 1

    finished = [0]
    callers = [asyncio.create_task(caller()) for _ in range(size)]
    await asyncio.sleep(0)
    yield finished
    for task in callers:
        task.cancel()
    await asyncio.wait(callers)
    await call()  # which comes after whatever they left running


async def milliseconds(call: Call) -> float:
    start = time.perf_counter()
    await call()
    return (time.perf_counter() - start) * 1e3


async def resume_time(call: Call, *, by_token: bool) -> float:
    """Median milliseconds from cancelling a running call until its caller runs again."""

    async def caller() -> float:
        with suppress(asyncio.CancelledError, aioqnn.AbortedError):
            await (call(cancel=token) if by_token else call())
            return np.nan  # it finished first
        return time.perf_counter()

    times = []
    for _ in range(200):
        token = aioqnn.CancelToken()
        task = asyncio.create_task(caller())
        await asyncio.sleep(0.0005)
        start = time.perf_counter()
        (token if by_token else task).cancel()
        times.append((await task - start) * 1e3)
        await call()
    return float(np.nanmedian(times))


@contextmanager
def noting_starts() -> Iterator[None]:
    """Note when each of our high-priority calls enters the library."""
    run = attempts.run

    async def noting(engine, call, *arguments):
        result = await run(engine, call, *arguments)
        if call.priority:
            QUICK_STARTS.append(result[2])
        return result

    with mock.patch.object(attempts, "run", noting):
        yield


async def urgent_wait(calls: Calls, samples: int) -> tuple[float, float, float]:
    """Time urgent calls behind 100 slow ones, and return three p99s in milliseconds.

    They are an urgent call's wait to start, its whole time, and the time of one slow call alone.
    """
    running = [await milliseconds(calls.slow) for _ in range(300)]
    waits, totals, dice = [], [], random.Random(0)
    async with backlog(calls.slow, 100):
        with noting_starts():
            for _ in range(samples):
                await asyncio.sleep(dice.uniform(0.001, 0.006))  # to arrive anywhere in a slow call
                called = time.perf_counter_ns()
                totals.append(await milliseconds(calls.quick))
                waits.append((QUICK_STARTS[-1] - called) / 1e6)
    wait, total, one_call = (float(np.percentile(times, 99)) for times in (waits, totals, running))
    return wait, total, one_call


async def cost_of_a_call(call: Call, waiting: int) -> float:
    """The mean microseconds for a call, over 10,000 calls, while `waiting` are in flight."""
    async with backlog(call, waiting) as finished:
        await asyncio.sleep(0.2)
        before, start = finished[0], time.perf_counter()
        while finished[0] - before < 10_000:
            await asyncio.sleep(0.05)
        return (time.perf_counter() - start) / (finished[0] - before) * 1e6


async def main(scratch: Path) -> None:
    slow = models.chain(scratch / "slow.onnx", ops=4).path
    opened = partial(calls_on, slow=slow, quick=models.matmul(scratch / "quick.onnx").path)

    for by_token in (False, True):
        times = {}
        for side in DISPATCHERS if by_token else SIDES:
            async with opened(side) as calls:
                times[side] = await resume_time(calls.slow, by_token=by_token)
        how = "token.cancel()" if by_token else "Task.cancel()"
        report(f"{how} to the caller's resuming, median ms", times, "<= 1", digits=3)

    for lanes in (2, 1):
        waits, totals, ratios = {}, {}, {}
        for side in SIDES if lanes == 2 else DISPATCHERS:
            async with opened(side, lanes=lanes) as calls:
                samples = 10 if side == "to_thread" else 1000
                waits[side], totals[side], running = await urgent_wait(calls, samples)
            ratios[side] = waits[side] / (running + 1)
        report(f"high behind 100 low, lanes={lanes}: p99 wait to start, ms", waits)
        report("  / (p99 of one low call + 1 ms)", ratios, "<= 1")
        report("  p99 until its caller has the result, ms", totals)

    for max_pending in (256, 10_000):
        costs, ratios = {}, {}
        for side in SIDES if max_pending == 256 else DISPATCHERS:
            async with opened(side, max_pending=max_pending) as calls:
                rounds = np.array(
                    [
                        [await cost_of_a_call(calls.quick, n) for n in (100, 10_000)]
                        for _ in range(3)
                    ]
                )
            costs[side] = float(np.median(rounds[:, 1]))
            ratios[side] = float(np.median(rounds[:, 1] / rounds[:, 0]))
        report(f"10,000 waiting, max_pending={max_pending}: us a call", costs, digits=0)
        report("  / the same at 100 waiting", ratios, "<= 1.5")


if __name__ == "__main__":
    run(main)
