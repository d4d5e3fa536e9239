"""A model that no sample suits is unchecked at its load, and its real calls are still compared."""

import numpy as np
import pytest

import aioqnn
from tests.support.models import build, node


async def test_a_wrong_call_gets_the_cpus_answer(tmp_path):
    nodes = [
        node("Sub", "a b", "difference"),  # float16 has no fractions near 4,000
        node("MatMul", "difference eye", "same"),
        node("Split", "same lengths", "head tail"),  # no sample's lengths add up
        node("Concat", "tail head", "y", axis=0),
    ]
    rows = ("float32", [37, 16])
    inputs = {"a": rows, "b": rows, "lengths": ("int64", [2])}
    model = build(tmp_path / "m.onnx", nodes, inputs, {"y": rows}, {"eye": np.eye(16, dtype="f4")})
    b = np.full((37, 16), 4000, np.float32)
    call = {"a": b + np.float32(0.5), "b": b, "lengths": np.array([30, 7])}
    async with aioqnn.Backend() as backend:
        with pytest.warns(aioqnn.AccuracyWarning, match="is unchecked"):
            graph = (await backend.load(model)).graph()
        assert graph.parts[0].backend == "htp"
        np.testing.assert_array_equal((await graph.execute(call))["y"], 0.5)


async def test_a_model_that_the_cpu_cannot_open_warns_once(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise aioqnn.ModelError("ONNX Runtime cannot load it.")

    monkeypatch.setattr("aioqnn._runtime.cpu_copy.CpuCopy.open", refuse)
    nodes = [node("Add", "given far", "at"), node("Gather", "table at", "y")]  # no sample suits
    weights = {"far": np.int32(100), "table": np.eye(16, dtype="f4")}
    ends = {"given": ("int32", [4])}, {"y": ("float32", [4, 16])}
    with pytest.warns(aioqnn.AccuracyWarning) as caught:
        async with aioqnn.open_graph(build(tmp_path / "m.onnx", nodes, *ends, weights)) as graph:
            await graph.execute(np.full(4, -99, np.int32))
    assert len(caught) == 1
