"""Models that run wholly on the host, and how messages name the nodes that were rewritten."""

import numpy as np
import onnx.parser
import pytest

import aioqnn
from aioqnn._compiler.graph.ops import users_op_type
from aioqnn._compiler.graph.samples import Sampler
from tests.compiler.rewritten import model, rewritten


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def test_a_sample_of_an_empty_input_is_empty():
    proto = parsed("(float[2,0,n] x) => (float[2,0,n] y) { y = Relu(x) }")
    assert Sampler(proto).sample()["x"].shape == (2, 0, 1)


@pytest.mark.uses_host
async def test_an_output_whose_size_the_sample_changes_is_compared():
    source = parsed("(int64 n) => (float[10] y) { y = HannWindow(n) }").SerializeToString()
    async with aioqnn.Backend() as backend:
        assert (await backend.load(source, verify=True)).accuracy.outputs["y"].max_error == 0


@pytest.mark.filterwarnings("error::aioqnn.AccuracyWarning")
@pytest.mark.uses_host
async def test_a_model_on_the_host_needs_no_valid_sample():
    source = parsed(
        "(double[6] x, int64[2] s) => (double[2,3] y) { y = Reshape<allowzero=1>(x, s) }"
    )
    async with aioqnn.Backend() as backend:
        for _ in ("miss", "hit"):
            context = await backend.load(source.SerializeToString())
            assert (context.accuracy.ok, context.accuracy.host_only) == (True, True)
        outputs = await context.graph().execute({"x": np.arange(6.0), "s": np.int64([2, 3])})
    assert outputs["y"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_rewritten_node_keeps_the_op_type_that_its_user_wrote():
    prepared = rewritten(model("(float[4] x) => (float[4] y) { y = Softsign(x) }"))
    nodes = prepared.proto.graph.node
    assert "Softsign" not in {node.op_type for node in nodes}
    assert {users_op_type(node) for node in nodes} == {"Softsign"}
