"""Loading all-MiniLM-L6-v2 from its ONNX file and a warm cache, against loading its binary."""

import statistics
import time
from pathlib import Path
from typing import Any

import aioqnn

from . import real_models
from .harness import report, run

DIMS = {"batch_size": 1, "sequence_length": 128}
ROUNDS = 21


async def milliseconds(backend: aioqnn.Backend, model: Path, **options: Any) -> tuple[float, float]:
    """Load `model`, and return the milliseconds that took by the clock and in CPU time."""
    start, cpu = time.perf_counter(), time.process_time()
    async with await backend.load(model, **options):
        return (time.perf_counter() - start) * 1e3, (time.process_time() - cpu) * 1e3


async def main(scratch: Path) -> None:
    model, binary = Path(real_models.path("minilm")), scratch / "minilm.bin"
    async with aioqnn.Backend() as backend:
        async with await backend.load(model, dims=DIMS) as context:
            binary.write_bytes(await context.to_bytes())
        rounds = [
            (await milliseconds(backend, model, dims=DIMS), await milliseconds(backend, binary))
            for _ in range(ROUNDS)
        ]
    for at, clock in enumerate(("time", "CPU time")):
        cached, bare = ([one[side][at] for one in rounds] for side in (0, 1))
        ratio = statistics.median(ours / its for ours, its in zip(cached, bare, strict=True))
        figures = {"ratio": ratio, "cached ms": statistics.median(cached)}
        figures["bare ms"] = statistics.median(bare)
        report(f"cached load / bare binary, {clock}", figures, "" if at else "<= 3, aim 1.5")


if __name__ == "__main__":
    run(main, settle_malloc=False)
