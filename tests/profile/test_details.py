"""Modules, shapes and dtypes, from a compile to a report."""

import json

import numpy as np
import pytest
from onnx import helper

import aioqnn
from aioqnn.cli.app import invoke
from aioqnn.profile import Profile
from aioqnn.profile._findings import _norms
from aioqnn.profile._op import shapes_text
from tests.support import models, needs
from tests.support.models import node

# The norm is left in pieces on the NPU, on purpose.
AS_WRITTEN = ["--no-verify", "--no-rewrite", "--fallback", "none"]


def in_module(made, *modules):
    helper.set_metadata_props(made, {"pkg.torch.onnx.name_scopes": repr(["", *modules, "call"])})
    return made


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """A convolution and its Relu, a norm in pieces, and an op that the backend lacks."""
    nodes = [
        in_module(node("Conv", "x w", "c", "node_conv"), "net", "net.stem"),
        in_module(node("Relu", "c", "r", "node_relu"), "net", "net.act"),
        node("Mul", "r r", "squares", "square"),
        node("ReduceMean", "squares axes", "mean", "mean"),
        node("Add", "mean eps", "safe", "eps"),
        node("Sqrt", "safe", "root", "root"),
        node("Div", "r root", "y", "divide"),
    ]
    weights = {"w": np.ones((16, 4, 3, 3), np.float32) / 64, "eps": np.float32(0.01), "axes": [1]}
    folder, tensor = tmp_path_factory.mktemp("net"), (np.float32, (1, 16, 6, 6))
    given = {"x": (np.float32, (1, 4, 8, 8))}
    last = in_module(node("Acos", "r", "z", "node_acos"), "head")
    return (
        models.build(folder / "net.onnx", nodes, given, {"y": tensor}, weights),
        models.build(folder / "split.onnx", [*nodes[:2], last], given, {"z": tensor}, weights),
    )


def assert_knows_the_convolution(profile):
    [conv] = (op for op in profile.ops if op.name == "node_conv" and op.type == "Conv2d")
    assert (conv.module, conv.dtype) == ("net.stem", "float32")
    assert conv.input_shapes[:2] == ((1, 8, 8, 4), (3, 3, 4, 16))  # channels last
    assert conv.output_shapes == ((1, 6, 6, 16),)


@pytest.fixture
def compiled(net, tmp_path):
    path = tmp_path / "compiled.onnx"
    assert invoke(["compile", str(net[0].path), "-o", str(path), *AS_WRITTEN]) == 0
    return path


async def test_details_pass_through_every_stored_form(net, compiled, tmp_path):
    model = net[0]
    async with aioqnn.Backend(profile="detailed") as backend:
        cached = await backend.load(model, verify=False, rewrite=False, fallback=None)
        assert cached.profile.cache == "hit"
        with pytest.raises(
            aioqnn.ModelError, match=r'Mul "square".*Compile it again.*verify=False'
        ):
            await backend.load(compiled)  # its report names the hazard that was left in
        for context in (cached, await backend.load(compiled, verify=False)):
            profile = (await context.graph().execute(model.sample())).profile
            assert_knows_the_convolution(profile)
    assert profile.queued > 0
    profile.save(tmp_path / "saved.json")
    saved = Profile.load(tmp_path / "saved.json")
    assert_knows_the_convolution(saved)
    assert {row.name for row in saved.by_module(1)} == {"net", "(none)"}
    assert "net.stem" in saved.table() and "1x8x8x4, 3x3x4x16" in saved.to_html()
    added = {op.type for op in saved.ops if op.inserted}
    assert added == {"Transpose"}

    pieces = {saved.ops[at].name for at in _norms(saved.ops)}
    assert pieces == {"square", "mean", "eps", "root", "divide"}


@pytest.mark.uses_host
async def test_a_model_of_parts_has_them_on_both_sides(net):
    options = {"fallback": "cpu", "verify": False, "profile": "detailed"}
    async with aioqnn.open_graph(net[1], **options) as graph:
        profile = (await graph.execute(net[1].sample())).profile
    assert_knows_the_convolution(profile)
    [acos] = (op for op in profile.ops if op.host)
    assert (acos.module, acos.output_shapes, acos.dtype) == ("head", ((1, 16, 6, 6),), "float32")


async def test_pytorchs_default_exporter():
    path = needs.public_folder("AIOQNN_SAMPLES") / "exports" / "bert_dynamo.onnx"
    dims = {"batch_size": 1, "sequence_length": 4}
    async with aioqnn.open_graph(path, dims=dims, verify=False, profile="detailed") as graph:
        ones = {name: np.ones((1, 4), np.int64) for name in graph.inputs}
        modules = {op.name: op.module for op in (await graph.execute(ones)).profile.ops}
    assert modules["node_MatMul_107"] == "model.encoder.layer.0.attention.self.value"


def test_bench_shows_the_cpu_beside_the_backend(net, compiled, capsys):
    words = ["--baseline", "cpu", "--calls", "2", "-c", "1,2", *AS_WRITTEN]
    capsys.readouterr()
    assert invoke(["bench", str(net[0].path), *words, "--json"]) == 0
    theirs = json.loads(capsys.readouterr().out)["baseline"]["results"]
    assert [(each["concurrency"], each["calls"]) for each in theirs] == [(1, 2), (2, 2)]
    assert invoke(["bench", str(net[0].path), *words]) == 0
    assert capsys.readouterr().out.count("ONNX Runtime CPU") == 2
    assert invoke(["bench", str(compiled), *words]) == 2
    assert "needs a plain ONNX model" in capsys.readouterr().err


def test_a_size_that_depends_on_the_data_shows_as_unknown():
    assert shapes_text(((2, -1), (), (0,))) == "2x?, scalar, 0"
