"""The commands with several sizes, and `inspect` on a model that has none yet."""

import asyncio
import shlex

import numpy as np
import pytest

import aioqnn
from aioqnn.cli.parameters import parse_dims
from aioqnn.cli.remedies import in_command_terms
from tests.support import models
from tests.support.models import build, node

from .conftest import sentence

SIZES = ["--dim", "length=4,8,batch=1", "--pad", "ids=3"]


def test_lists_stand_beside_several_names():
    assert parse_dims(["a=1,b=16, 64,2c=3", "d=[4]"]) == {"a": 1, "b": [16, 64], "2c": 3, "d": [4]}


@pytest.mark.parametrize(
    ("python", "typed"),
    [
        ('Allow that with fallback="cpu".', "Allow that with --fallback cpu."),
        ("(or verify=False), rewrite=False", "(or --no-verify), --no-rewrite"),
        ('as in dims={"a": 1, "b": [16, 64]}.', "as in --dim a=1 --dim b=16,64."),
        ('dims={"b": [16]} and pad={"x": -1}', "--dim 'b=[16]' and --pad x=-1"),
        ("once, as `await graph.ready()` does, and", "once, by keeping the command running, and"),
        ('input "dims" of dims.onnx', 'input "dims" of dims.onnx'),
    ],
)
def test_remedies_read_as_options(python, typed):
    assert in_command_terms(python) == typed


def test_run_bench_and_profile_take_any_length(command, encoder):
    np.savez("in.npz", **sentence(3))
    np.save("ids.npy", sentence(3)["ids"])
    sentence(3)["mask"].tofile("mask.raw")
    [result] = command(
        "run", encoder.path, "ids=ids.npy", "mask=mask.raw", *SIZES, "--json"
    ).json()["results"]
    for name, expected in encoder.reference(sentence(3)).items():
        np.testing.assert_allclose(result[name]["values"], expected, atol=0.01)
    refused = command("run", encoder.path, "ids=mask.raw", "mask=mask.raw", *SIZES)
    assert (refused.status, "Give a .npy file" in refused.err) == (2, True)
    assert command("bench", encoder.path, "--calls", 1, "-c", 1, *SIZES).status == 0
    profiled = command("profile", encoder.path, "--runs", 1, "--input", "in.npz", *SIZES)
    assert "length=4 (25% padding)" in profiled.out


def test_too_many_sizes_are_refused(command, encoder):
    lengths = ",".join(map(str, range(1, 20_000)))
    refused = command("compile", encoder.path, "--dim", f"batch=1,length={lengths}")
    assert (refused.status, "64 is the most" in refused.err) == (2, True)


def test_compile_writes_a_file_for_each_size(command, encoder):
    report = command("compile", encoder.path, *SIZES, "--json").json()
    assert report["files"] == ["encoder_ctx_4.onnx", "encoder_ctx_8.onnx"]
    [graph] = command("inspect", report["files"][0], "--json").json()["graphs"]
    assert graph["inputs"][0]["shape"] == [1, 4]
    refused = command("run", report["files"][0], *SIZES)
    assert (refused.status, "lists in --dim are for ONNX" in refused.err) == (2, True)


def test_inspect_gives_a_command_that_loads_the_model(command, encoder):
    report = command("inspect", encoder.path, "--json").json()
    assert (report["format"], report["soc"], report["quantization"]) == ("ONNX", None, None)
    assert report["size"] == encoder.path.stat().st_size
    assert report["dims"] == {"batch": 1, "length": 128}
    assert report["ops"] == {
        "Gather": 2,
        "Transpose": 1,
        "Unsqueeze": 1,
        "MatMul": 1,
        "ReduceSum": 1,
    }
    assert report["graphs"][0]["inputs"][0]["shape"] == ["batch", "length"]
    text = command("inspect", encoder.path).out
    assert all(words in text for words in (report["command"], "2 Gather", "(batch, length)"))
    words = shlex.split(report["command"].replace("\\", "/"))
    assert command(*words[1:], "--calls", 1, "-c", 1, "--no-verify").status == 0


def test_inspect_tells_quantization_and_guesses_an_image(tmp_path):
    assert asyncio.run(aioqnn.inspect(models.qdq_cnn(tmp_path / "q.onnx"))).quantization == "QDQ"
    nodes = [node("DynamicQuantizeLinear", "x", "y scale zero")]
    model = build(
        tmp_path / "d.onnx", nodes, {"x": ("float32", [None] * 4)}, {"y": ("uint8", None)}
    )
    info = asyncio.run(aioqnn.inspect(model))
    assert info.dims == {"x[0]": 1, "x[1]": 3, "x[2]": 224, "x[3]": 224}
    assert info.quantization == "dynamic"


def test_a_model_for_the_host_alone_is_not_called_compiled(command, tmp_path):
    inputs, outputs = {"x": ("float32", [2, 2])}, {"y": ("float32", [])}
    model = build(tmp_path / "m.onnx", [node("Det", "x", "y")], inputs, outputs)
    report = command("compile", model.path, "--fallback", "cpu", "--no-verify", "--json").json()
    assert (report["format"], report["size"]) == ("ONNX", (tmp_path / "m_ctx.onnx").stat().st_size)
    assert command("inspect", "m_ctx.onnx", "--json").json()["format"] == "ONNX"
