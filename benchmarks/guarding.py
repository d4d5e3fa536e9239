"""What it costs to be right with no options: ``python -m benchmarks.guarding [calls] [starts]``.

`calls` compares a guarded call with one that has ``verify=False``, on the conformance backend.
`starts` compares new processes on the emulator: their first result, and their memory at rest.
Run it on an idle machine. The compiler's child has a session of its own, and Linux may share the
processors out by session, so other work slows the child and the provider unequally.
"""

import argparse
import compileall
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import aioqnn
from aioqnn._cache.folder import histories
from tests.conformance.build import install
from tests.conformance.controller import Conformance
from tests.support import models

from . import real_models
from .harness import report, run
from .host_share import tokens, turn

SAMPLED_CALLS = 256


def image(path: Path) -> models.Built:
    inputs, outputs = {"x": (np.float32, (1, 3, 640, 640))}, {"y": (np.float32, (1, 3, 80, 80))}
    pool = models.node("MaxPool", "x", "y", kernel_shape=[8, 8], strides=[8, 8])
    return models.build(path, [pool], inputs, outputs)


#: Each model, the seconds that the device takes, and the target.
CALLS: dict[str, tuple[Callable[[Path], models.Built], float, str]] = {
    "float32 1x3x640x640, a device of 5 ms": (image, 0.005, "<= 1.05, aim 1.01"),
    "8x8 MatMul, a device of no time": (models.matmul, 0, "<= 1.25, aim 1.05"),
    "two inputs of 128 tokens, a device of no time": (tokens, 0, "<= 1.25, aim 1.05"),
}


async def calls(scratch: Path, rounds: int = 20) -> None:
    device = Conformance(install(scratch))
    device.mode("blocking")
    async with aioqnn.Backend(device.path) as backend:
        for title, (build, latency, target) in CALLS.items():
            device.set(hollow=False)
            model = build(scratch / f"{build.__name__}.onnx")
            guarded = (await backend.load(model)).graph()
            bare, inputs = (await backend.load(model, verify=False)).graph(), model.sample()
            for number in range(
                1, SAMPLED_CALLS + 1
            ):  # it computes only the calls that are compared
                device.set(hollow=number.bit_count() > 1)
                await guarded.execute(inputs)
            await guarded.ready()
            device.hollow(latency)
            sides = [functools.partial(graph.execute, inputs) for graph in (guarded, bare)]
            turns = [[(await turn(side)).median for side in sides] for _ in range(rounds)]
            assert (await sides[0]()).parts == bare.parts, "the CPU answered"
            ratio = statistics.median(ours / theirs for ours, theirs in turns)
            figures = {"ratio": ratio, "us": statistics.median(ours for ours, _ in turns)}
            report(f"Guarded: {title}", figures, target, digits=3)


def started(cache: Path, way: str, *, rests: bool = False) -> tuple[float, list[str]]:
    """The seconds until a new process has its first result, and the lines that it prints.

    One that `rests` goes on to print its memory. It has glibc's default settings, as users do,
    since those that the benchmarks time with forbid glibc to give freed memory back.
    """
    model = real_models.path("minilm")
    command = sys.executable, "-m", "benchmarks.first_result", model, way, *["rest"] * rests
    variables = os.environ | {"AIOQNN_CACHE_DIR": str(cache)}
    variables = {k: v for k, v in variables.items() if not (rests and k.startswith("MALLOC_"))}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        lines = (line.strip() for line in process.stdout if "LIBNATIVE" not in line)
        first, taken = next(lines), time.perf_counter() - start
        return taken, [first, *lines]


def starts(scratch: Path, rounds: int) -> None:
    # pip has compiled ONNX Runtime's modules. A checkout has no bytecode, and with
    # PYTHONDONTWRITEBYTECODE set every process would compile aioqnn again.
    compileall.compile_dir(Path(aioqnn.__file__).parent, quiet=1)
    clock, cpu = ({way: [] for way in WAYS} for _ in range(2))
    for number, (way, expected) in itertools.product(range(rounds), WAYS.items()):
        taken, [line] = started(scratch / f"{way} {number}", way)
        who, seconds = line.split()
        assert who == expected, (way, who)
        clock[way].append(taken)
        cpu[way].append(float(seconds))
    for way, target in (("no dims", "<= 0.6, aim 0.3"), ("dims", "<= 2.5, aim 1.5")):
        for title, times in ((f"First result with {way}", clock), ("    in CPU time", cpu)):
            figures = {"ratio": np.median(np.divide(times[way], times["provider"]))}
            figures |= {"seconds": np.median(times[way]), "provider": np.median(times["provider"])}
            report(title, figures, target if times is clock else "")
    # How much freed memory glibc keeps differs from one process to the next.
    checked, bare = np.transpose([at_rest(scratch / f"dims {number}") for number in range(rounds)])
    figures = {"ratio": np.median(checked / bare), "worst": max(checked / bare)}
    figures |= {"checked": np.median(checked), "unchecked": np.median(bare)}
    report("Memory at rest, and its MB", figures, "<= 1.15, aim 1.02")


def at_rest(cache: Path) -> list[float]:
    """The MB that a new process holds after a comparison, and with ``verify=False``."""
    os.environ["AIOQNN_CACHE_DIR"] = str(cache)
    for history in histories():
        history.unlink()  # so that the call is compared again, with no compile
    return [int(started(cache, way, rests=True)[1][1]) / 1e6 for way in ("dims", "unchecked")]


#: Each way to start, and who must give its first result.
WAYS = {"provider": "QNNExecutionProvider", "no dims": "onnxruntime", "dims": "htp"}


async def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["calls", "starts"])
    parser.add_argument("--rounds", type=int, default=3, help="of new processes")
    arguments = parser.parse_args()
    if "calls" in arguments.parts:
        await calls(scratch)
    if "starts" in arguments.parts:
        starts(scratch, arguments.rounds)


if __name__ == "__main__":
    run(main)
