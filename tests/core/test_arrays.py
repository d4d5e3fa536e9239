"""The Tensors contract, on the binding alone. test_tensors.py runs it on the libraries."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

from aioqnn import InputError, Quantization, TensorInfo
from aioqnn._execute.binding import Binder
from aioqnn._model.interface import Port

DTYPES = ["bool", "f2", "f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))]


def port(name, shape=(2, 3), dtype="f4", storage=None, quantization=None):
    info = TensorInfo(name, shape, np.dtype(dtype), np.dtype(storage or dtype), quantization)
    return Port(info, name)


def binder(*inputs, outputs=None, narrow=False, batches=False):
    return Binder("model", inputs, outputs or [port("y")], narrow=narrow, batches=batches)


def stored(value, *args, raw=False, narrow=False, **kwargs):
    """What the device would read."""
    binding = binder(port("x", *args, **kwargs), narrow=narrow)
    return (binding.borrow(value, raw) or binding.bind(value, raw, None)).arrays[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("narrow", [False, True])
def test_the_right_array_is_borrowed_even_if_read_only(dtype, narrow):
    array = np.ones((2, 3), dtype)
    array.flags.writeable = False
    assert stored(array, dtype=dtype, narrow=narrow) is array


class Tensor:
    """Stands for a framework's tensor."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
        misaligned,
        np.ndarray.tolist,
        np.ma.array,
        Tensor,
    ],
)
def test_other_layouts_are_converted(dtype, disguise):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    found = stored(disguise(array), dtype=dtype)
    assert type(found) is np.ndarray
    assert found.flags.c_contiguous and found.flags.aligned
    assert bytes(found.data) == array.tobytes()


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(DTYPES[4:]), st.sampled_from(DTYPES[4:]), st.booleans(), st.data())
def test_integers_are_cast_exactly_or_refused(source, target, narrow, data):
    value = data.draw(st.integers(np.iinfo(source).min, np.iinfo(source).max))
    limits = np.iinfo(target.replace("8", "4") if narrow else target)
    array = np.full((2, 3), value, source)
    if limits.min <= value <= limits.max:
        assert stored(array, dtype=target, narrow=narrow).tolist() == array.tolist()
    else:
        with pytest.raises(InputError, match=f"holds {value}"):
            stored(array, dtype=target, narrow=narrow)


def test_floats_may_lose_precision_but_not_range():
    values = [[0.1, np.inf, np.nan], [1e-60, -np.inf, 3]]
    np.testing.assert_array_equal(stored(np.array(values)), np.array(values, "f4"))
    assert stored([[1, 2, 3], [4, 5, 6]]).dtype == np.float32
    with pytest.raises(InputError, match=r"1e\+40.*float32 ends at"):
        stored(np.full((2, 3), -1e40))


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.ones((2, 3)), "i4", "needs integers and got float64"),
        (np.ones((2, 3), "u1"), "f4", r"needs floats and got uint8.*astype\(np.float32\)"),
        (np.ones((2, 3), "i8"), "bool", "needs booleans"),
        (np.ones((2, 3), complex), "f4", "complex128"),
        ([[1.0], [1.0, 2.0]], "f4", "is not an array"),
        ([[2**70] * 3] * 2, "i8", "needs integers and got list"),
        ("image.png", "f4", "got str"),
        (None, "f4", r"got NoneType\."),
        (np.ma.masked_all((2, 3), "f4"), "f4", "masked values"),
    ],
)
def test_the_wrong_kind(value, dtype, message):
    with pytest.raises(InputError, match=f'input "x" of model.*{message}'):
        stored(value, dtype=dtype)


def test_a_framework_tensor_that_cannot_be_read():
    class NeedsGradient:
        def __dlpack__(self, **_):
            raise RuntimeError("Can't export tensors that require gradient")

    with pytest.raises(InputError, match=r"require gradient.*\.detach\(\)"):
        stored(NeedsGradient())


@pytest.mark.parametrize(
    ("wanted", "got", "words"),
    [
        ((1, 3, 8, 6), (1, 8, 6, 3), "channels-last"),
        ((1, 3, 8, 6), (8, 6, 3), "channels-last"),
        ((3, 8, 6), (8, 6, 3), "channels-last"),
        ((1, 8, 6, 3), (1, 3, 8, 6), "channels-first"),
        ((1, 80, 300), (1, 300, 80), "channels-last"),
        ((1, 3, 8, 6), (3, 8, 6), "batch axis"),
        ((3, 8), (1, 3, 8), "extra leading axis"),
        ((1, 1, 28, 28), (28, 28), "axes of size 1"),
        ((1, 3, 8, 6), (144,), "is flat"),
    ],
)
def test_the_hint_for_a_wrong_shape_works(wanted, got, words):
    x = np.zeros(got, "f4")
    with pytest.raises(InputError, match=words) as caught:
        stored(x, shape=wanted)
    assert f"needs shape {wanted} and got {got}" in str(caught.value)
    assert eval(re.search(r"try (.*)\.$", str(caught.value))[1], {"x": x}).shape == wanted


