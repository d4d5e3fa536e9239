"""Padding must not change the answer, and the load says so where it does."""

import numpy as np
import pytest

import aioqnn
from aioqnn.formats import Cut, cut_back
from aioqnn.formats._compile import child
from aioqnn.formats._compile.padding.findings import Findings
from aioqnn.formats._compile.padding.probe import probe
from aioqnn.formats._model.source import Source
from aioqnn.formats._onnx.lists import checked_lists
from aioqnn.formats._onnx.reader import Value
from tests.support.models import build, node

from .conftest import DIMS, PAD, sentence


async def test_a_model_that_sees_its_padding_is_warned_of_on_every_load(encoder, monkeypatch):
    words = 'Padding from length=2 to length=4 changes output "seen"'
    async with aioqnn.Backend() as backend:
        with pytest.warns(aioqnn.AccuracyWarning, match=words):
            await backend.load(encoder, dims=DIMS)
        monkeypatch.delattr(child, "run")
        with pytest.warns(aioqnn.AccuracyWarning, match=words):
            context = await backend.load(encoder, dims=DIMS)
        assert [culprit.kind for culprit in context.accuracy.culprits] == ["padding"]
        assert (await backend.load(encoder, dims=DIMS, verify=False)).accuracy is None
        monkeypatch.undo()
        with pytest.raises(aioqnn.ModelError, match=words):
            await backend.load(encoder, dims=DIMS, verify=True)


async def test_inputs_to_verify_with_may_be_of_any_length(encoder):
    async with aioqnn.Backend() as backend:
        context = await backend.load(encoder, dims=DIMS, pad=PAD, verify=sentence(6))
        assert context.accuracy.ok
        assert set(context.accuracy.outputs) == {"columns", "pooled", "seen"}
        with pytest.raises(aioqnn.InputError, match="the largest that is loaded is 8"):
            await backend.load(encoder, dims=DIMS, verify=sentence(9))
        wrapping = sentence(6) | {"ids": np.full((1, 6), 2**63, np.uint64)}
        with pytest.raises(aioqnn.InputError, match="its values do not fit"):
            await backend.load(encoder, dims=DIMS, verify=wrapping)


def probed(tmp_path, nodes, dims, weights=None):
    """The findings for a model from "x" to "y", whose compiled shapes the CPU stands in for."""
    shape = ("b", 1, "n")
    model = build(
        tmp_path / "m.onnx", nodes, {"x": ("float32", shape)}, {"y": ("float32", None)}, weights
    )
    sizes, largest = checked_lists("m", "m", [Value("x", np.dtype("f4"), shape)], dims, None)

    def output(size):
        its = largest | dict(zip(sizes.lists, size, strict=True))
        return model.reference({"x": np.ones((its["b"], 1, its["n"]), np.float32)})["y"]

    seen = {size: {"y": output(size).shape} for size in reversed(sizes.each())}
    return probe(Source.of(model.path), "m", sizes, largest, seen, []), output


@pytest.mark.parametrize("sizes", [[32], [32, 64], [30, 47, 64]])
@pytest.mark.parametrize(
    ("op", "width", "attributes"),
    [
        ("Conv", 3, {}),
        ("Conv", 3, {"strides": [2], "pads": [1, 1]}),
        ("Conv", 2, {"strides": [2]}),
        ("Conv", 7, {"strides": [5]}),
        ("ConvTranspose", 4, {"strides": [3]}),
    ],
)
def test_scaled_and_strided_axes_are_cut_back_exactly(tmp_path, sizes, op, width, attributes):
    weights = {"w": np.ones((1, 1, width), np.float32)}
    nodes = [node(op, "x w", "y", **attributes)]
    found, output = probed(tmp_path, nodes, {"b": 1, "n": sizes}, weights)
    assert (found.uncut, found.culprits) == ({}, ())
    whole = output((sizes[-1],))
    for length in range(width, sizes[-1], 3):
        assert cut_back(whole, found.cuts["y"], (length,)).shape == output((length,)).shape


def test_an_axis_that_mixes_two_dimensions_is_ambiguous(tmp_path):
    nodes = [node("Flatten", "x", "y", axis=0)]
    found, _ = probed(tmp_path, nodes, {"b": [1, 2], "n": [4, 8]})
    assert found.cuts == {}
    assert "axis 1 is 2 at b=1,n=2" in found.uncut["y"]
    assert "ambiguous" in found.uncut["y"]


def test_a_mean_over_padding_is_found_and_noise_is_not_blamed_on_it(tmp_path):
    dims = {"b": 1, "n": [4, 8]}
    [culprit] = probed(tmp_path, [node("ReduceMean", "x", "y")], dims)[0].culprits
    assert 'changes output "y" by 50.0% of its peak' in culprit.cause
    found, _ = probed(tmp_path, [node("RandomNormalLike", "x", "y")], dims)
    assert (found.culprits, found.unchecked) == ((), "its outputs are random")


def test_findings_of_version_1_still_open():
    saved = (
        b'{"version": 1, "cuts": {"y": [[2, 0, 1, 1, 2]]}, "uncut": {"z": "why"}, '
        b'"culprits": [["", "", "cause", "remedy", "padding"]], "unchecked": ""}'
    )
    found = Findings.from_bytes(saved)
    assert (found.cuts, found.culprits[0].cause) == ({"y": (Cut(2, 0, 1, 1, 2),)}, "cause")
    assert found.to_bytes() == saved


def test_an_axis_that_shrinks_only_for_very_short_inputs_is_found(tmp_path):
    bounds = {"start": np.array([0]), "end": np.array([3]), "axis": np.array([2])}
    nodes = [node("Slice", "x start end axis", "y")]
    [culprit] = probed(tmp_path, nodes, {"b": 1, "n": [16, 64]}, bounds)[0].culprits
    assert 'n=1 to n=16 changes output "y" from shape (1, 1, 1) to (1, 1, 3)' in culprit.cause


def test_an_axis_that_is_squeezed_away_at_length_one_is_no_fault(tmp_path):
    found, _ = probed(tmp_path, [node("Squeeze", "x", "y")], {"b": 1, "n": [16, 64]})
    assert (found.cuts, found.culprits) == ({"y": (Cut(0, 0),)}, ())


def test_an_input_shorter_than_a_pools_window_is_no_fault(tmp_path):
    nodes = [node("MaxPool", "x", "y", kernel_shape=[2], strides=[2])]
    found, _ = probed(tmp_path, nodes, {"b": 1, "n": [16, 64]})
    assert (found.uncut, found.culprits) == ({}, ())
