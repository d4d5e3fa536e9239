"""Files that the release wrote still open. Never write them again with newer code.

They were made on the x86 emulator from `models.matmul` and `models.qdq_cnn`:

    aioqnn compile cnn.onnx -o embedded.onnx
    aioqnn compile matmul.onnx -o external.onnx --no-embed

matmul-entry.qnn is the cache's entry for matmul.onnx, and profile.json its load and two calls.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn._cache import entry as cache_entry
from aioqnn._cache import folder as cache
from aioqnn.profile import Profile
from tests.support.models import Built

SAMPLES = Path(__file__).with_name("samples")
SOC = "SC8380XP"
KEY = "cc5f659222e8848bf07cb67cc56caed96cd2f019edda6d55404513f30a9fa214"  # as it was released

MATMUL = Built(SAMPLES / "matmul.onnx", {}, {"x": (np.float32, (8, 8))}, {})
CNN = Built(SAMPLES / "cnn.onnx", {}, {"image": (np.float32, (1, 3, 16, 16))}, {})


@pytest.fixture
async def backend():
    async with aioqnn.Backend(profile="detailed") as backend:
        if backend.info.soc != SOC:
            pytest.skip(f"the samples were compiled for {SOC}")
        yield backend


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """A cache that holds the released entry, under its released key."""
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(tmp_path))
    return Path(shutil.copy(SAMPLES / "matmul-entry.qnn", tmp_path / f"{KEY}.qnn"))


async def assert_runs_as(model, context, tolerance, op):
    inputs = model.sample()
    outputs = await context.graph().execute(inputs)
    [(name, expected)] = model.reference(inputs).items()
    np.testing.assert_allclose(outputs[name], expected, atol=tolerance)
    assert op in [each.name for each in outputs.profile.ops]


async def test_the_cache_entry_still_opens(entry):
    contents = cache_entry.read(entry)
    assert [port.info.name for port in contents.graphs[0].inputs] == ["x"]
    assert [one.path for one in cache.entries()] == [entry]


async def test_the_cache_entry_is_compiled_again_since_nothing_has_checked_it(
    entry, backend, monkeypatch
):
    monkeypatch.setattr(cache, "path_of", lambda _: entry)
    for expected in ("miss", "hit"):
        context = await backend.load(MATMUL)
        assert context.profile.cache == expected
    assert context.accuracy.ok
    await assert_runs_as(MATMUL, context, 0.01, "matmul")


async def test_an_epcontext_model_with_its_binary_beside_it(backend):
    await assert_runs_as(MATMUL, await backend.load(SAMPLES / "external.onnx"), 0.01, "matmul")


async def test_a_quantized_epcontext_model_that_holds_its_binary(backend):
    context = await backend.load(SAMPLES / "embedded.onnx")
    await assert_runs_as(CNN, context, 2.5 * 4 / 255, "conv1")  # two steps of the output
    with pytest.raises(aioqnn.InputError, match="NaN"):
        await context.graph().execute(np.full((1, 3, 16, 16), np.nan, np.float32))


def test_a_saved_profile():
    profile = Profile.load(SAMPLES / "profile.json")
    assert (profile.model, profile.soc, profile.emulated) == ("matmul", SOC, True)
    assert [(op.name, op.type, op.cycles) for op in profile.ops] == [
        ("Input", None, 1078),
        ("matmul", "FullyConnected", 28566),
        ("Output", None, 9114),
    ]
    assert len(profile.runs) == 2
    assert [(part.operation, part.cache) for part in profile.setup] == [("load", "miss")]
