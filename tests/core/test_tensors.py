"""The Tensors contract, on Qualcomm's libraries."""

import threading

import numpy as np
import pytest

import aioqnn
from aioqnn import Quantization
from aioqnn._execute import binding, kernels
from aioqnn.options import Options
from tests.support import models
from tests.support.needs import old_sdk


async def through(backend, op, given, taken, shape=(2, 3)):
    """A graph of one op from "x" to "y", each described as (dtype, quantization)."""
    builder = (await backend.create_context()).builder("one")
    builder.input("x", shape, given[0], quantization=given[1])
    flipped = shape[::-1] if op == "Transpose" else shape
    builder.output("y", flipped, taken[0], quantization=taken[1])
    params = {"perm": np.array([1, 0], np.uint32)} if op == "Transpose" else None
    builder.node(op, ["x"], ["y"], params=params)
    return await builder.finalize()


async def test_an_onnx_model_keeps_its_interface(library, tmp_path):
    nodes = [
        models.node("Cast", "pixels", "real", to=1),
        models.node("Mul", "real gain", "z"),
        models.node("Add", "ids ids", "a"),
    ]
    inputs = {
        "unused": (np.float32, (2,)),
        "pixels": (np.uint8, (2, 3)),
        "gain": (np.float32, ()),
        "ids": (np.int64, (3,)),
    }
    outputs = {"z": (np.float32, (2, 3)), "a": (np.int64, (3,))}
    model = models.build(tmp_path / "mixed.onnx", nodes, inputs, outputs)
    feed = {"ids": [1, -2, 300], "gain": 0.5, "pixels": np.arange(6).reshape(2, 3) * 50}
    async with aioqnn.open_graph(model.path, backend=library) as graph:
        for described, expected in ((graph.inputs, inputs), (graph.outputs, outputs)):
            assert [(t.name, (t.dtype, t.shape)) for t in described.values()] == [*expected.items()]
        results = await graph.execute(feed)
        again = await graph.execute(feed | {"unused": np.zeros(2, np.float32)})
    assert list(results) == ["z", "a"]
    np.testing.assert_allclose(results["z"], feed["pixels"] * 0.5, rtol=1e-3)
    np.testing.assert_array_equal(results["a"], np.array([2, -4, 600]), strict=True)
    assert not np.shares_memory(results["z"], again["z"])


async def test_int64_that_the_htp_would_wrap_is_refused(htp, tmp_path):
    ids = (np.int64, (1,))
    model = models.build(
        tmp_path / "m.onnx", [models.node("Add", "x x", "y")], {"x": ids}, {"y": ids}
    )
    graph = (await htp.load(model.path)).graph()
    with pytest.raises(aioqnn.InputError, match=f"{2**40}.*int32"):
        await graph.execute(np.array([2**40]))


@pytest.mark.parametrize("storage", ["u1", "u2"])
async def test_quantized_tensors_take_and_give_real_values_or_codes(htp, storage):
    tensor = (storage, Quantization(0.25, 8))
    graph = await through(htp, "Transpose", tensor, tensor)
    assert (graph.inputs["x"].dtype, graph.inputs["x"].storage_dtype) == ("f4", storage)
    real = np.array([[-2, -0.1, 0.125], [0.375, 1.3, -7]], np.float32)
    expected = np.array([[-2, 0, 0], [0.5, 1.25, -2]], np.float32).T
    np.testing.assert_array_equal((await graph.execute(real))["y"], expected, strict=True)
    codes = np.arange(6, dtype=storage).reshape(2, 3)
    np.testing.assert_array_equal((await graph.execute(codes, raw=True))["y"], codes.T, strict=True)
    out = np.empty((3, 2), np.float32)
    assert (await graph.execute(real, out=out))["y"] is out
    np.testing.assert_array_equal(out, expected)


