"""Loading a 45 MB context binary, beside the bare C calls that do the same."""

import asyncio
import mmap
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aioqnn
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from aioqnn._qnn import discovery, handles, system
from tests.support import models

from .harness import DISPATCHERS, backend_on, kilobytes, report, run

ROUNDS = 31


def load_bare(backend: aioqnn.Backend, path: Path) -> float:
    """Map the file, read its description, create the context and retrieve the graph."""
    driver = backend._engine.driver
    library = driver.library
    describer = system.open_system(discovery.find_system_library(library.path))
    start = time.perf_counter()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        name = describer.binary_info(binary).graphs[0].name
        context = handles.context_from_binary(library, driver.backend, driver.device, binary)
    handles.retrieve_graph(library, context, name)
    seconds = time.perf_counter() - start
    handles.free(library, "context", context)
    return seconds


async def load_ours(backend: aioqnn.Backend, path: Path) -> float:
    start = time.perf_counter()
    async with await backend.load(path):
        return time.perf_counter() - start


def in_a_fresh_process(side: str, small: Path, large: Path) -> tuple[float, int]:
    """Load `large`, after `small` as a warm-up, and return the seconds and the peak kilobytes.

    `side` is "bare" or the name of a core. Run each measurement in a new process: loads in one
    process would reuse each other's freed memory, which no first load can.
    """

    async def measure() -> tuple[float, int]:
        async with backend_on("c" if side == "bare" else side) as backend:
            for path in (small, large):
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
                before = kilobytes("VmRSS")
                bare = side == "bare"
                seconds = load_bare(backend, path) if bare else await load_ours(backend, path)
            return seconds, kilobytes("VmHWM") - before

    return asyncio.run(measure())


async def compiled(model: Path) -> Path:
    prepared = await prepare(model, await make_target())
    return (await export(prepared, model.with_suffix(".bin"), format="binary"))[0]


async def main(scratch: Path) -> None:
    small = await compiled(models.matmul(scratch / "small.onnx").path)
    large = await compiled(models.mlp(scratch / "large.onnx", layers=21, n=1024).path)
    print(f"the binary is {large.stat().st_size / 1e6:.0f} MB")
    sides = ("bare", *DISPATCHERS)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rounds = [
            {side: pool.submit(in_a_fresh_process, side, small, large).result() for side in sides}
            for _ in range(ROUNDS)
        ]
    for index, (what, unit, scale) in enumerate([("time", "ms", 1e3), ("peak memory", "MB", 1e-3)]):
        found = {side: statistics.median(one[side][index] for one in rounds) for side in sides}
        report(f"{what}, {unit}", {side: found[side] * scale for side in sides}, digits=1)
        ratios = {name: found[name] / found["bare"] for name in DISPATCHERS}
        report(f"{what} / bare", ratios, "<= 1.2, aim 1.05")


if __name__ == "__main__":
    run(main)
