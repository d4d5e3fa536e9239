"""`Backend` and `open_graph` with no block."""

import asyncio
import inspect

import numpy as np
import pytest

import aioqnn
from aioqnn._borrowing import _shared
from tests.support import models


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.matmul(tmp_path_factory.mktemp("awaiting") / "model.onnx")


async def test_a_graph_is_opened_run_and_closed_by_three_tasks(model):
    async def opened():
        return await aioqnn.open_graph(model, fallback=None)

    graph, x = await asyncio.create_task(opened()), model.sample()["x"]
    outputs = await asyncio.create_task(graph.execute(x))
    np.testing.assert_allclose(outputs["y"], x @ model.weights["w"], atol=0.02)
    await asyncio.create_task(graph.aclose())
    await graph.aclose()
    assert not _shared
    with pytest.raises(aioqnn.ClosedError):
        await graph.execute(x)


async def test_closing_a_graph_leaves_the_backend_that_it_was_given(model):
    backend = await aioqnn.Backend()
    async with aioqnn.open_graph(model, backend=backend) as early:
        await early.aclose()
    loaded = (await backend.load(model)).graph()
    await loaded.execute(model.sample())
    await loaded.aclose()
    for graph in (early, loaded):
        with pytest.raises(aioqnn.ClosedError):
            await graph.execute(model.sample())
    await backend.aclose()
    assert "closed" in repr(backend)


async def test_a_failed_open_keeps_nothing(tmp_path):
    with pytest.raises(aioqnn.ModelError):
        await aioqnn.open_graph(tmp_path / "absent.onnx")
    assert not _shared


def test_help_shows_the_parameters_that_a_caller_gives():
    assert next(iter(inspect.signature(aioqnn.open_graph).parameters)) == "source"