async def test_per_axis_quantization_means_to_qnn_what_it_means_to_us():
    # 16 bits, since the CPU backend's Dequantize sometimes reads only 4 of a per-axis 8.
    per_column = ("i2", Quantization([0.5, 0.25, 2], [10, 0, 3], axis=1))
    async with aioqnn.Backend(old_sdk() / "libQnnCpu.so") as backend:
        graph = await through(backend, "Dequantize", per_column, ("f4", None))
        real = np.array([[1.1, 1.1, 1.1], [-3, 31.7, -4.5]], np.float32)
        assert (await graph.execute(real))["y"].tolist() == [[1, 1, 2], [-3, 31.75, -4]]


# No op of these backends takes float64, or unquantized uint16 or uint64.
@pytest.mark.parametrize(
    ("name", "op", "dtypes"),
    [
        ("Htp", "Transpose", "bool f2 f4 i4 u4"),
        ("Htp", "Cast", "i2 i8 u1"),
        ("Cpu", "Transpose", "bool f4 i1 i4 u1 u4"),
        ("Cpu", "Cast", "f2 i8"),
    ],
)
async def test_each_dtype_that_a_backend_computes(name, op, dtypes):
    async with aioqnn.Backend("htp" if name == "Htp" else old_sdk() / "libQnnCpu.so") as backend:
        for dtype in dtypes.split():
            x = np.array([[0, 1, 2], [-3, 100, 5]]).astype(dtype)
            expected = x.T if op == "Transpose" else x.astype("i4")
            graph = await through(backend, op, (dtype, None), (expected.dtype, None))
            found = (await graph.execute(x))["y"]
            np.testing.assert_allclose(found, expected, rtol=1e-6)
            assert found.dtype == expected.dtype


async def test_large_conversions_happen_off_the_loop(htp, monkeypatch):
    tensor, threads = ("u1", Quantization(1.0, 0)), []
    graph = await through(htp, "Transpose", tensor, tensor, shape=(400, 500))
    for name in ("to_storage", "from_storage"):

        def spy(*args, real=getattr(binding, name), **kwargs):  # noqa: B008
            threads.append(threading.current_thread())
            return real(*args, **kwargs)

        monkeypatch.setattr(binding, name, spy)
    monkeypatch.setattr(kernels.Quantizer, "quantize", lambda *_: None)  # as with no C core
    real = np.random.default_rng(0).integers(0, 256, (400, 500)).astype(np.float64)
    np.testing.assert_array_equal((await graph.execute(real))["y"], real.T)
    assert threads and threading.current_thread() not in threads


async def test_batch_multiples(library, matmul):
    x = np.random.default_rng(0).integers(-4, 4, (24, 8)).astype(np.float32)
    async with aioqnn.Backend(library) as backend:
        graph = (await backend.load(matmul.path, options=Options(batch_multiples=True))).graph()
        if backend.info.name == "cpu":  # which would return wrong rows without a word
            with pytest.raises(aioqnn.InputError, match="needs shape"):
                await graph.execute(x)
            return
        for rows in (24, 8, 16):
            found = (await graph.execute(x[:rows]))["y"]
            np.testing.assert_allclose(found, x[:rows] @ matmul.weights["w"], atol=1e-2)


async def test_unasked_only_a_first_axis_of_one_is_taken_for_a_batch(tmp_path):
    tensor, x = (np.float32, ("n", 8)), np.ones((8, 8), np.float32)
    nodes = [models.node("Tanh", "x", "y")]
    sequence = models.build(tmp_path / "sequence.onnx", nodes, {"x": tensor}, {"y": tensor})
    rows = models.matmul(tmp_path / "rows.onnx", rows=1)
    async with aioqnn.Backend() as backend:
        with pytest.raises(aioqnn.InputError, match=r"(?s)shape \(4, 8\).*batch_multiples=True"):
            await (await backend.load(sequence, dims={"n": 4})).graph().execute(x)
        found = await (await backend.load(rows)).graph().execute(x)
        np.testing.assert_allclose(found["y"], x @ rows.weights["w"], atol=1e-2)
        exact = await backend.load(rows, options=Options(batch_multiples=False))
        with pytest.raises(aioqnn.InputError, match="needs shape"):
            await exact.graph().execute(x)
