"""Fixtures for the tests of reading, compiling and caching models."""

import asyncio
import tempfile

import pytest

from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.formats.compilers import Stuck
from tests.support import models, needs


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """An empty cache for each test."""
    folder = tmp_path_factory.mktemp("cache") / "aioqnn"
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(folder))
    monkeypatch.delenv("AIOQNN_CACHE_LIMIT", raising=False)
    return folder


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where compiles keep their temporary files."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def stuck(tmp_path):
    return Stuck(tmp_path / "stuck")


@pytest.fixture(scope="session")
def target():
    return asyncio.run(make_target("htp"))


@pytest.fixture(params=["htp", "old-htp", "old-cpu"])
def library(request):
    """Each real backend, as `Backend` takes it."""
    if request.param == "htp":
        return "htp"
    return needs.old_sdk() / f"libQnn{request.param[4:].title()}.so"


@pytest.fixture(scope="session")
def compiled(tmp_path_factory, target):
    """A folder with one 64 x 64 MatMul as plain.onnx, bare.bin, embedded.onnx and external.onnx.

    It is shared: copy what you change.
    """
    folder = tmp_path_factory.mktemp("compiled")

    async def write():
        model = await prepare(models.matmul(folder / "plain.onnx", 64), target)
        await export(model, folder / "bare.bin", format="binary")
        await export(model, folder / "embedded.onnx", format="onnx")
        await export(model, folder / "external.onnx", format="onnx", embed=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOQNN_CACHE_DIR", str(folder / "cache"))
        asyncio.run(write())
    return folder
