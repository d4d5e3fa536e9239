"""The host's share of a call, against ONNX Runtime's QNN provider on the same EPContext model.

Both sides use the conformance backend as a device that takes no time and computes nothing.
Each row's limit is the time inside the backend's execute, and for the image one copy of its bytes.
"""

import argparse
import asyncio
import contextlib
import functools
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import aioqnn
from tests.conformance.build import install
from tests.conformance.controller import Conformance
from tests.support import models
from tests.support.models import node

from .harness import ort_session, report, run

TURN = 0.05  # seconds

Side = Callable[[], Awaitable[Any]]


def tokens(path: Path) -> models.Built:
    table = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    nodes = [
        node("Gather", "words input_ids", "a"),
        node("Gather", "kinds token_type_ids", "b"),
        node("Add", "a b", "y"),
    ]
    inputs = dict.fromkeys(("input_ids", "token_type_ids"), (np.int64, (1, 128)))
    outputs = {"y": (np.float32, (1, 128, 16))}
    return models.build(path, nodes, inputs, outputs, {"words": table, "kinds": table[::-1]})


def camera(path: Path) -> models.Built:
    nodes = [
        node("QuantizeLinear", "x scale zero", "xq"),
        node("DequantizeLinear", "xq scale zero", "a"),
        node("Add", "a a", "b"),
        node("QuantizeLinear", "b twice zero", "yq"),
        node("DequantizeLinear", "yq twice zero", "y"),
    ]
    weights = {"scale": np.float32(1 / 255), "twice": np.float32(2 / 255), "zero": np.uint8(0)}
    image = (np.float32, (1, 3, 640, 640))
    return models.build(path, nodes, {"x": image}, {"y": image}, weights)


def many(path: Path) -> models.Built:
    tensor = (np.float32, (1, 64))
    nodes = [node("Relu", f"x{i}", f"y{i}") for i in range(60)]
    inputs, outputs = ({f"{side}{i}": tensor for i in range(60)} for side in "xy")
    return models.build(path, nodes, inputs, outputs)


class Case(NamedTuple):
    title: str
    build: Callable[[Path], models.Built]
    target: str
    with_out: bool = False
    as_session: bool = False


CASES = {
    "matmul": Case("8x8 MatMul", models.matmul, "<= 0.3, aim 0.15"),
    "tokens": Case("two int64 inputs of 128 tokens", tokens, "<= 0.4, aim 0.15"),
    "camera": Case("1x3x640x640 in and out, quantized on the host", camera, "<= 0.9, aim 0.6"),
    "many": Case("60 inputs, 60 outputs with out=", many, "<= 0.5, aim 0.3", with_out=True),
    "session": Case(
        "InferenceSession.run, 8x8 MatMul", models.matmul, "<= 1.0, aim 0.5", as_session=True
    ),
}


class Turn(NamedTuple):
    """Microseconds a call."""

    median: float
    quickest: float
    cpu: float  # of all threads, and so with a lane's short wait for the next call


class Blocking(NamedTuple):
    """A call of a program that is not async. Its turns are taken on a thread that has no loop."""

    call: Callable[[], object]


def blocking_turn(call: Callable[[], object]) -> Turn:
    with contextlib.closing(turn(awaitable(call))) as steps:
        try:
            steps.send(None)
        except StopIteration as end:  # at once, since nothing in it suspends
            return end.value
    raise AssertionError


async def turn(call: Side | Blocking) -> Turn:
    if isinstance(call, Blocking):
        return await asyncio.to_thread(blocking_turn, call.call)
    times, cpu, now = [], time.process_time(), time.perf_counter()
    end = now + TURN
    while now < end or len(times) < 5:
        await call()
        before, now = now, time.perf_counter()
        times.append((now - before) * 1e6)
    cpu = (time.process_time() - cpu) * 1e6 / len(times)
    return Turn(statistics.median(times), min(times), cpu)


def show(case: Case, rounds: list[dict[str, Turn]], native: float) -> None:
    """`native` is the microseconds that a call spends inside the backend."""

    def ratio(field: str, side: str = "aioqnn") -> float:
        return statistics.median(
            getattr(one[side], field) / getattr(one["to_thread"], field) for one in rounds
        )

    report(case.title, {"ratio": ratio("median")}, case.target)
    times = {side: statistics.median(one[side].median for one in rounds) for side in rounds[0]}
    if "inside a loop" in times:
        report("    called inside a running loop", {"ratio": ratio("median", "inside a loop")})
    limits = {"native call": native / times["to_thread"]}
    if "one pass" in times:
        limits["one pass"] = ratio("median", "one pass")
    report("    its limit", limits, digits=3)
    report("    us a call", times | {"native call": native}, digits=1)
    report(
        "    other ratios, for a busy machine", {"quickest": ratio("quickest"), "cpu": ratio("cpu")}
    )


def awaitable(function: Callable[..., object], *args: object) -> Side:
    async def call() -> None:
        function(*args)

    return call


async def time_in_backend(backend: aioqnn.Backend, execute: Side) -> float:
    """The median microseconds that the backend's own execute takes."""
    times = []
    for _ in range(101):
        before = backend.statistics().busy_time
        await execute()
        times.append(backend.statistics().busy_time - before)
    return statistics.median(times) * 1e6


async def sides_of(
    case: Case, backend: aioqnn.Backend, library: str, scratch: Path
) -> tuple[dict[str, Side], Side]:
    """What is compared, and a plain `execute` of the same model."""
    source, compiled = case.build(scratch / "source.onnx"), scratch / "compiled.onnx"
    # The provider's own defaults leave the Quantize and Dequantize at the edges to the host.
    ort_session(
        source.path, None, {"ep.context_enable": "1", "ep.context_file_path": str(compiled)}
    )
    session, graph = ort_session(compiled, library, {}), (await backend.load(compiled)).graph()
    assert len(graph.parts) == 1
    feed, out = source.sample(), None
    if case.with_out:
        out = {name: np.empty(info.shape, info.dtype) for name, info in graph.outputs.items()}
    ours, theirs = await graph.execute(feed, out=out), session.run(list(graph.outputs), feed)
    for mine, its in zip(ours.values(), theirs, strict=True):  # while the device still computes
        np.testing.assert_array_equal(mine, its)
    sides = {
        "aioqnn": functools.partial(graph.execute, feed, out=out),
        "to_thread": functools.partial(asyncio.to_thread, session.run, None, feed),
    }
    if case.as_session:
        blocking = aioqnn.InferenceSession(compiled, backend=library)
        np.testing.assert_array_equal(blocking.run(None, feed), theirs)
        sides["aioqnn"] = Blocking(functools.partial(blocking.run, None, feed))
        sides["inside a loop"] = awaitable(blocking.run, None, feed)
    if case.build is camera:
        sides["one pass"] = awaitable(np.copyto, np.empty_like(feed["x"]), feed["x"])
    return sides, functools.partial(graph.execute, feed, out=out)


async def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=CASES)
    parser.add_argument("--rounds", type=int, default=50)
    arguments = parser.parse_args()
    device = Conformance(install(scratch))
    device.mode("blocking")
    async with aioqnn.Backend(device.path) as backend:
        cases = {}
        for name in arguments.only:
            (scratch / name).mkdir()
            cases[name] = await sides_of(CASES[name], backend, str(device.path), scratch / name)
        device.hollow()
        for name, (sides, execute) in cases.items():
            rounds = [
                {side: await turn(call) for side, call in sides.items()}
                for _ in range(arguments.rounds)
            ]
            show(CASES[name], rounds, await time_in_backend(backend, execute))


if __name__ == "__main__":
    run(main, settle_malloc=False)
