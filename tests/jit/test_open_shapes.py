"""A dimension that `dims` leaves open gets its size from the calls."""

import asyncio
import threading

import numpy as np
import pytest

import aioqnn
from aioqnn._cache import folder as cache
from aioqnn._execute import open_shapes, size_table  # noqa: F401 - it would copy a patched limit
from aioqnn._runtime import machine
from aioqnn._subprocess import run as child
from aioqnn._subprocess.interruptions import StoppedError
from aioqnn.cli.running import compile_for
from tests.conformance import until
from tests.support.models import build, node

from .conftest import assert_right, ran_on, squaring, values

CPU, NPU = "onnxruntime", "htp"


def encoder(path, positions=512):
    """Embeddings with positions, and their sum under a mask. Its axes have Paddle's names."""
    nodes = [
        node("Gather", "table ids", "tokens"),
        node("Shape", "ids", "length", start=1),
        node("Slice", "places zero length zero", "used"),
        node("Add", "tokens used", "placed"),
        node("MatMul", "placed w", "hidden"),
        node("Unsqueeze", "mask one", "row"),
        node("MatMul", "row hidden", "pooled"),
    ]
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(size=shape).astype(np.float32)
        for name, shape in {"table": (100, 8), "places": (positions, 8), "w": (8, 8)}.items()
    }
    axes = ["p2o.DynamicDimension.0", "p2o.DynamicDimension.1"]
    inputs = {"ids": ("int64", axes), "mask": ("float32", axes)}
    outputs = {"hidden": ("float32", [*axes, 8]), "pooled": ("float32", [axes[0], 1, 8])}
    return build(path, nodes, inputs, outputs, weights | {"zero": [0], "one": [1]})


def sentences(length, rows=1):
    ids = np.random.default_rng(length).integers(64, 100, (rows, length))
    return {"ids": ids, "mask": np.ones(ids.shape, np.float32)}


def unmasked_mean(path):
    nodes = [node("ReduceMean", "x one", "mean"), node("Sub", "x mean", "y")]
    tensor = ("float32", [1, "length"])
    return build(path, nodes, {"x": tensor}, {"y": tensor}, {"one": [1]})


def signal(length):
    return np.random.default_rng(length).uniform(0.5, 1, (1, length)).astype(np.float32)


def compiles(children):
    return sum(doing.startswith("compile") for doing in children)


async def test_a_thousand_sentences_take_a_few_compiles_and_a_later_process_none(
    tmp_path, children, comparisons
):
    model, random, batches, steps = encoder(tmp_path / "m.onnx"), np.random.default_rng(0), [], []
    while sum(len(one["ids"]) for one in batches) < 1000:
        batches.append(sentences(random.integers(3, 201), random.integers(1, 33)))
    async with aioqnn.open_graph(model, progress=steps.append) as graph:
        assert not children
        assert graph.inputs["ids"].shape == (None, None)
        assert graph.outputs["hidden"].shape == (None, None, 8)
        assert_right(await graph.execute(batches[0]), model, batches[0], CPU)
        assert ran_on(graph) == {CPU}
        for inputs in batches:
            await graph.ready()
            assert_right(await graph.execute(inputs), model, inputs)
        await graph.ready()
        assert NPU in ran_on(graph)
    assert "Compiling it" in steps
    assert 0 < compiles(children) <= 8
    assert len(comparisons) <= 25
    del children[:], comparisons[:]
    async with aioqnn.open_graph(model) as graph:
        for inputs in batches[::3]:
            assert NPU in ran_on(await graph.execute(inputs))
        await graph.ready()
        assert graph._jit.cpu.session is None
    assert (children, comparisons) == ([], [])


async def test_a_close_before_the_first_compile_says_that_the_cpu_did_the_work(tmp_path, caplog):
    model = unmasked_mean(tmp_path / "mean.onnx")
    async with aioqnn.open_graph(model):
        pass
    assert not caplog.records
    async with aioqnn.open_graph(model) as graph:
        assert_right(await graph.execute(signal(4)), model, signal(4), CPU)
    assert caplog.text.count("mean was closed before it had been compiled") == 1


async def test_bad_calls_are_explained_and_start_no_compile(tmp_path, children):
    good = sentences(3)
    async with aioqnn.open_graph(encoder(tmp_path / "m.onnx")) as graph:
        for inputs, words in [
            (good | {"mask": np.ones((1, 2))}, '"mask" of m has .* 2, and input "ids" has 3'),
            (good | {"ids": good["ids"][0]}, r"needs shape \(p2o.*\n.*ids\[None\]"),
            (good | {"ids": good["mask"]}, "needs integers"),
            (good | {"idz": 1}, 'no input "idz"'),
            ({"ids": good["ids"]}, 'missing input "mask"'),
            (good["ids"], "has 2 inputs"),
        ]:
            with pytest.raises(aioqnn.InputError, match=words):
                await graph.execute(inputs)
        with pytest.raises(aioqnn.ExecutionError, match="out of data bounds"):
            await graph.execute(good | {"ids": good["ids"] + 100})
        await graph.ready()
    assert not children


async def test_a_length_is_not_padded_past_the_models_end(tmp_path):
    model = encoder(tmp_path / "m.onnx", positions=20)
    async with aioqnn.open_graph(model, verify=sentences(5)) as graph:
        outputs = await graph.execute(sentences(7, 2), profile="basic")
        assert NPU in ran_on(outputs)
        assert outputs.profile.size == "p2o.DynamicDimension.1=16"
        for _ in range(3):
            outputs = await graph.execute(sentences(19))
            assert_right(outputs, model, sentences(19))
            await graph.ready()
        assert NPU in ran_on(outputs)


