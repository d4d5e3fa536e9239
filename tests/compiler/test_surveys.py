"""Seeded samples of ONNX's node tests and of random graphs, through `load` and `execute`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from benchmarks.survey.cases import error
from tests.compiler.rewritten import model
from tests.support import needs


def counts(*arguments):
    """What a survey that found nothing bad printed: each number, with the words after it."""
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return {what: int(count) for count, what in re.findall(r"(\d+) ([a-z][\w ]*)", done.stdout)}


@needs.linux("fork")
def test_a_sample_of_node_tests_is_right_with_no_options(tmp_path):
    file = tmp_path / "results.tsv"
    found = counts("benchmarks.node_tests", "--ops", "20", "--count", "20", "--results", file)
    assert found["right"] == found["cases"] == 20
    rows = [line.split("\t") for line in file.read_text().splitlines()]
    assert rows == sorted(rows) and [row[1] for row in rows] == ["right"] * 20
    assert found["wholly on the NPU"] == sum(row[2] == "npu" for row in rows) >= 5


@needs.linux("fork")
def test_a_sample_of_random_graphs_is_right_with_no_options():
    found = counts("benchmarks.random_graphs", "--count", "10")
    assert found["right"] == 10 and found["wholly on the NPU"] >= 7


@pytest.mark.parametrize(
    ("actual", "expected", "off"),
    [
        ([1.0, 9.0], [1.0, 10.0], 0.1),
        ([1.0, np.nan], [1.0, 10.0], np.inf),
        ([1.0, 10.0], [1.0, np.inf], np.inf),
        ([1.0, np.nan], [1.0, np.nan], 0),
        ([1000], [1001], np.inf),
        ([[1]], [1], np.inf),
    ],
)
def test_the_surveys_judge_sees_a_wrong_answer(actual, expected, off):
    assert error({"y": np.array(actual)}, {"y": np.array(expected)}) == pytest.approx(off)


@pytest.mark.uses_host
async def test_a_softmax_of_large_inputs_is_right():
    text = "(float[4] x) => (float[4] y) { s = Softmax(x) y = Sqrt(s) }"
    source, steps = model(text).SerializeToString(), np.arange(4, dtype="f4")
    async with aioqnn.open_graph(source) as graph:
        found = (await graph.execute(10_000 + steps))["y"]
    np.testing.assert_allclose(found, np.sqrt(np.exp(steps) / np.exp(steps).sum()), atol=1e-3)


async def test_an_output_that_samples_take_nearly_out_of_float16_is_a_fault():
    text = "(float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, gain) }"
    loud = model(text, gain=15000 * np.eye(8, dtype="f4")).SerializeToString()
    async with aioqnn.Backend() as backend:
        with pytest.raises(aioqnn.ModelError, match="float16 ends at 65,504"):
            await backend.load(loud, fallback=None)
