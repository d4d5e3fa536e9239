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
from aioqnn.formats import ModelOptions, make_target, prepare
from aioqnn.profile import Profile
from tests.support.models import Built

SAMPLES = Path(__file__).with_name("samples")
SDK, SOC = "v2.51.0.260929181845", "SC8380XP"
KEY = "cc5f659222e8848bf07cb67cc56caed96cd2f019edda6d55404513f30a9fa214"  # for that SDK and SoC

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


async def test_a_cache_entry_is_found_under_its_key(entry):
    target = (await make_target("htp", SOC))._replace(build_id=SDK)
    model = await prepare(MATMUL, target)
    assert (model.cache, model.binary.path) == ("hit", entry)


async def test_a_load_at_default_options_runs_the_cache_entry(entry, backend):
    if backend.info.sdk_version != SDK:
        pytest.skip(f"the SDK is part of the key, and the sample's is {SDK}")
    context = await backend.load(MATMUL)
    assert context.profile.cache == "hit"
    assert list(entry.parent.glob("*.qnn")) == [entry]
    await assert_runs_as(MATMUL, context, 0.01, "matmul")


async def test_the_cache_entry_loads_where_it_cannot_be_checked(entry, monkeypatch, caplog):
    """The release's qnn extra did not bring onnx, and a frozen program has no child process."""
    target = (await make_target("htp", SOC))._replace(build_id=SDK)
    monkeypatch.setattr("sys.frozen", True, raising=False)
    assert (await prepare(MATMUL, target)).cache == "hit"
    assert "is unchecked" in caplog.text
    with pytest.raises(aioqnn.UnsupportedError):
        await prepare(MATMUL, target, options=ModelOptions(verify=True))


async def test_the_cache_entry_loads_without_the_compiler(entry, monkeypatch, caplog):
    def missing(*_):
        raise aioqnn.BackendNotFoundError("the provider cannot be loaded.")

    target = (await make_target("htp", SOC))._replace(build_id=SDK)
    monkeypatch.setattr("aioqnn.formats._compile.build.checked", missing)
    assert (await prepare(MATMUL, target)).cache == "hit"
    assert "is unchecked" in caplog.text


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
