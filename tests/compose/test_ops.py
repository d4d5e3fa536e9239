"""Composed graphs give NumPy's results, with every kind of tensor and parameter."""

import numpy as np
import pytest

from aioqnn import Quantization, TensorInfo

F32 = np.float32
CLOSE = {"atol": 1e-2, "rtol": 1e-2}  # the HTP computes in float16
X = np.random.default_rng(0).normal(size=(4, 6)).astype(F32)


async def one_node(context, op_type, x, expected, constants=(), **params):
    builder = context.builder("g")
    inputs = [builder.input("x", x.shape, x.dtype)]
    for index, value in enumerate(constants):
        inputs.append(None if value is None else builder.constant(f"c{index}", value))
    builder.node(
        op_type, inputs, builder.output("y", expected.shape, expected.dtype), params=params
    )
    return (await (await builder.finalize()).execute(x))["y"]


@pytest.mark.parametrize(
    "op_type, constants, params, expected",
    [
        ("ReluMinMax", [], {"min_value": -0.5, "max_value": 0.25}, X.clip(-0.5, 0.25)),
        ("Prelu", [X[0]], {}, np.where(X > 0, X, X * X[0])),
        ("MatMul", [X], {"transpose_in1": True}, X @ X.T),
        ("Transpose", [], {"perm": [1, 0]}, X.T),
        ("Transpose", [], {"perm": np.uint32([1, 0])}, X.T),
        ("ReduceSum", [], {"axes": [1], "keep_dims": True}, X.sum(1, keepdims=True)),
        ("Transpose", [], {"perm": np.argsort([1, 0])}, X.T),
        ("ReduceSum", [], {"axes": np.array([-2]), "keep_dims": True}, X.sum(0, keepdims=True)),
        ("ReduceSum", [], {"axes": [np.int64(-1)], "keep_dims": True}, X.sum(1, keepdims=True)),
        ("Concat", [X], {"axis": np.int32(-2)}, np.concatenate([X, X])),
        ("Concat", [X], {"axis": -1}, np.concatenate([X, X], -1)),
        ("Pack", [X], {"axis": -1}, np.stack([X, X], -1)),
        ("Gather", [[5, 0]], {"axis": -1}, X[:, [5, 0]]),
        ("Gather", [[5, 0]], {"axis": 1}, X[:, [5, 0]]),
        ("StridedSlice", [], {"ranges": [[1, 3, 1], [0, 6, 2]]}, X[1:3, ::2]),
        ("Argmax", [], {"axis": np.uint32(1)}, X.argmax(1).astype(np.int32)),
        ("ElementWiseGreater", [0.0], {}, X > 0),
        ("ElementWiseMultiply", [X.T.astype(">f8").T], {}, X * X),
        ("FullyConnected", [X, None], {}, X @ X.T),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_parameters_and_constants(context, op_type, constants, params, expected):
    result = await one_node(context, op_type, X, expected, constants, **params)
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, **CLOSE)


async def test_a_constant_is_the_array_as_it_was(context):
    builder = context.builder("g")
    scratch = np.ones(4, F32)
    first = builder.constant("first", scratch)
    scratch[:] = 10
    builder.node("ElementWiseAdd", [builder.input("x", 4, F32), first], builder.output("y", 4, F32))
    outputs = await (await builder.finalize()).execute(np.zeros(4, F32))
    np.testing.assert_allclose(outputs["y"], 1, **CLOSE)


async def test_several_outputs_of_which_one_is_read_again(context):
    builder = context.builder("g")
    x = builder.input("x", X.shape, F32)
    total, left, right = (builder.output(name, (4, 3), F32) for name in ("total", "left", "right"))
    builder.tensor("never used", 1, F32)
    builder.node("Split", x, [left, right], params={"axis": 1, "split_index": [3]})
    builder.node("ElementWiseAdd", [left, right], total)
    graph = await builder.finalize()
    assert graph.inputs == {"x": TensorInfo("x", (4, 6), np.dtype(F32), np.dtype(F32))}
    assert list(graph.outputs) == ["total", "left", "right"]
    outputs = await graph.execute(X)
    np.testing.assert_allclose(outputs["right"], X[:, 3:], **CLOSE)
    np.testing.assert_allclose(outputs["total"], X[:, :3] + X[:, 3:], **CLOSE)


async def test_a_convolution_quantized_per_tensor_and_per_axis(htp):
    rng = np.random.default_rng(1)
    codes = rng.integers(-127, 128, (1, 1, 8, 4), dtype=np.int8)
    scales = np.array([1, 2, 3, 4]) / 512
    coming, going = Quantization(1 / 64, 128), Quantization(1 / 16, 100)

    context = await htp.create_context()
    builder = context.builder("g")
    inputs = [
        builder.input("x", (1, 3, 3, 8), np.uint8, quantization=coming),
        builder.constant("w", codes, quantization=Quantization(scales, 0, axis=-1)),
    ]
    y = builder.output("y", (1, 3, 3, 4), np.uint8, quantization=going)
    builder.node("Conv2d", inputs, y, params={"stride": [1, 1], "pad_amount": [[0, 0], [0, 0]]})
    composed = await builder.finalize()

    x = rng.integers(-64, 64, (1, 3, 3, 8)).astype(F32) / 64
    for graph in (composed, (await htp.load(await context.to_bytes())).graph()):
        assert graph.outputs["y"] == y == TensorInfo("y", y.shape, F32, np.uint8, going)
        outputs = await graph.execute(x)
        np.testing.assert_allclose(outputs["y"], x @ (codes[0, 0] * scales), atol=going.scale)


async def test_profiled_ops_have_their_names_and_types(context):
    builder = context.builder("g")
    x, t = builder.input("x", (4, 6), F32), builder.tensor("t", (4, 4), F32)
    builder.node("MatMul", [x, builder.constant("w", X.T)], t, name="layer:1")
    builder.node("Softmax", t, builder.output("y", (4, 4), F32))
    outputs = await (await builder.finalize()).execute(X, profile="detailed")
    found = {op.name: op.type for op in outputs.profile.ops}
    assert found.items() >= {"layer:1": "MatMul", "Softmax_1": "Softmax"}.items()


async def test_the_backend_lists_its_ops(backend):
    assert {"Conv2d", "MatMul", "Softmax"} <= set((await backend.operations())["qti.aisw"])
