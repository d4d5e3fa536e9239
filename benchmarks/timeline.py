"""What the timeline costs, and how fresh ``latest=True`` is: ``python -m benchmarks.timeline``."""

import asyncio
import inspect
import re
import statistics
import sys
import textwrap
import time
import tracemalloc
from unittest import mock

import numpy as np

import aioqnn
from benchmarks.harness import report, run
from tests.support import models

ROUNDS, CALLS = 1000, 20
FRAME_TIME, READER_TIME, SECONDS = 0.01, 0.05, 4


def execute_without_a_log():
    """`Graph.execute` without the four lines that keep its log. Nothing else then writes one."""
    source = textwrap.dedent(inspect.getsource(aioqnn.Graph.execute))
    lines = r"log = CallLog\(.*|call\.log = log|.*\.calls\.append\(log\)|log\.succeeded\(\)"
    source, count = re.subn(rf"^ +({lines})\n", "", source, flags=re.MULTILINE)
    assert count == 4
    names = vars(sys.modules["aioqnn.graph"]) | {"log": None}
    exec(source, names)
    return names["execute"]


async def cost(graph, inputs, callers):
    async def caller(execute):
        for _ in range(CALLS // callers):
            await execute(graph, inputs)

    sides = {aioqnn.Graph.execute: [], execute_without_a_log(): []}
    for number in range(ROUNDS):
        for execute, times in [*sides.items()][:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            await asyncio.gather(*(caller(execute) for _ in range(callers)))
            times.append(time.perf_counter() - start)
    kept, bare = sides.values()
    ratio = statistics.median(one / other for one, other in zip(kept, bare, strict=True))
    figures = {"ratio": ratio, "us a call without": statistics.median(bare) / CALLS * 1e6}
    report(f"With / without the timeline, 8x8 MatMul, {callers} at once", figures, "<= 1.03", 3)


async def freshness(graph, latest):
    newest, behind, ages, memory = 0, [], [], []

    async def camera():
        nonlocal newest
        frames = asyncio.Queue()  # as a driver's buffers fill whether or not anyone reads

        async def capture():
            nonlocal newest
            for newest in range(round(SECONDS / FRAME_TIME)):
                frames.put_nowait(np.full((8, 8), newest, np.float32))
                await asyncio.sleep(FRAME_TIME)

        capturing = asyncio.create_task(capture())
        try:
            while not capturing.done():
                yield await frames.get()
        finally:
            capturing.cancel()

    async def execute(self, given, **options):
        behind.append(newest - (given.item if latest else given)[0, 0])
        await real(self, given, **options)
        return (given.item if latest else given)[0, 0]

    real = aioqnn.Graph.execute
    tracemalloc.start()
    with mock.patch.object(aioqnn.Graph, "execute", execute):
        async with graph.stream(camera(), latest=latest) as results:
            async for number in results:
                ages.append(newest - number)
                memory.append(tracemalloc.get_traced_memory()[0] / 1e3)
                if newest * FRAME_TIME > 0.9 * SECONDS:
                    break
                await asyncio.sleep(READER_TIME)
    tracemalloc.stop()
    figures = {"at its start": max(behind), "when read": max(ages), "dropped": results.dropped}
    report(
        f"latest={latest}: most frames that one was behind", figures, "0 at its start" * latest, 0
    )
    report("  kB in memory", {"halfway": memory[len(memory) // 2], "at the end": memory[-1]}, "", 0)


async def main(scratch):
    model = models.matmul(scratch / "matmul.onnx")
    async with aioqnn.Backend() as backend:
        graph = (await backend.load(model, verify=False)).graph()
        for callers in (1, 20):
            await cost(graph, model.sample(), callers)
        for latest in (False, True):
            await freshness(graph, latest)


if __name__ == "__main__":
    run(main)
