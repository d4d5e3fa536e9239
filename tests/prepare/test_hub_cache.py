"""Models of several files in Hugging Face's cache, where each file is a link to a blob."""

import asyncio
import shutil

import numpy as np
import onnx
import pytest

import aioqnn
from aioqnn import ModelError
from aioqnn._cache import folder as cache
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn.cli.app import invoke
from tests.generate import exports
from tests.support import hub, models, needs
from tests.support.models import node

from ..formats.test_split_files import SHAPE, binaries, sandwich  # noqa: F401

pytestmark = needs.linux("symbolic links")

EXTERNAL = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 0}


@pytest.fixture
def files(tmp_path):
    """A repository's files, with ONNX one folder down, as the hub has it."""
    (folder := tmp_path / "files/onnx").mkdir(parents=True)
    return folder


def cached(files, layout="shared"):
    return hub.cached(files.parent, files.parents[1] / "hub", layout) / "onnx"


async def check_runs(source, inputs, expected, **options):
    async with aioqnn.open_graph(source, **options) as graph:
        np.testing.assert_allclose((await graph.execute(inputs))["y"], expected, atol=0.03)
        return graph


@pytest.mark.parametrize("layout", hub.LAYOUTS)
async def test_external_weights_load_and_are_checked(files, layout):
    model = models.matmul(files / "model.onnx", **EXTERNAL)
    path, x = cached(files, layout) / "model.onnx", model.sample()["x"]
    await check_runs(path, x, x @ model.weights["w"], fallback=None, verify=True)
    assert (await aioqnn.check(path)).ok
    assert "org/model/onnx/model" in [entry.name for entry in cache.entries()]
    assert (await aioqnn.inspect(path.parent)).size > model.weights["w"].nbytes


@pytest.mark.uses_host
async def test_padding_is_probed_and_a_host_part_gets_its_weights(files):
    weights = {"w": np.eye(8, dtype="f4")[::-1], "shift": np.eye(8, dtype="f4")[None] * 2}
    nodes = [node("MatMul", "x w", "a"), node("Add", "a shift", "b"), node("Det", "b", "y")]
    sides = {"x": (np.float32, ("batch", 8, 8))}, {"y": (np.float32, ("batch",))}
    model = models.build(files / "model.onnx", nodes, *sides, weights, **EXTERNAL)
    inputs = {"x": np.random.default_rng(0).random((3, 8, 8), np.float32) / 4}
    async with aioqnn.open_graph(cached(files), dims={"batch": [4]}, fallback="cpu") as graph:
        outputs = await graph.execute(inputs)
    np.testing.assert_allclose(outputs["y"], model.reference(inputs)["y"], rtol=0.02)


@pytest.mark.parametrize(
    "words",
    [
        "quantize {model} x.npy -o out.onnx",
        "compile {model} -o out.onnx",
    ],
)
def test_commands(files, tmp_path, monkeypatch, capsys, words):
    model = models.matmul(files / "model.onnx", **EXTERNAL)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := model.sample()["x"])
    path = cached(files) / "model.onnx"
    status = invoke([one.format(model=path) for one in words.split()])
    assert status == 0, capsys.readouterr()
    if "out.onnx" in words:
        asyncio.run(check_runs("out.onnx", x, x @ model.weights["w"]))


@pytest.mark.uses_host
async def test_a_compiled_model_with_its_binary_and_host_weights(files, binaries, tmp_path, target):  # noqa: F811
    shutil.copy(binaries / "pair.bin", files)
    onnx.save(onnx.load(sandwich(files / "model.onnx")), files / "model.onnx", **EXTERNAL)
    path, saved = cached(files) / "model.onnx", tmp_path / "saved.onnx"
    x = np.linspace(-1, 1, 8, dtype=np.float32).reshape(SHAPE)
    expected = 1 / (1 + np.exp(-3 * np.tanh(x))) + x
    graph = await check_runs(path, x, expected, fallback="cpu")
    assert [part.backend for part in graph.parts] == ["htp", "onnxruntime"] * 2
    await export(await prepare(path, target), saved, format="onnx")
    shutil.rmtree(tmp_path / "hub")
    await check_runs(saved, x, expected, fallback="cpu")


async def test_a_language_models_folder_with_what_macos_leaves(files):
    folder = exports.write(files, external=True)
    expected = exports.Reference(folder)([3, 9, 27])
    (folder / "model.onnx").rename(folder / "decoder.onnx")
    (folder / "._decoder.onnx").write_bytes(b"\0\5\26\7")
    async with aioqnn.open_generator(cached(files), context_length=4) as model:
        logits = await model.session().feed([3, 9, 27])
    np.testing.assert_allclose(logits, expected, atol=0.02 * np.abs(expected).max())


async def test_a_link_to_a_cached_model_finds_the_weights_in_its_snapshot(files, tmp_path):
    model = models.matmul(files / "model.onnx", **EXTERNAL)
    (tmp_path / "mine").mkdir()
    (link := tmp_path / "mine/latest.onnx").symlink_to(cached(files) / "model.onnx")
    x = model.sample()["x"]
    await check_runs(link, x, x @ model.weights["w"])


@pytest.mark.parametrize("layout", hub.LAYOUTS)
async def test_a_link_to_an_unrelated_file_is_refused(files, tmp_path, target, layout):
    models.matmul(files / "model.onnx", **EXTERNAL)
    snapshot, root = cached(files, layout), tmp_path / "hub"
    (other := tmp_path / "other").mkdir()
    (other / "data").write_bytes(b"\1" * 256)
    theirs = hub.cached(other, root, layout, "models--org--private") / "data"
    token = shutil.copy(other / "data", root / "token")
    link = snapshot / "model.onnx_data"
    blob = link.parent / link.readlink()
    blob.unlink()
    blob.symlink_to(token)
    for unrelated in (other / "data", token, blob, theirs, theirs.resolve()):
        link.unlink()
        link.symlink_to(unrelated)
        with pytest.raises(ModelError, match="a link that points outside its folder"):
            await prepare(snapshot / "model.onnx", target)
