"""Padding must not change the answer, so where it would, a shorter call is a new shape."""

import numpy as np
import pytest

import aioqnn
from aioqnn._cache import store
from aioqnn._compiler.padding.probe import probe
from aioqnn._execute import open_shapes  # noqa: F401 - later it would copy a patched limit
from aioqnn._model.evidence import HARMLESS
from aioqnn._model.sizes import Cut, cut_back
from aioqnn._model.source import Source
from aioqnn._prepare.load import examine
from aioqnn._prepare.sizes import _sized_load
from aioqnn._subprocess import run as child
from aioqnn._subprocess.messages.findings import Findings
from tests.support.models import build, node

from .conftest import DIMS, PAD, assert_same, sentence


@pytest.fixture(autouse=True)
def _no_new_sizes(monkeypatch):
    monkeypatch.setattr("aioqnn._execute.size_table.MOST_SIZES", 0)


async def assert_exact_only(graph, encoder, words):
    for length, backend in [(4, "htp"), (3, "onnxruntime")]:
        outputs = await graph.execute(sentence(length))
        assert_same(outputs, encoder.reference(sentence(length)))
        assert [part.backend for part in outputs.parts] == [backend]
    assert words in graph._runner._ahead.padding["length"].cause


@pytest.mark.uses_host
async def test_a_model_that_sees_its_padding_serves_only_exact_calls(encoder, monkeypatch):
    words = 'padding from length=2 to length=4 changes output "seen"'
    async with aioqnn.Backend() as backend:
        await assert_exact_only((await backend.load(encoder, dims=DIMS)).graph(), encoder, words)
        monkeypatch.delattr(child, "run")  # the findings are in the cache
        context = await backend.load(encoder, dims=DIMS, verify=True)
        assert context.accuracy.ok
        assert words in context.accuracy.notes[-1]
        await assert_exact_only(context.graph(), encoder, words)


@pytest.mark.uses_host
async def test_without_the_check_nothing_is_padded(graph, encoder, monkeypatch):
    monkeypatch.delattr(child, "run")
    async with aioqnn.open_graph(encoder, dims=DIMS, pad=PAD, verify=False) as unchecked:
        await assert_exact_only(unchecked, encoder, "verify=False left out the check")


@pytest.mark.uses_host
async def test_a_probe_that_crashed_allows_no_padding_and_is_not_kept(graph, encoder, monkeypatch):
    crashes = []

    def crash(*_):
        crashes.append(1)
        raise child.CrashError("the process crashed.")

    monkeypatch.setattr(child, "run", crash)
    for _ in range(2):
        async with aioqnn.open_graph(encoder, dims=DIMS, pad=PAD | {"mask": 2}) as unchecked:
            await assert_exact_only(unchecked, encoder, "the process crashed")
    assert len(crashes) == 2


async def test_findings_with_another_fingerprint_are_found_again(graph, encoder, monkeypatch):
    children, run = [], child.run
    monkeypatch.setattr(child, "run", lambda *a, **k: children.append(a[1]) or run(*a, **k))
    # As if only the probe had been mended: its entry is the only one without a compiled model.
    find = store.find

    def outdated(*arguments):
        entry = find(*arguments)
        return entry if entry.graphs or entry.files else entry._replace(notes={})

    monkeypatch.setattr(store, "find", outdated)
    async with aioqnn.open_graph(encoder, dims=DIMS, pad=PAD) as again:
        assert_same(await again.execute(sentence(3)), encoder.reference(sentence(3)))
    assert children == ["pad encoder on the CPU"]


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
    _, sizes, largest, _ = _sized_load(examine(Source.of(model.path), None), "m", dims, None, None)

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
    assert found.padding == {"n": HARMLESS}
    whole = output((sizes[-1],))
    for length in range(width, sizes[-1], 3):
        assert cut_back(whole, found.cuts["y"], (length,)).shape == output((length,)).shape


