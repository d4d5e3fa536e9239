"""Loading the C extension: a second time in one process, and from a checkout that has moved on."""

import functools
import importlib
import shutil
import sys

import pytest

import aioqnn
from aioqnn._dispatch import extension
from aioqnn._dispatch.history import ModelLog
from tests.support import needs

pytestmark = pytest.mark.emulated("windows", "aarch64")


@pytest.fixture(autouse=True)
def not_loaded_yet(monkeypatch):
    needs.need(extension.compiled() is not None, "needs the C core")
    monkeypatch.setattr(extension, "compiled", functools.cache(extension.compiled.__wrapped__))
    monkeypatch.delenv("AIOQNN_DISPATCH", raising=False)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """The folder of C sources in a copy of the checkout, where the extension seems to be."""
    folder = tmp_path / "aioqnn/_dispatch"
    shutil.copytree(needs.ROOT / "aioqnn/_dispatch/c", folder / "c")
    (tmp_path / "setup.py").touch()
    monkeypatch.setattr(extension, "__file__", str(folder / "extension.py"))
    return folder / "c"


def test_it_is_whole_when_it_is_imported_again(monkeypatch):
    first = importlib.import_module("aioqnn._dispatch._core")
    monkeypatch.delitem(sys.modules, first.__name__)
    monkeypatch.delattr(aioqnn._dispatch, "_core")
    second = extension.compiled()
    assert second is not first and vars(second).keys() >= vars(first).keys()
    assert second.CallLog(ModelLog("from the first import"), 3).priority == 3


def test_a_build_of_the_same_sources_is_used(sources):
    assert extension.wanted()


@pytest.mark.parametrize("name", ["queue.c", "api.h"])
def test_a_build_of_other_sources_is_not_used(sources, name, monkeypatch, caplog):
    (sources / name).write_bytes((sources / name).read_bytes() + b"int more;\n")
    assert not extension.wanted()
    assert "pip install -e ." in caplog.text and "pip install -e ." in extension.why_unused()
    monkeypatch.setenv("AIOQNN_DISPATCH", "c")
    with pytest.raises(aioqnn.InputError, match="built from other sources"):
        extension.wanted()


def test_an_installed_package_may_have_lost_its_sources(sources, tmp_path):
    (tmp_path / "setup.py").unlink()
    (sources / "queue.c").unlink()
    assert extension.wanted()
