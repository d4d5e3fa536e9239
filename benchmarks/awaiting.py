"""What an await costs, and how busy the queue keeps the device."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

import numpy as np

import aioqnn
from tests.support import models

from .harness import DISPATCHERS, backend_on, busy_python, ort_session, report, run

ROUNDS = 15
IN_FLIGHT = 64


async def microseconds_a_call(call: Callable[[], Awaitable[object]], calls: int = 1000) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        await call()
    return (time.perf_counter() - start) / calls * 1e6


async def one_await(backends: dict[str, aioqnn.Backend], model: Path) -> None:
    feed = {"x": np.eye(8, dtype=np.float32)}
    session = ort_session(model)
    sides = {"to_thread": lambda: asyncio.to_thread(session.run, None, feed)}
    for name, backend in backends.items():
        graph = (await backend.load(model)).graph()
        sides[name] = lambda graph=graph: graph.execute(feed)
    rounds = [
        {name: await microseconds_a_call(call) for name, call in sides.items()}
        for _ in range(ROUNDS)
    ]
    times = {name: statistics.median(one[name] for one in rounds) for name in sides}
    ratios = {
        name: statistics.median(one[name] / one["to_thread"] for one in rounds) for name in backends
    }
    report("one await, us", times, digits=0)
    report("one await / to_thread(session.run)", ratios, "<= 0.7, aim 0.5")


async def saturate(
    backend: aioqnn.Backend, graph: aioqnn.Graph, seconds: float
) -> tuple[float, float]:
    """Keep the queue full, and return the calls a second and each call's seconds in QNN."""
    x = np.ones(graph.inputs["x"].shape, np.float32)

    async def caller() -> None:
        while True:
            await graph.execute(x)

    callers = [asyncio.create_task(caller()) for _ in range(IN_FLIGHT)]
    await asyncio.sleep(0.2)
    before, start = backend.statistics(), time.perf_counter()
    await asyncio.sleep(seconds)
    after, wall = backend.statistics(), time.perf_counter() - start
    for task in callers:
        task.cancel()
    await asyncio.wait(callers)
    calls = after.completed - before.completed
    return calls / wall, (after.busy_time - before.busy_time) / calls


async def busy_share(backends: dict[str, aioqnn.Backend], model: Path, *, crowded: bool) -> None:
    graphs = {name: (await backend.load(model)).graph() for name, backend in backends.items()}
    shares: dict[str, list[float]] = {name: [] for name in backends}
    with busy_python() if crowded else nullcontext():
        for _ in range(5):
            found = {name: await saturate(backends[name], graphs[name], 1) for name in backends}
            # The Python core would count its wait for the GIL as time in the library.
            inside = found["c"][1]
            for name, (rate, _) in found.items():
                shares[name].append(rate * inside)
    what = f"{IN_FLIGHT} in flight, {inside * 1e6:.0f} us a call"
    report(
        f"{what}{', Python thread' if crowded else ''}: share in execute",
        {name: statistics.median(values) for name, values in shares.items()},
        ">= 0.95, aim 0.99" if crowded else ">= 0.90, aim 0.98",
        digits=3,
    )


async def two_millisecond_model(backend: aioqnn.Backend, scratch: Path) -> Path:
    """Write the MLP whose calls take closest to 2 ms on this machine, and return its path."""
    misses = {}
    for layers in range(2, 128, 2):
        path = models.mlp(scratch / f"mlp{layers}.onnx", layers=layers, n=128).path
        async with await backend.load(path) as context:
            with busy_python():  # which slows the emulator, on few cores
                _, seconds = await saturate(backend, context.graph(), 0.5)
        misses[path] = abs(seconds - 0.002)
        if seconds > 0.002:
            break
    return min(misses, key=misses.__getitem__)


async def main(scratch: Path) -> None:
    model = models.matmul(scratch / "matmul.onnx").path
    async with AsyncExitStack() as stack:
        backends = {name: await stack.enter_async_context(backend_on(name)) for name in DISPATCHERS}
        await busy_share(backends, model, crowded=False)
        await busy_share(
            backends, await two_millisecond_model(backends["c"], scratch), crowded=True
        )
        await asyncio.sleep(0.1)
        start = time.process_time()
        await asyncio.sleep(2)
        report("both idle for 2 s: CPU ms", {"process": (time.process_time() - start) * 1e3})
        await one_await(backends, model)


if __name__ == "__main__":
    run(main)
