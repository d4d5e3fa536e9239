"""Large quantized tensors, which the C core's lanes convert on the way to and from the device."""

import contextlib

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn._execute import off_loop
from tests.conformance import until

from .marks import modes

SHAPE = (1, 2, 500, 500)
CODING = aioqnn.Quantization(0.25, 100)

pytestmark = modes("blocking", "async-signals")


async def copier(backend):
    async with await backend.create_context() as context:
        builder = context.builder("copier")
        x = builder.input("x", SHAPE, np.uint8, quantization=CODING)
        builder.node("Reshape", x, builder.output("y", SHAPE, np.uint8, quantization=CODING))
        await builder.finalize()
        return (await backend.load(await context.to_bytes())).graph()


def image(seed):
    return np.random.default_rng(seed).integers(-300, 500, SHAPE).astype(np.float32) / 8


def expected(x):
    return np.clip(np.rint(x * 4), -100, 155) / 4


async def test_results_and_refusals(rig, dispatcher, monkeypatch):
    async with rig.open(0) as backend:
        graph, x, out = await copier(backend), image(0), np.empty(SHAPE, np.float32)
        for given, target in [(x.astype("f8"), None), (x, out.transpose(0, 1, 3, 2))]:
            assert np.array_equal((await graph.execute(given, out=target))["y"], expected(x))
        if dispatcher == "c":  # which needs no worker
            monkeypatch.delattr(off_loop, "compute")
            monkeypatch.delattr(off_loop, "compute_to_end")
        assert np.array_equal((await graph.execute(x))["y"], expected(x))
        assert (await graph.execute(x, out=out))["y"] is out
        assert np.array_equal(out, expected(x))
        executions = len(rig.qnn.journal("execute"))
        x[0, 1, -1, -1] = np.nan
        with pytest.raises(aioqnn.InputError, match=r'input "x" of .* holds NaN'):
            await graph.execute(x)
        assert len(rig.qnn.journal("execute")) == executions


async def test_several_tensors_are_converted_in_pieces(rig):
    shapes, types = {"a": (1, 3, 399, 401), "b": (1, 1, 777, 779)}, {"a": "u2", "b": "u1"}
    random = np.random.default_rng(0)
    given = {name: random.integers(-100, 156, shapes[name]).astype("f4") / 4 for name in shapes}
    async with rig.open(0) as backend:
        context = await backend.create_context()
        builder = context.builder("two")
        for name, shape in shapes.items():
            x = builder.input(name, shape, types[name], quantization=CODING)
            y = builder.output(name.upper(), shape, types[name], quantization=CODING)
            builder.node("Reshape", x, y)
        graph = await builder.finalize()
        outputs = await graph.execute(given)
        assert all(np.array_equal(outputs[name.upper()], given[name]) for name in given)
        # Each NaN is in another piece. The error names the first input that has one.
        for name, at in [("b", -1), ("b", 200_000), ("a", -1), ("a", 0)]:
            given[name].flat[at] = np.nan
            with pytest.raises(aioqnn.InputError, match=f'input "{name}" of .* holds NaN'):
                await graph.execute(given)


async def test_other_calls_are_converted_while_the_device_works_and_survive_a_restart(rig):
    async def works(seed):
        assert np.array_equal((await graph.execute(image(seed)))["y"], expected(image(seed)))

    async with rig.open(0, lanes=1) as backend:
        graph = await copier(backend)
        rig.qnn.hold("execute", 1)
        async with anyio.create_task_group() as tasks:
            for seed in range(4):
                tasks.start_soon(works, seed)
            await until(lambda: rig.qnn.holding("execute") and backend.statistics().waiting == 3)
            rig.qnn.restart()
            rig.qnn.resume()


async def test_a_close_ends_every_call_and_nothing_is_written_afterwards(rig):
    async def call():
        out = np.empty(SHAPE, np.float32)
        with contextlib.suppress(aioqnn.ClosedError):
            await graph.execute(x, out=out)
        out[...] = 1
        ended.append(out)
        first.set()

    x, ended, first = image(0), [], anyio.Event()
    async with anyio.create_task_group() as tasks, rig.open(0) as backend:
        graph = await copier(backend)
        rig.qnn.hollow()
        for _ in range(20):
            tasks.start_soon(call)
        await first.wait()
    assert len(ended) == 20 and all((out == 1).all() for out in ended)


async def test_calls_that_are_cancelled_at_any_step_write_nothing_afterwards(rig):
    async def call(priority, timeout):
        out = np.empty(SHAPE, np.float32)
        with anyio.move_on_after(timeout):
            await graph.execute(x, out=out, priority=priority)
        out[...] = 1
        ended.append(out)

    async with rig.open(0) as backend:
        graph, x, ended = await copier(backend), image(0), []
        rig.qnn.hollow()
        async with anyio.create_task_group() as tasks:
            for index in range(40):
                tasks.start_soon(call, ("low", "high")[index % 2], index % 10 * 0.002 or None)
    assert len(ended) == 40 and all((out == 1).all() for out in ended)
