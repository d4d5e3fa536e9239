"""A larger batch runs in slices only if the check has shown that the rows are independent."""

import numpy as np
import onnx
import pytest

import aioqnn
from aioqnn._compiler.padding.rows import probe_rows
from aioqnn._model.evidence import HARMLESS, Evidence
from aioqnn._model.options import ModelOptions
from aioqnn._model.source import Source
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from aioqnn._subprocess import run as child
from aioqnn.options import Options
from tests.support.models import build, node

WEIGHTS = {
    "w": np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32),
    "zero": np.array(0),
    "zeros": np.array([0]),
    "four": np.array([4]),
    "flat": np.array([1, -1]),
    "split": np.array([1, 2, 4]),
    "column": np.array([8, 1]),
}


def model_of(path, nodes, rows="rows", out="float32"):
    used = {name for one in nodes for name in one.input}
    weights = {name: one for name, one in WEIGHTS.items() if name in used}
    return build(path, nodes, {"x": ("float32", [rows, 8])}, {"y": (out, None)}, weights)


def probed(tmp_path, nodes, rows, out="float32"):
    model = model_of(tmp_path / "m.onnx", nodes, rows, out)
    return probe_rows(Source.of(model.path), "m", {} if rows == 1 else {"rows": 1})


@pytest.mark.parametrize("rows", [1, "rows"])
@pytest.mark.parametrize(
    "nodes",
    [
        [node("Softmax", "x", "y", axis=0)],
        [node("CumSum", "x zero", "y")],
        [node("ReduceMax", "x", "m"), node("Div", "x m", "y")],
        [node("Reshape", "x split", "r"), node("Softmax", "r", "y", axis=0)],
        [node("ReduceSum", "x zeros", "y")],
        [node("Slice", "x zeros four zeros", "y")],  # only a longer batch shows it
        [node("RandomNormalLike", "x", "y")],
    ],
)
def test_rows_that_depend_on_each_other_are_found(tmp_path, nodes, rows):
    found = probed(tmp_path, nodes, rows)
    assert not found.harmless
    assert found.cause


@pytest.mark.parametrize(
    ("nodes", "rows"),
    [
        ([node("MatMul", "x w", "h"), node("Softmax", "h", "y")], "rows"),
        ([node("Log", "x", "y")], 1),
        ([node("Reshape", "x flat", "r"), node("MatMul", "r w", "y")], 1),
        ([node("Reshape", "x flat", "y")], 1),
        ([node("Reshape", "x split", "r"), node("Softmax", "r", "y")], 1),
    ],
)
def test_independent_rows_are_shown_to_be(tmp_path, nodes, rows):
    assert probed(tmp_path, nodes, rows) == HARMLESS


def test_an_open_axis_that_is_flattened_is_no_batch(tmp_path):
    assert probed(tmp_path, [node("Reshape", "x flat", "y")], "rows").harmless is False


def test_a_model_that_takes_no_more_rows_shows_nothing(tmp_path):
    found = probed(tmp_path, [node("Reshape", "x column", "y")], 1)
    assert (found.harmless, "cannot run it on more rows" in found.cause) == (None, True)


def test_an_index_is_judged_by_its_scores(tmp_path):
    """Taking a row's own peak or the batch's from it leaves the largest in the same place."""
    nodes = [node("ReduceMax", "x", "m"), node("Sub", "x m", "s"), node("ArgMax", "s", "y", axis=1)]
    assert 'tensor "s"' in probed(tmp_path, nodes, "rows", "int64").cause


def test_evidence_of_version_1_opens_and_no_other_is_believed():
    saved, unknown = '{"version": 1, "harmless": false, "cause": "why"}', Evidence(None)
    assert Evidence.from_text(saved, unknown) == Evidence(False, "why")
    assert Evidence(False, "why").to_text() == saved
    for text in ("", "[]", HARMLESS.to_text().replace("1", "2"), saved.replace("false", '"no"')):
        assert Evidence.from_text(text, unknown) is unknown


