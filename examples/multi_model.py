"""A real-time model with a deadline shares the device with a bulk job, which gets cancelled.

python examples/multi_model.py [backend]
"""

import asyncio
import statistics
import sys
import time

import numpy as np

import aioqnn

FRAMES, FRAME_TIME = 45, 1 / 30
BATCHES = 2000

rng = np.random.default_rng(0)
TEMPLATES = rng.normal(size=(64, 8)).astype(np.float32)  # what each of eight gestures looks like
PROJECTION = rng.normal(0, 0.1, (256, 256)).astype(np.float32)


async def load_matmul(
    backend: aioqnn.Backend, name: str, rows: int, weights: np.ndarray, priority: str
) -> aioqnn.Graph:
    """Stands in for `backend.load(path, priority=...)`, so that nothing needs a download."""
    builder = (await backend.create_context(name=name, priority=priority)).builder(name)
    x = builder.input("x", (rows, weights.shape[0]), np.float32)
    y = builder.output("y", (rows, weights.shape[1]), np.float32)
    builder.node("MatMul", [x, builder.constant("weights", weights)], y)
    return await builder.finalize()


async def follow_gestures(graph: aioqnn.Graph) -> None:
    """One frame every 33 ms. An answer that comes after the next frame is no use."""
    latencies, right = [], 0
    for frame in range(FRAMES):
        start, gesture = time.perf_counter(), frame % 8
        sensors = TEMPLATES[None, :, gesture] + rng.normal(0, 0.3, (1, 64))
        try:
            scores = await graph.execute(sensors, timeout=FRAME_TIME)
        except aioqnn.TimedOutError as error:
            print(f"gestures: frame {frame} was late. {error}")
            continue
        latencies.append(time.perf_counter() - start)
        right += scores["y"].argmax() == gesture
        await asyncio.sleep(FRAME_TIME - latencies[-1])
    print(f"gestures: {len(latencies)} of {FRAMES} frames on time, {right} recognised")
    if latencies:
        print(f"gestures: median latency {statistics.median(latencies) * 1e3:.1f} ms")


async def index_library(graph: aioqnn.Graph, token: aioqnn.CancelToken) -> None:
    """Ask for everything at once: the queue holds back what the device is not ready for."""
    batch = rng.normal(size=graph.inputs["x"].shape).astype(np.float32)
    calls = [asyncio.create_task(graph.execute(batch, cancel=token)) for _ in range(BATCHES)]
    done = 0
    for call in calls:
        try:
            await call
            done += 1
        except aioqnn.AbortedError:
            pass
    print(f"indexer: {done} batches done, {BATCHES - done} cancelled ({token.reason})")


async def main(library: str = "htp") -> None:
    async with aioqnn.Backend(library) as backend:
        gestures = await load_matmul(backend, "gestures", 1, TEMPLATES, "high")
        indexer = await load_matmul(backend, "indexer", 64, PROJECTION, "low")
        token = aioqnn.CancelToken()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(index_library(indexer, token))
            await follow_gestures(gestures)
            token.cancel("the user closed the app")

        if not backend.capabilities.abort:
            print("This backend cannot stop a running call, so one ran on and was dropped.")
        if backend.info.emulated:
            print("Times are the emulator's, not an NPU's.")
        for name, model in backend.statistics().models.items():
            print(f"{name}: held the device for {model.busy_time:.2f} s")
        print(backend.timeline())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