def test_names():
    binding, array = binder(port("input_ids"), port("mask")), np.ones((2, 3), "f4")
    for inputs, message in [
        ({"Input_id": array, "mask": array}, 'no input "Input_id".*Did you mean "input_ids"'),
        ({"input_ids": array, "mask": array, "extra": array}, 'no input "extra".*Leave it out'),
        ({"x": array, "mask": array}, 'no input "x".*"input_ids".*Use one of those'),
        ({"mask": array}, 'missing input "input_ids"'),
        ([array, array], "has 2 inputs, and got one list"),
    ]:
        assert binding.borrow(inputs, False) is None
        with pytest.raises(InputError, match=message):
            binding.bind(inputs, False, None)
    other = array * 2
    first, second, _ = binding.borrow({"mask": other, "input_ids": array}, False).arrays
    assert first is array and second is other


def onnx_says(op, x, scale, zero_point, axis):
    node = helper.make_node(op, ["x", "scale", "zero"], ["y"], axis=axis or 0)
    return ReferenceEvaluator(node).run(None, {"x": x, "scale": scale, "zero": zero_point})[0]


@pytest.mark.parametrize("storage", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_quantization_is_onnxs(storage, axis):
    random, shape = np.random.default_rng(0), (3, 4, 50)
    size = () if axis is None else shape[axis]
    scale = np.asarray(random.choice([0.5, 0.013, 0.25], size), "f4")
    zero_point = np.asarray(random.integers(0, 100, size), storage)
    tensor = port("x", shape, "f4", storage, Quantization(scale, zero_point, axis))
    binding = binder(tensor, outputs=[tensor])
    x = (random.integers(-4000, 4000, shape) / 8).astype("f4")  # has halves, and saturates
    bound = binding.bind(x, False, None)
    codes = onnx_says("QuantizeLinear", x, scale, zero_point, axis)
    np.testing.assert_array_equal(bound.arrays[0], codes, strict=True)
    bound.arrays[1][...] = codes
    real = onnx_says("DequantizeLinear", codes, scale, zero_point, axis)
    np.testing.assert_array_equal(binding.unpack(bound, False)["x"], real, strict=True)
    assert binding.unpack(bound, True)["x"] is bound.arrays[1]


@pytest.mark.parametrize("size", [4, 2_000_000])
def test_floats_that_the_graph_quantizes_are_borrowed_unless_they_hold_nan(size):
    binding, x = binder(port("x", (size,))._replace(refuses_nan=True)), np.full(size, np.inf, "f4")
    assert (binding.borrow(x, False) or binding.bind(x, False, None)).arrays[0] is x
    x[-1] = np.nan
    assert binding.borrow(x, False) is None
    with pytest.raises(InputError, match="holds NaN"):
        binding.bind(x, False, None)


def test_quantized_inputs():
    quantized = {"shape": (2,), "storage": "u1", "quantization": Quantization(0.5, 10)}
    codes = np.array([1, 2], "u1")
    assert stored(codes, raw=True, **quantized) is codes
    assert stored([-np.inf, 1e300], **quantized).tolist() == [0, 255]
    for value, raw, message in [
        (codes, False, "real values or stored codes.*raw=True"),
        ([1, 2], False, "real values or stored codes"),
        ([1.0, np.nan], False, "holds NaN"),
        ([1.0, 2.0], True, "takes stored codes"),
        ([1, 256], True, "holds 256"),
    ]:
        with pytest.raises(InputError, match=message):
            stored(value, raw=raw, **quantized)


def test_32_bit_codes_lose_nothing():
    quantized = {"shape": (3,), "storage": "i4", "quantization": Quantization(1.0, 1)}
    assert stored([2.0**24 + 1, 1e30, -1e30], **quantized).tolist() == [
        2**24 + 2,
        2**31 - 1,
        -(2**31),
    ]


def test_out():
    binding, x = binder(port("x"), outputs=[port("y"), port("z")]), np.ones((2, 3), "f4")
    y, strided = np.empty((2, 3), "f4"), np.empty((3, 2), "f4").T
    assert binding.bind(x, False, {"y": y}).arrays[1] is y
    for target in (strided, x):  # the device can write to neither, so they are filled afterwards
        bound = binding.bind(x, False, {"z": target})
        assert not np.shares_memory(bound.arrays[2], target)
        bound.arrays[2][...] = 5
        assert binding.unpack(bound, False)["z"] is target
        assert (target == 5).all()
    for out, message in [
        ({"y": y, "z": y[...]}, "overlap"),
        ({"y": np.empty((2, 3))}, "is float64 of shape"),
        ({"y": np.broadcast_to(y[0], (2, 3))}, "elements share memory"),
        ({"y": np.frombuffer(bytes(24), "f4").reshape(2, 3)}, "not a writable"),
        ({"Y": y}, 'Did you mean "y"'),
        (y, "has 2 outputs"),
    ]:
        with pytest.raises(InputError, match=message):
            binding.bind(x, False, out)


def test_batch_multiples_must_agree_and_be_offered():
    two, six = np.ones((2, 3), "f4"), np.ones((6, 3), "f4")
    binding = binder(port("a"), port("b"), batches=True)
    assert binding.bind({"a": six, "b": six}, False, None).arrays[2].shape == (6, 3)
    for refusing, inputs in [
        (binding, {"a": six, "b": two}),
        (binding, {"a": two, "b": six}),
        (binding, {"a": six[:3], "b": six[:3]}),
        (binding, {"a": six[:0], "b": six[:0]}),
        (binder(port("a")), six),
        (binder(port("a"), outputs=[port("sum", (1, 3))], batches=True), six),
    ]:
        with pytest.raises(InputError, match="needs shape"):
            refusing.bind(inputs, False, None)