async def test_a_thousand_shapes_that_cannot_be_padded_stay_bounded(
    tmp_path, children, caplog, monkeypatch
):
    monkeypatch.setattr(size_table, "MOST_SIZES", 2)
    model = unmasked_mean(tmp_path / "mean.onnx")
    async with aioqnn.Backend() as backend:
        graph, threads = (await backend.load(model)).graph(), threading.active_count()
        for length in range(2, 1002):
            x = signal(length)
            np.testing.assert_allclose((await graph.execute(x))["y"], x - x.mean(), atol=1e-5)
        await graph.ready()
        assert compiles(children) == 1  # the first shape, since none came again
        assert_right(await graph.execute(signal(2)), model, signal(2), NPU)
        for length in [3, 4, 5, 6] * 2:
            assert_right(await graph.execute(signal(length)), model, signal(length))
            await graph.ready()
        assert compiles(children) == len(cache.entries()) == len(backend._engine.table.live) == 2
        assert caplog.text.count("has no room for more") == 1
        assert threading.active_count() <= threads + 2

        for _ in range(size_table.STALE_AFTER + 1):  # until length 2 has fallen out of use
            await graph.execute(signal(3))
            await graph.execute(signal(6))
        await graph.ready()
        assert compiles(children) == 3
        for length, where in [(3, NPU), (6, NPU), (2, CPU)]:
            assert_right(await graph.execute(signal(length)), model, signal(length), where)
        await until(lambda: len(backend._engine.table.live) == 2)


async def test_a_command_has_its_inputs_compiled_though_their_shape_is_not_the_first(tmp_path):
    model = unmasked_mean(tmp_path / "mean.onnx")
    async with aioqnn.open_graph(model, verify=False) as graph:
        for length in (4, 5):
            await compile_for(graph, {"x": signal(length)})
            assert_right(await graph.execute(signal(length)), model, signal(length), NPU)


async def test_sizes_take_no_more_than_a_quarter_of_the_memory(tmp_path, children, monkeypatch):
    model = unmasked_mean(tmp_path / "mean.onnx")
    monkeypatch.setattr(machine, "total_memory", lambda: 3 * model.path.stat().st_size)
    async with aioqnn.open_graph(model, verify=False) as graph:
        assert_right(await graph.execute(signal(4)), model, signal(4), CPU)
        await graph.ready()
    assert not children


async def test_a_model_too_large_for_a_cpu_copy_runs_without_the_check(tmp_path, monkeypatch):
    model = unmasked_mean(tmp_path / "mean.onnx")
    monkeypatch.setattr(machine, "total_memory", lambda: 2 * model.path.stat().st_size)
    async with aioqnn.open_graph(model, verify=False) as graph:
        assert_right(await graph.execute(signal(4)), model, signal(4), NPU)
        assert graph._jit.cpu.session is None


async def test_without_the_fallback_a_new_shape_waits(tmp_path, children):
    model = squaring(tmp_path / "m.onnx", "rows")
    async with aioqnn.open_graph(model, fallback=None) as graph:
        with pytest.raises(aioqnn.TimedOutError):
            await graph.execute(values(), timeout=0.01)
        results = await asyncio.gather(*(graph.execute(values(rows=n)) for n in (1, 2, 5)))
        for outputs in results:
            assert_right(outputs, model, values(rows=len(outputs["y"])), NPU)
        with pytest.raises(aioqnn.InputError, match="nothing to run on"):
            await graph.execute(values(rows=0))
    assert compiles(children) == 1


async def test_a_failed_compile_is_raised_by_ready_and_the_cpu_goes_on(
    tmp_path, monkeypatch, caplog
):
    def stopped(*_):
        raise StoppedError("the process was killed.")

    monkeypatch.setattr(child, "run", stopped)
    model = unmasked_mean(tmp_path / "mean.onnx")
    for verify in (None, False):
        caplog.clear()
        async with aioqnn.open_graph(model, verify=verify) as graph:
            for _ in range(3):
                out = np.empty((1, 4), np.float32)
                assert (await graph.execute(signal(4), out=out))["y"] is out
                assert_right({"y": out}, model, signal(4))
                with pytest.raises(aioqnn.ModelError, match="was killed"):
                    await graph.ready()
        assert caplog.text.count("A compile of mean failed") == 1
        assert "was closed before" not in caplog.text


async def test_a_model_with_its_weights_apart_compiles_after_its_files_have_gone(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    tensor, w = ("float32", ["rows", 32]), np.random.default_rng(0).random((32, 32), np.float32)
    arguments = [node("MatMul", "x w", "y")], {"x": tensor}, {"y": tensor}, {"w": w}
    apart = build(folder / "m.onnx", *arguments, save_as_external_data=True, location="weights")
    x = np.ones((2, 32), np.float32)
    async with aioqnn.open_graph(apart, verify=False) as graph:
        for file in folder.iterdir():
            file.unlink()
        for where in (CPU, NPU):
            outputs = await graph.execute(x)
            np.testing.assert_allclose(outputs["y"], x @ w, rtol=5e-3)
            assert ran_on(outputs) == {where}
            await graph.ready()
