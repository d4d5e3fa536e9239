"""A real model from the hub."""

import numpy as np
import onnx
import onnxruntime
import pytest

import aioqnn
from tests.formats import provider
from tests.support import needs

DIMS = {"batch_size": 1, "sequence_length": 16}
# "The quick brown fox jumps over the lazy dog.", padded.
IDS = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102] + [0] * 4])
INPUTS = {"input_ids": IDS, "attention_mask": np.sign(IDS), "token_type_ids": 0 * IDS}


@pytest.fixture(scope="module")
def minilm():
    return needs.hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def worst_cosine(minilm):
    """Gives the lowest cosine of any real token's embedding to ONNX Runtime's on the CPU."""
    session = onnxruntime.InferenceSession(minilm, providers=["CPUExecutionProvider"])
    expected = session.run(None, INPUTS)[0][IDS > 0]

    def measure(outputs):
        actual = outputs["last_hidden_state"][IDS > 0]
        norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
        return ((actual * expected).sum(axis=1) / norms).min()

    return measure


@pytest.mark.repeats(library="old-htp")
@pytest.mark.repeats(library="old-cpu")
async def test_it_matches_onnx_runtime_and_its_ops_have_names(library, minilm, worst_cosine):
    async with aioqnn.open_graph(minilm, backend=library, dims=DIMS, profile="detailed") as graph:
        outputs = await graph.execute(INPUTS)
    assert worst_cosine(outputs) >= 0.999
    nodes = {node.name for node in onnx.load(minilm).graph.node}
    costs = [(op, op.duration if op.cycles is None else op.cycles) for op in outputs.profile.ops]
    named = sum(cost for op, cost in costs if op.name in nodes and op.type)
    assert named >= 0.9 * sum(cost for _, cost in costs) > 0


async def test_it_runs_as_a_dlc(minilm, worst_cosine, tmp_path):
    async with aioqnn.open_graph(provider.dlc(minilm, tmp_path / "dlc", dims=DIMS)) as graph:
        assert worst_cosine(await graph.execute(INPUTS)) >= 0.999
