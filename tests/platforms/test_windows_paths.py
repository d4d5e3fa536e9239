"""Folders whose names are not ASCII, with letters that the code page has, and that it lacks."""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn._qnn.discovery import find_library
from aioqnn.options import OpPackage
from tests.formats import provider
from tests.product.processes import python
from tests.support import models, needs

pytestmark = [
    pytest.mark.emulated("windows"),
    pytest.mark.skipif(sys.platform != "win32", reason="needs Windows"),
]

UNSPELLABLE = "模型 नमूना"  # no one code page has both
HOMES = pytest.mark.parametrize(
    "home", ["José", UNSPELLABLE], ids=["latin", "mixed"], indirect=True
)


@pytest.fixture
def home(request, tmp_path, monkeypatch):
    """A user's folder, which holds their TEMP and their cache."""
    (folder := tmp_path / request.param / "Temp").mkdir(parents=True)
    for variable in ("TMPDIR", "TEMP", "TMP"):
        monkeypatch.setenv(variable, str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(folder.with_name("cache")))
    return folder.parent


@pytest.fixture
def snake():
    return needs.need(os.environ.get("AIOQNN_TEST_SNAKE"), "needs snake.dll from .ci/windows")


@HOMES
def test_a_user_who_has_everything_in_their_own_folder(home):
    libraries = Path(find_library("htp")).parent
    [wheel] = (
        folder for folder in (libraries, *libraries.parents) if folder.name == "onnxruntime_qnn"
    )
    copy = home / "site" / libraries.relative_to(wheel.parent)
    shutil.copytree(libraries, copy)
    (home / "site" / wheel.name / "__init__.py").touch()
    model = models.matmul(home / "modèle.onnx", 32, save_as_external_data=True, location="é.data")
    np.save(home / "x.npy", x := model.sample()["x"])
    search = os.pathsep.join([str(home / "site"), str(needs.ROOT)])
    command = "run", model.path, home / "x.npy", "--output", home / "y.npy"
    done = python("-m", "aioqnn", *command, PYTHONPATH=search)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(home / "y.npy"), x @ model.weights["w"], atol=0.05)
    assert sorted(path.suffix for path in (home / "cache").iterdir()) == [".calls", ".qnn"]
    assert list((home / "Temp").glob("aioqnn-*")) == []
    shutil.rmtree(home / "site")  # it is large


@pytest.mark.parametrize("home", [UNSPELLABLE], ids=["mixed"], indirect=True)
async def test_a_dlc_compiles_for_the_htp(home, tmp_path):
    model = models.matmul(tmp_path / "model.onnx")
    path = provider.dlc(model, tmp_path / "dlc").rename(home / "modèle.dlc")
    async with aioqnn.open_graph(path) as graph:
        outputs = await graph.execute(x := model.sample()["x"])
    np.testing.assert_allclose(outputs["y"], x @ model.weights["w"], atol=0.01)


@HOMES
async def test_an_op_package(home, snake):
    example = runpy.run_path(needs.ROOT / "examples" / "custom_op" / "run.py")
    package = OpPackage(shutil.copy(snake, home), "SnakeInterfaceProvider")
    await example["main"](package, home / "vocoder.bin", needs.cpu_backend())  # checks its results


async def test_a_path_that_cannot_be_spelled_at_all_is_to_be_moved(snake, tmp_path, monkeypatch):
    monkeypatch.setattr("aioqnn._windows.short_path", str)  # as on a volume without 8.3 names
    (folder := tmp_path / UNSPELLABLE).mkdir()
    package = OpPackage(shutil.copy(snake, folder), "SnakeInterfaceProvider")
    with pytest.raises(aioqnn.UnsupportedError, match=f"the op package, .*{UNSPELLABLE}.* Move it"):
        await aioqnn.Backend(needs.cpu_backend(), op_packages=[package]).__aenter__()
