"""Time and memory of compiling, loading, executing and profiling, at ten times a model's size.

Each figure is the large model's over the small one's. Growth no faster than the model's is 10.
"""

import asyncio
import ctypes
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import aioqnn
from tests.support import models

from .harness import kilobytes, report, run

ROUNDS = 7
TURNS = 5  # of the two models, for all but the first load
STEPS = ("first load", "load", "execute", "profile")  # the first load compiles

# A model grows in its weights or in its ops, and different code pays for each. Loading a few
# hundred ops takes too little memory to measure, and the emulator runs many thousands too slowly.
KINDS: list[tuple[str, Callable[[Path, int], Any], tuple[str, ...]]] = [
    ("weights", lambda path, times: models.mlp(path, layers=5 * times, n=1024), STEPS),
    ("ops", lambda path, times: models.chain(path, ops=1000 * times), STEPS[:2]),
    ("ops", lambda path, times: models.chain(path, ops=200 * times), STEPS[2:]),
]


async def measure(step: str, tiny: Any, model: Any) -> tuple[float, int]:
    """The step's median time, and the peak memory that the model adds by the end of it."""

    async def seconds(model: Any, rounds: int) -> float:
        start = time.perf_counter()
        async with await backend.load(model) as context:
            times = [time.perf_counter() - start]
            inputs, level = model.sample(), "detailed" if step == "profile" else "off"
            for _ in range(0 if "load" in step else rounds):
                start = time.perf_counter()
                outputs = await context.graph().execute(inputs, profile=level)
                str(outputs.profile)  # its table: the ops are worked out on first use
                times.append(time.perf_counter() - start)
        return statistics.median(times[1:] or times)

    async with aioqnn.Backend() as backend:
        await seconds(tiny, 1)
        ctypes.CDLL(None).malloc_trim(0)  # or a small model would hide in memory that was freed
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = kilobytes("VmRSS")
        times = [await seconds(model, ROUNDS)]
        peak = kilobytes("VmHWM") - before
        times += [await seconds(model, 0) for _ in range(ROUNDS - 1 if step == "load" else 0)]
    return statistics.median(times), peak


def in_fresh_process(step: str, tiny: Any, model: Any) -> tuple[float, int]:
    return asyncio.run(measure(step, tiny, model))


async def main(scratch: Path) -> None:
    tiny = models.matmul(scratch / "tiny.onnx")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for kind, build, steps in KINDS:
            pair = [build(scratch / f"{kind}-{times}.onnx", times) for times in (1, 10)]
            for model in pair:
                model.weights.clear()  # or they would be sent to each process
            for step in steps:
                turns = [
                    [pool.submit(in_fresh_process, step, tiny, model).result() for model in pair]
                    for _ in range(1 if step == STEPS[0] else TURNS)
                ]
                small, large = np.median(turns, axis=0)
                ratios = {"time": large[0] / small[0], "memory": large[1] / max(small[1], 1)}
                sizes = f"{small[1] / 1e3:.1f} to {large[1] / 1e3:.1f} MB"
                report(f"{step}, 10x the {kind} / 1x ({sizes})", ratios, "<= 10", digits=1)


if __name__ == "__main__":
    run(main)
