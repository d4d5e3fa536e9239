"""Cancels, timeouts, restarts and closes at each step of a check, a compile and a switch."""

import asyncio
import gc
import os
import random
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn._cache import folder as cache
from aioqnn._execute import checked, size_table
from aioqnn._prepare.original import Original
from aioqnn._runtime import jit, operations
from aioqnn._runtime.cpu_copy import CpuCopy
from aioqnn._subprocess import run as child
from aioqnn._subprocess.limit import Later
from tests.conformance import until

from .conftest import assert_right, squaring, values

LOUD = 4096
STEPS = [
    *((jit.Jit, name) for name in ("compile", "load", "save_history")),
    *((CpuCopy, name) for name in ("ensure_open", "answer")),
    (checked, "compare"),
    (operations, "perform"),
    (size_table.CompiledSize, "run"),
]


def remember_children(monkeypatch):
    """Each child's work is done once, and then given again from memory, on a worker as before."""
    results, compiled, flexibility = {}, Original.compiled, Original.flexibility

    def remembered(key, make):
        def work():
            if key not in results:
                made = make()
                results[key] = made.work() if isinstance(made, Later) else made
            return results[key]

        return Later(key, work)

    def compiled_once(self, dims, options, _=False):
        is_loud = bool(options.verify) and options.verify["x"].max() > 1
        return remembered(is_loud, lambda: compiled(self, dims, options))

    monkeypatch.setattr(Original, "compiled", compiled_once)
    monkeypatch.setattr(
        Original, "flexibility", lambda *a, **k: remembered("probe", lambda: flexibility(*a, **k))
    )


class Storm:
    """It strikes once, as the step of that number starts or ends."""

    def __init__(self, monkeypatch):
        self.count, self.at, self.strike = 0, None, None
        for owner, name in STEPS:
            monkeypatch.setattr(owner, name, self._counted(getattr(owner, name)))

    def _counted(self, step):
        async def counted(*arguments, **options):
            self._tick()
            result = await step(*arguments, **options)
            self._tick()
            return result

        return counted

    def _tick(self):
        self.count += 1
        if self.count == self.at:
            self.strike()


async def weather(backend, model, expected, storm, how):
    """Take a graph from the CPU to the NPU, and through a mend. Return a weak reference to it."""
    engine, context = backend._engine, await backend.load(model)
    graph, calls, closing = context.graph(), [], []

    def time_out():
        for call in engine.dispatcher.calls.values():
            if call.what.startswith("the call"):
                call.interrupt(lambda: aioqnn.TimedOutError("It timed out."))

    storm.count, storm.strike = (
        0,
        {
            None: None,
            "cancel": lambda: [call.cancel() for call in calls],
            "timeout": time_out,
            "restart": lambda: engine.dispatcher.core.invalidate(engine.table.epoch),
            "close": lambda: closing.append(asyncio.ensure_future(context.aclose())),
        }[how],
    )
    allowed = {
        "cancel": asyncio.CancelledError,
        "timeout": aioqnn.TimedOutError,
        "close": aioqnn.ClosedError,
    }.get(how, ())

    async def call(scale):
        out = np.empty_like(expected[scale])
        with suppress(allowed):
            outputs = await graph.execute(values(scale, 2), out=out)
            np.testing.assert_allclose(outputs["y"], expected[scale], rtol=0.02)

    for scales in [(1, 1), (1, 1), (1, LOUD), (LOUD,) * 3, (LOUD, 1), (LOUD,) * 3, (1, LOUD)]:
        calls[:] = [asyncio.ensure_future(call(scale)) for scale in scales]
        for one in await asyncio.gather(*calls, return_exceptions=True):
            assert one is None or isinstance(one, allowed), repr(one)
        if len(scales) < 3:  # or else the next calls are in flight during the switch
            with suppress(aioqnn.ClosedError):
                await graph.ready()
    if not closing:
        storm.at = None
        await graph.ready()
        assert "square" in {one.node for one in context.accuracy.moved}
    await asyncio.gather(*closing, context.aclose())
    return weakref.ref(graph._jit)


async def test_nothing_is_wrong_or_leaked(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("aioqnn._execute.recompiling._RECENT_CALLS", 4)
    remember_children(monkeypatch)
    model, storm = squaring(tmp_path / "m.onnx", "rows"), Storm(monkeypatch)
    expected = {scale: model.reference({"x": values(scale, 2)})["y"] for scale in (1, LOUD)}
    async with aioqnn.Backend() as backend:
        engine, tasks = backend._engine, asyncio.all_tasks()
        kept = [await weather(backend, model, expected, storm, None)]
        ways = ("cancel", "timeout", "restart", "close")
        strikes = [(at, how) for at in range(1, storm.count + 1) for how in ways]
        if os.environ.get("AIOQNN_TEST_MATRIX") != "full":
            strikes = random.Random(0).sample(strikes, 24)
        for storm.at, how in strikes:
            for path in cache.histories():
                path.unlink()
            kept.append(await weather(backend, model, expected, storm, how))
            await until(lambda: not (engine.table.live or engine.hosts or engine.dispatcher.calls))
            await until(lambda: asyncio.all_tasks() == tasks)
        await until(lambda: gc.collect() >= 0 and not any(one() for one in kept))
    assert "failed" not in caplog.text


async def test_a_close_ends_the_compile_and_other_models_run_meanwhile(
    squares, tmp_path, scratch, monkeypatch
):
    async with aioqnn.Backend() as backend:
        other = (await backend.load(squares)).graph()
        run = child.run
        monkeypatch.setattr(
            child, "run", lambda folder, doing, *_: run(folder, doing, "time:sleep", 600)
        )
        context = await backend.load(squaring(tmp_path / "m.onnx", "rows"))
        await context.graph().execute(values())
        waiting = asyncio.ensure_future(context.graph().ready())
        await until(lambda: any(scratch.glob("*/log")) and not any(scratch.glob("*/starting")))
        assert_right(await other.execute(values()), squares, values(), "htp")
        await context.aclose()
        with pytest.raises(aioqnn.ClosedError):
            await waiting
        await until(lambda: not any(scratch.iterdir()))


async def test_no_input_reaches_the_disk(tmp_path, scratch, cache_folder, monkeypatch, children):
    """The call is so loud that the child probes, compiles, searches and compiles again."""
    x, files = values(LOUD, seed=7), {}
    remove = shutil.rmtree

    def read_all(folder):
        files.update((path, path.read_bytes()) for path in folder.rglob("*") if path.is_file())

    def read_first(folder, **options):
        read_all(Path(folder))
        remove(folder, **options)

    monkeypatch.setattr(shutil, "rmtree", read_first)
    async with aioqnn.open_graph(squaring(tmp_path / "m.onnx", "rows")) as graph:
        await graph.execute(x)
        await graph.ready()
    read_all(cache_folder)
    assert len(children) == 2
    assert {"result", "reply"} <= {path.name for path in files}
    traces = [x.astype(dtype).tobytes()[:16] for dtype in ("f2", "f4", "f8")]
    assert not [path for path, data in files.items() if any(one in data for one in traces)]
