"""Loading a 45 MB context binary, beside the bare C calls that do the same."""

import asyncio
import mmap
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aioqnn
from aioqnn import formats
from aioqnn._qnn import discovery, handles, system
from tests.support import models

from .harness import DISPATCHERS, backend_on, report, run

ROUNDS = 21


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


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_growth(side: str, small: Path, large: Path) -> int:
    """In a fresh process that has loaded a small model the same way."""

    async def measure() -> int:
        async with backend_on("c" if side == "bare" else side) as backend:
            for path in (small, large):
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
                before = kilobytes("VmRSS")
                load_bare(backend, path) if side == "bare" else await load_ours(backend, path)
            return kilobytes("VmHWM") - before

    return asyncio.run(measure())


async def compiled(model: Path) -> Path:
    prepared = await formats.prepare(model, await formats.make_target())
    return (await formats.export(prepared, model.with_suffix(".bin"), format="binary"))[0]


async def main(scratch: Path) -> None:
    small = await compiled(models.matmul(scratch / "small.onnx").path)
    large = await compiled(models.mlp(scratch / "large.onnx", layers=21, n=1024).path)
    print(f"the binary is {large.stat().st_size / 1e6:.0f} MB")
    ratios = {}
    for name in DISPATCHERS:
        async with backend_on(name) as backend:
            pairs = [
                (await load_ours(backend, large), load_bare(backend, large)) for _ in range(ROUNDS)
            ]
        ratios[name] = statistics.median(ours / bare for ours, bare in pairs)
    report("bare load, ms", {"bare": statistics.median(bare for _, bare in pairs) * 1e3}, digits=1)
    report("load time / bare", ratios, "<= 1.2, aim 1.05")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        peaks = {
            side: pool.submit(peak_growth, side, small, large).result()
            for side in ("bare", *DISPATCHERS)
        }
    report("peak memory, MB", {side: peak / 1e3 for side, peak in peaks.items()}, digits=0)
    ratios = {name: peaks[name] / peaks["bare"] for name in DISPATCHERS}
    report("peak memory / bare", ratios, "<= 1.2, aim 1.05")


if __name__ == "__main__":
    run(main)
