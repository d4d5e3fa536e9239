"""A larger batch runs in slices only if the check has shown that the rows are independent."""

import numpy as np
import pytest

from aioqnn.formats._compile.padding.rows import probe_rows
from aioqnn.formats._model.evidence import HARMLESS, Evidence
from aioqnn.formats._model.source import Source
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