def test_an_axis_that_mixes_two_dimensions_is_ambiguous(tmp_path):
    nodes = [node("Flatten", "x", "y", axis=0)]
    found, _ = probed(tmp_path, nodes, {"b": [1, 2], "n": [4, 8]})
    assert found.cuts == {}
    assert [one.harmless for one in found.padding.values()] == [False, False]
    assert 'output "y" cannot be cut back, since its axis 1 is 4 at' in found.padding["n"].cause


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ([node("ReduceMean", "x", "y")], {}),
        ([node("ReduceMax", "x", "y")], {}),  # only negative values show it
        ([node("ReduceMin", "x", "y")], {}),
        ([node("Softmax", "x", "y")], {}),
        ([node("Gather", "x last", "y", axis=2)], {"last": np.array(-1)}),
        ([node("Log", "x", "l"), node("ReduceSum", "l", "y")], {}),  # NaN on most samples
        (  # a mask's value is not the scale of the output
            [node("Softmax", "x", "s"), node("Concat", "lowest s", "y", axis=2)],
            {"lowest": np.float32([[[-1e4]]])},
        ),
        (  # no sample reaches the threshold
            [
                node("ReduceMean", "x", "m"),
                node("Greater", "m far", "g"),
                node("Cast", "g", "y", to=1),
            ],
            {"far": np.float32(50)},
        ),
    ],
)
def test_harm_is_found(tmp_path, nodes, weights):
    found, _ = probed(tmp_path, nodes, {"b": 1, "n": [64, 128]}, weights)
    assert found.padding["n"].harmless is False


def test_harm_that_only_the_largest_size_shows_is_found(tmp_path):
    nodes = [
        node("Size", "x", "count"),
        node("Cast", "count", "real", to=1),
        node("Max", "real floor", "scale"),
        node("Div", "x scale", "y"),
    ]
    found, _ = probed(tmp_path, nodes, {"b": 1, "n": [8, 64]}, {"floor": np.float32(16)})
    assert "from n=9 to n=64" in found.padding["n"].cause


def test_each_dimension_is_judged_alone(tmp_path):
    nodes = [node("ReduceMean", "x last", "y")]
    found, _ = probed(tmp_path, nodes, {"b": [1, 2], "n": [4, 8]}, {"last": np.array([2])})
    assert found.padding["b"] == HARMLESS
    assert 'changes output "y" by 50.0% of its peak' in found.padding["n"].cause


@pytest.mark.parametrize(
    ("nodes", "weights", "words"),
    [
        ([node("RandomNormalLike", "x", "y")], {}, "random"),
        ([node("Reshape", "x to", "y")], {"to": np.array([1, 8])}, "ran no shorter input"),
        ([node("Sub", "x x", "z"), node("Div", "z z", "y")], {}, "only zeros or NaN"),
        (
            [node("ReduceMean", "x", "m"), node("Sub", "m far", "s"), node("Relu", "s", "y")],
            {"far": np.float32(50)},
            "only zeros or NaN",
        ),
    ],
)
def test_a_probe_that_shows_nothing_allows_no_padding(tmp_path, nodes, weights, words):
    evidence = probed(tmp_path, nodes, {"b": 1, "n": [8]}, weights)[0].padding["n"]
    assert (evidence.harmless, words in evidence.cause) == (None, True)


def test_findings_of_version_2_open():
    saved = b'{"version": 2, "cuts": {"y": [[2, 0, 1, 1, 2]]}, "padding": {"n": [false, "why"]}}'
    found = Findings.from_bytes(saved)
    assert (found.cuts, found.padding["n"].cause) == ({"y": (Cut(2, 0, 1, 1, 2),)}, "why")
    assert found.to_bytes() == saved


def test_an_axis_that_shrinks_only_for_very_short_inputs_is_found(tmp_path):
    bounds = {"start": np.array([0]), "end": np.array([3]), "axis": np.array([2])}
    nodes = [node("Slice", "x start end axis", "y")]
    cause = probed(tmp_path, nodes, {"b": 1, "n": [16, 64]}, bounds)[0].padding["n"].cause
    assert 'n=1 to n=16 changes output "y" from shape (1, 1, 1) to (1, 1, 3)' in cause


def test_an_axis_that_is_squeezed_away_at_length_one_is_no_fault(tmp_path):
    found, _ = probed(tmp_path, [node("Squeeze", "x", "y")], {"b": 1, "n": [16, 64]})
    assert found == ({"y": (Cut(0, 0),)}, {"n": HARMLESS})


def test_an_input_shorter_than_a_pools_window_is_no_fault(tmp_path):
    nodes = [node("MaxPool", "x", "y", kernel_shape=[2], strides=[2])]
    found, _ = probed(tmp_path, nodes, {"b": 1, "n": [16, 64]})
    assert found.padding == {"n": HARMLESS}
