"""ONNX models that compile, and would give wrong results without a word."""

import re

import numpy as np
import pytest

import aioqnn
from aioqnn import InputError, ModelError
from aioqnn._model.host_work import log_host_work
from aioqnn._model.options import ModelOptions
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from tests.support import models
from tests.support.models import node


def on_integers(folder, nodes, weights):
    """A model from "x" to "y", each 4,096 int64."""
    tensor = ("i8", (4096,))
    return models.build(folder / "m.onnx", nodes, {"x": tensor}, {"y": tensor}, weights)


@pytest.mark.parametrize(
    "op_type, constant, cause",
    [("Min", 2**63 - 1, "fit int32"), ("Max", -(2**63), "fit int32")],
)
@pytest.mark.uses_host
async def test_an_op_that_the_htp_gets_wrong_is_mended_or_named(tmp_path, op_type, constant, cause):
    nodes, x = [node(op_type, "x c", "y", "/head/op")], {"x": np.arange(-96, 4000)}
    weights = {"c": np.int64(constant)}
    model = on_integers(tmp_path, nodes, weights)
    async with aioqnn.Backend() as backend:
        for _ in ("miss", "hit"):
            with pytest.raises(ModelError, match=f'{op_type} "/head/op" .*{cause}'):
                await backend.load(model, fallback=None)
        for options, is_right in (({}, True), ({"fallback": None, "verify": False}, False)):
            outputs = await (await backend.load(model, **options)).graph().execute(x)
            assert np.array_equal(outputs["y"], model.reference(x)["y"]) == is_right


async def test_a_large_or_rearranged_constant_counts_and_clips_bound_does_not(tmp_path):
    nodes = [
        node("Clip", "x zero most", "clipped", "clip"),
        node("Add", "clipped large", "sum", "add"),
        node("Unsqueeze", "most axes", "row", "unsqueeze"),
        node("Min", "sum row", "y", "min"),
    ]
    weights = {"zero": 0, "most": 2**63 - 1, "axes": [0], "large": np.full(4096, 2**40)}
    model = on_integers(tmp_path, nodes, weights)
    with pytest.raises(ModelError, match=r'results\. Add "add" .* Min "min" '):
        async with aioqnn.open_graph(model, fallback=None):
            pass


async def test_clip_takes_the_largest_int64_for_no_bound(tmp_path):
    nodes, x = [node("Clip", "x zero most", "y", "clip")], np.arange(-96, 4000) * 999
    weights = {"zero": 0, "most": 2**63 - 1}
    model = on_integers(tmp_path, nodes, weights)
    async with aioqnn.open_graph(model, fallback=None) as graph:
        np.testing.assert_array_equal((await graph.execute(x))["y"], x.clip(0))


async def test_the_remedy_is_right_and_arithmetic_on_shapes_is_no_cause(tmp_path):
    nodes = [
        node("Shape", "x", "shape", "shape"),
        node("Mod", "shape big", "rest", "mod"),
        node("Min", "rest most", "n", "min"),
        node("Div", "x n", "whole", "div"),
        node("Mul", "whole n", "taken", "mul"),
        node("Sub", "x taken", "y", "sub"),
    ]
    weights, x = {"big": np.int64(4016), "most": np.int64(2**63 - 1)}, np.arange(4096) * 9
    model = on_integers(tmp_path, nodes, weights)
    async with aioqnn.open_graph(model) as graph:
        np.testing.assert_array_equal((await graph.execute(x))["y"], x % 80)


@pytest.fixture
def external(tmp_path):
    """A model, and the file of its weights."""
    model = models.matmul(tmp_path / "m.onnx", 256, save_as_external_data=True, location="m.bin")
    return model, tmp_path / "m.bin"


async def test_weights_from_an_unfinished_download(external, target):
    model, weights = external
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(ModelError, match=r"m\.bin ends in a long run of zeros.* verify=False"):
        await prepare(model, target)
    await prepare(model, target, options=ModelOptions(verify=False))
    weights.write_bytes(b"<!DOCTYPE html>".ljust(len(whole)))
    with pytest.raises(ModelError, match=r"m\.bin is a web page"):
        await prepare(model, target)


async def test_an_export_never_replaces_the_models_weights(external, target):
    model, weights = external
    before = weights.read_bytes()
    with pytest.raises(InputError, match="part of the model itself"):
        await export(await prepare(model, target), weights, format="binary")
    assert weights.read_bytes() == before


async def test_a_float_model_for_a_chip_without_floats(tmp_path, caplog):
    model, target = models.matmul(tmp_path / "m.onnx"), await make_target(soc="QCS6490")
    with pytest.raises(ModelError, match=r"has only integers\. Quantize"):
        await prepare(model, target, options=ModelOptions(fallback=None))
    log_host_work(await prepare(model, target), "m")
    assert re.search(r"m runs wholly on the host.* has only integers\. Quantize", caplog.text)
