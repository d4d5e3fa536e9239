"""Composing grows no faster than the graph, and loading and closing leaves nothing behind.

python -m benchmarks.compose
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import aioqnn
from aioqnn._qnn.library import Table

from .harness import kilobytes, report, run

ROUNDS, CYCLES = 5, 500

# With these answered at once, what is left is our own time: recording, checking and marshalling.
COMPOSING = {"backendValidateOpConfig", "tensorCreateGraphTensor", "graphAddNode", "graphFinalize"}


async def compose(context: aioqnn.Context, count: int) -> aioqnn.Graph:
    """A chain of nodes, of which a third have a constant and a third a tensor parameter."""
    builder = context.builder("chain")
    value = builder.input("x", (8, 8), np.float32)
    for index in range(count):
        declare = builder.output if index == count - 1 else builder.tensor
        result = declare(f"t{index}", (8, 8), np.float32)
        if index % 3 == 0:
            bias = builder.constant(f"c{index}", np.ones(8, np.float32))
            builder.node("ElementWiseAdd", [value, bias], result)
        elif index % 3 == 1:
            builder.node("Transpose", value, result, params={"perm": [1, 0]})
        else:
            builder.node("Tanh", value, result)
        value = result
    return await builder.finalize()


async def own_time(backend: aioqnn.Backend, count: int) -> float:
    real: Callable[..., int] = Table.status

    def status(table: Table, name: str, *args: Any) -> int:
        return 0 if name in COMPOSING else real(table, name, *args)

    async with await backend.create_context() as context:
        gc.collect()
        with mock.patch.object(Table, "status", status):
            start = time.process_time()
            await compose(context, count)
            return time.process_time() - start


def usage() -> dict[str, float]:
    gc.collect()
    time.sleep(0.05)  # for the last worker thread to end
    return {
        "MB": kilobytes("VmRSS") * 1024 / 1e6,
        "Python blocks": sys.getallocatedblocks(),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


async def cycle(backend: aioqnn.Backend, path: Path, count: int) -> dict[str, float]:
    for _ in range(count):
        async with await backend.load(path) as context:
            await context.graph().execute(np.ones((8, 8), np.float32))
    return usage()


async def main(scratch: Path) -> None:
    async with aioqnn.Backend("htp") as backend:
        async with await backend.create_context() as context:
            await compose(context, 30)
            await context.save(scratch / "chain.bin")
        before = await cycle(backend, scratch / "chain.bin", 200)  # until malloc has its arenas
        after = await cycle(backend, scratch / "chain.bin", CYCLES)
        growth = {name: after[name] - before[name] for name in before}
        report(f"growth over {CYCLES} cycles of load, execute and close", growth, "flat", 1)

        rounds = [[await own_time(backend, n) for n in (1_000, 10_000)] for _ in range(ROUNDS)]
        small, large = np.min(rounds, axis=0)
        report("composing, our own ms", {"1,000 nodes": small * 1e3, "10,000": large * 1e3}, "", 0)
        report("10,000 nodes / 1,000 nodes", {"ratio": large / small}, "at most 12")


if __name__ == "__main__":
    run(main)
