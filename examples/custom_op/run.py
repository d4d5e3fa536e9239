"""Build an op package, run a graph that uses its op, then save and reload that graph.

    python examples/custom_op/run.py [path of the CPU backend's library]

It needs Linux, a C compiler and QNN's CPU backend, which is in the QAIRT SDK and in
onnxruntime-qnn up to 2.3.0.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import aioqnn
from aioqnn.options import OpPackage

ALPHA = 2.0


def build_package(folder: Path) -> OpPackage:
    source, library = Path(__file__).with_name("snake.c"), folder / "libsnake.so"
    flags = ["-shared", "-fPIC", "-O2", "-Wall", "-Wextra"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library, "-lm"], check=True)
    return OpPackage(library, "SnakeInterfaceProvider")


async def check(label: str, graph: aioqnn.Graph) -> None:
    x = np.linspace(-3, 3, 64, dtype=np.float32)
    outputs = await graph.execute(x)
    np.testing.assert_allclose(outputs["y"], x + np.sin(ALPHA * x) ** 2 / ALPHA, atol=1e-6)
    print(f"{label}: Snake agrees with NumPy")


async def main(package: OpPackage, binary: Path, library: str = "cpu") -> None:
    async with aioqnn.Backend(library, op_packages=[package]) as backend:
        context = await backend.create_context()
        builder = context.builder("vocoder")
        x = builder.input("x", (64,), np.float32)
        y = builder.output("y", (64,), np.float32)
        builder.node("Snake", x, y, package="example", params={"alpha": ALPHA})
        await check("composed", await builder.finalize())
        await context.save(binary)

    # The binary names the op and does not hold its code, so the package is needed again.
    async with aioqnn.Backend(library, op_packages=[package]) as backend:
        await check("reloaded", (await backend.load(binary)).graph())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        asyncio.run(main(build_package(folder), folder / "vocoder.bin", *sys.argv[1:]))