VOUCHED = Options(batch_multiples=True)
X = np.random.default_rng(1).normal(size=(3, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "apart.onnx"
    return model_of(path, [node("MatMul", "x w", "h"), node("Softmax", "h", "y")], 1)


@pytest.fixture(scope="module")
def across(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "across.onnx"
    return model_of(path, [node("MatMul", "x w", "h"), node("Softmax", "h", "y", axis=0)], 1)


async def assert_sliced(source, model, backends=("htp",), **options):
    expected = np.concatenate([model.reference({"x": row[None]})["y"] for row in X])
    async with aioqnn.open_graph(source, **options) as graph:
        assert tuple(part.backend for part in graph.parts) == backends
        np.testing.assert_allclose((await graph.execute(X))["y"], expected, atol=0.01)


async def assert_refused(source, words, **options):
    async with aioqnn.open_graph(source, **options) as graph:
        await graph.execute(X[:1])
        with pytest.raises(aioqnn.InputError, match=words):
            await graph.execute(X)


async def test_what_the_check_found_decides_and_a_cached_load_knows_it(apart, across, monkeypatch):
    children, run = [], child.run
    monkeypatch.setattr(child, "run", lambda *a, **k: children.append(a[1]) or run(*a, **k))
    words = 'running the rows apart changes output "y"'
    for _ in range(2):
        await assert_sliced(apart, apart)
        await assert_refused(across, words)
    await assert_refused(across, words, options=VOUCHED)
    await assert_refused(across, words, options=VOUCHED, verify=False)
    await assert_refused(apart, "verify=False left out the check", verify=False)
    await assert_sliced(apart, apart, verify=False, options=VOUCHED)
    assert len(children) <= 2  # each model's compile, and no other


async def test_a_compiled_model_keeps_what_the_check_found(apart, across, tmp_path):
    target = await make_target("htp", None)
    for model in (apart, across):
        compiled = await prepare(model.path, target)
        await export(compiled, tmp_path / model.path.name, format="onnx")
    await assert_sliced(tmp_path / "apart.onnx", apart)
    await assert_refused(tmp_path / "across.onnx", "running the rows apart", options=VOUCHED)
    foreign = onnx.load(tmp_path / "apart.onnx")
    del foreign.metadata_props[:]
    await assert_refused(foreign.SerializeToString(), "it came compiled")
    await assert_sliced(foreign.SerializeToString(), apart, options=VOUCHED)


@pytest.mark.uses_host
async def test_a_model_of_parts_runs_in_slices_too(tmp_path):
    nodes = [
        node("MatMul", "x wide", "h"),
        node("MatMul", "h narrow", "n"),
        node("Sinh", "n", "y"),
    ]
    wide = np.random.default_rng(2).normal(0, 0.03, (8, 1024)).astype(np.float32)
    sides = {"x": ("float32", [1, 8])}, {"y": ("float32", [1, 8])}
    model = build(tmp_path / "m.onnx", nodes, *sides, {"wide": wide, "narrow": wide.T.copy()})
    parts = "htp", "onnxruntime"
    await assert_sliced(model, model, parts, fallback="cpu")
    async with aioqnn.open_graph(model, fallback="cpu", profile="basic") as graph:
        out = np.empty_like(X)
        outputs = await graph.execute(X, out=out)
        assert outputs["y"] is out
        np.testing.assert_array_equal(out[2:], (await graph.execute(X[2:]))["y"])
        assert "onnxruntime" in str(outputs.profile)
    await assert_refused(model, "verify=False left out", fallback="cpu", verify=False)
    target = await make_target("htp", None)
    options = ModelOptions(fallback="cpu")
    compiled = await prepare(model.path, target, options=options)
    await export(compiled, tmp_path / "parts.onnx", format="onnx")
    await assert_sliced(tmp_path / "parts.onnx", model, parts, fallback="cpu")
