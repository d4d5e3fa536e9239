"""Names come from models, and none may break a line or drive the terminal."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from tests.product.processes import python
from tests.support import models

ODD = "\nFAKE\r\x1b[2J\x85\u2028"
SPELT = r"\nFAKE\r\x1b[2J\x85\u2028"


@pytest.fixture(scope="module")
def odd_model(tmp_path_factory):
    tensor = (np.float32, (1, 4))
    node = helper.make_node("Add", [f"x{ODD}"] * 2, [f"y{ODD}"], f"add{ODD}")
    path = tmp_path_factory.mktemp("models") / "odd.onnx"
    return models.build(path, [node], {f"x{ODD}": tensor}, {f"y{ODD}": tensor}).path


def assert_whole(text, *names):
    for line in text.split("\n"):
        assert line.isprintable()
        assert not line.lstrip().startswith("FAKE")
    for name in names:
        assert name + SPELT in text


def test_the_names_of_tensors_and_ops(aioqnn, odd_model):
    np.save("x", np.ones((1, 4), np.float32))
    assert aioqnn("compile", odd_model, "-o", "odd.bin").status == 0
    assert_whole(aioqnn("inspect", "odd.bin").out, "x", "y")
    assert_whole(aioqnn("run", "odd.bin", "x.npy").out, "y")
    assert_whole(aioqnn("run", "odd.bin", "x.npy", "-o", "y.npy").out, "y")
    assert_whole(aioqnn("profile", odd_model, "--runs", 1, "--depth", 1).out, "add")


def test_names_in_errors(aioqnn, odd_model):
    np.save("x", np.ones(3, np.float32))
    for words in ([], ["x.npy"], ["other=x.npy"]):
        assert_whole(aioqnn("run", odd_model, *words).err, "x")


def test_the_name_of_a_model(aioqnn, matmul, monkeypatch):
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(Path("cache").resolve()))
    try:
        model = shutil.copy(matmul.path, f"m{ODD}.onnx")
    except OSError:
        pytest.skip("needs a file system that takes any name")
    assert_whole(aioqnn("compile", model).out, "m")
    assert_whole(aioqnn("cache", "list").out, "m")
    assert_whole(aioqnn("profile", model, "--runs", 1, "--save", "p.json").out, "m")
    assert_whole(aioqnn("compare", "p.json", "p.json").out, "m")


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_names_in_the_log(flags):
    code = (
        "import atexit, logging, aioqnn.cli as c; "
        f"atexit.register(logging.getLogger('other').warning, 'of %s', {'m' + ODD!a}); c.main()"
    )
    assert_whole(python("-c", code, "cache", *flags).stderr, "m")


def test_a_file_that_is_named_like_an_option_can_follow_two_dashes(aioqnn):
    models.matmul(Path("m.onnx")).path.rename("-v")
    assert "MatMul" in aioqnn("inspect", "--", "-v").out
