"""Nodes that are known to be wrong on values that no sample has, and those that go with them."""

import numpy as np
import pytest

import aioqnn
from tests.compiler.rewrite_cases import CASES, floats
from tests.compiler.rewritten import model, on_cpu, rewritten

CONSTANTS = {
    "mean": np.float32([48.85, 2.3, 1013, 0]),
    "std": np.float32([0.02, 0.05, 0.6, 1]),
    "one": np.float32(1),
    "ones": np.ones(4, "f4"),
    "deep": np.float32(-10000),
    "byte": np.float32(255),
    "grey": np.float32(123.7),
    "spread": np.float32(58),
    "rates": np.float32([1, 0.1, 0.01, 0.001]),
    "embedding": floats(9, 4),
    "angles": np.arange(400, dtype="f4").reshape(100, 4),
    "w": floats(4, 4),
    "axis": np.int64(1),
    "masked": np.float32(-np.inf),
    "big": np.int64(2**40),
}


def on_host(inputs, body, **options):
    """The op types of the nodes that the hazards move, in the graph's order."""
    proto = model(f"({inputs}) => () {{ {body} }}", **CONSTANTS)
    proto.opset_import.add(domain="ai.onnx.ml", version=3)
    proto.graph.output.add(name="y")
    return moved(rewritten(proto, **options))


def moved(prepared):
    names = {name for one in prepared.hazards for name in (one.node, *one.companions)}
    return " ".join(node.op_type for node in prepared.proto.graph.node if node.name in names)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("(int64[4] x) => (int64[4] y) { y = Min(x, big) }", "fit int32"),
        ("(int16[4] x) => (int16[4] y) { y = Mod(x, x) }", "past 2,048"),
        ("(float[4] x) => (bool[4] y) { y = IsNaN(x) }", "infinity"),
        ("(float[4] x) => (float[4] y) { y = Tan(x) }", "poles"),
        ("(float[2,4] x) => (float[2,4] y) { y = Softmax(x) }", "values pass 32"),
        ("(float[70000] x) => (float[1] y) { y = ReduceLogSumExp(x) }", "overflows"),
        ("(float[9000] x) => (int64[300] y) { v, y = TopK(x, k) }", "equal values"),
    ],
)
def test_what_no_rewrite_mends_is_a_hazard(text, cause):
    [hazard] = rewritten(model(text, big=2**40, k=[300])).hazards
    assert cause in hazard.cause


@pytest.mark.parametrize("rewrite", [True, False])
@pytest.mark.parametrize(
    "body, expected",
    [
        ("f = Cast<to=1>(i) a = Mul(f, rates) s = Sin(a) y = Mul(s, x)", "Cast Mul Sin"),
        (
            "p = CumSum(i, axis) f = Cast<to=1>(p) a = MatMul(f, w) y = Cos(a)",
            "CumSum Cast MatMul Cos",
        ),
        ("a = Gather(angles, i) y = Cos(a)", "Gather Cos"),
        ("e = Gather(embedding, i) a = MatMul(e, w) y = Sin(a)", ""),
        ("f = Cast<to=1>(i) m = MatMul(f, w) a = Tanh(m) y = Sin(a)", ""),
        ("s = Shape(i) f = Cast<to=1>(s) y = Sin(f)", ""),
        ("a = Mul(x, rates) y = Sin(a)", ""),
        ("c = Sub(x, mean) z = Div(c, std) y = MatMul(z, w)", "Sub Div"),
        ("n = Neg(mean) r = Reciprocal(std) c = Add(n, x) y = Mul(r, c)", "Add Mul"),
        ("c = Sub(mean, x) t = Transpose(c) y = Div(t, one)", "Sub Transpose Div"),
        ("b = Div(mean, std) c = Div(x, std) y = Sub(c, b)", "Div Sub"),
        ("j = Concat<axis=0>(x, x) c = Sub(j, mean) y = Div(c, std)", "Concat Sub Div"),
        ("f = Cast<to=1>(i) c = Sub(f, mean) y = Div(c, std)", "Cast Sub Div"),
        ("y = BatchNormalization(x, ones, ones, mean, std)", "BatchNormalization"),
        ("y = ai.onnx.ml.Scaler<offset=[2022.0], scale=[0.5]>(x)", "Scaler"),
        ("y = BatchNormalization(x, ones, ones, std, ones)", ""),
        ("c = Sub(x, grey) y = Div(c, spread)", ""),
        ("c = Mul(x, byte) y = Sub(c, grey)", ""),
        ("y = Sub(x, grey)", ""),
        ("c = Sub(one, x) y = Mul(c, deep)", ""),
        ("f = Cast<to=1>(i) c = Sub(one, f) y = Mul(c, grey)", ""),
        ("m = MatMul(x, w) c = Sub(m, mean) y = Div(c, std)", ""),
        ("t = Transpose(x) y = LogSoftmax(t)", "Transpose LogSoftmax"),
        ("m = Mul(i, big) a = Add(m, i) e = Equal(a, i) y = Not(e)", "Mul Add Equal"),
        ("a = Add(x, masked) m = ReduceMax(a) y = Equal(m, masked)", "Add ReduceMax Equal"),
        ("a = Add(x, masked) s = Softmax(a) y = Equal(s, one)", ""),
        ("m = Min(i, big) y = Add(m, i)", "Min"),
    ],
)
def test_a_hazard_takes_the_nodes_that_would_lose_its_digits(body, expected, rewrite):
    assert on_host("float[2,4] x, int64[2,4] i", body, rewrite=rewrite) == expected


@pytest.mark.parametrize(
    "name, expected",
    [
        ("rms_norm traced", "Pow ReduceMean Add Sqrt Div Mul"),
        ("rms_norm L2 by torch", "ReduceL2 Clip Expand Div"),
        ("layer_norm", "Mul ReduceMean Add Sqrt Div"),
        ("vector_length", "ReduceL2"),
        ("power fraction", "Pow"),
        ("norm_bias", ""),  # ONNX Runtime fuses this spelling
    ],
)
def test_a_norm_or_power_that_is_left_as_written_is_a_hazard(name, expected):
    assert moved(rewritten(CASES[name][0], rewrite=False)) == expected


@pytest.mark.uses_host
async def test_far_positions_and_large_offsets_are_right_by_default_or_refused():
    original = model(
        """(float[64,4] x, int64[64,1] at) => (float[64,256] y) {
            c = Sub(x, mean)  z = Div(c, std)
            f = Cast<to=1>(at)  a = Mul(f, rates)  s = Sin(a)
            m = Add(z, s)  h = MatMul(m, up)  r = Relu(h)  y = MatMul(r, square)
        }""",
        **{name: CONSTANTS[name] for name in ("mean", "std", "rates")},
        up=floats(4, 256),
        square=floats(256, 256) / 16,
    )
    inputs = {
        "x": CONSTANTS["mean"] + CONSTANTS["std"] * floats(64, 4),
        "at": np.arange(3937, 4001)[:, None],
    }
    async with aioqnn.Backend() as backend:
        graph = (await backend.load(original.SerializeToString())).graph()
        found, [expected] = (await graph.execute(inputs))["y"], on_cpu(original, inputs)
        assert [part.backend for part in graph.parts] == ["onnxruntime", "htp"]
        np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
        with pytest.raises(aioqnn.ModelError, match="angle"):
            await backend.load(original.SerializeToString(), fallback=None)
