"""The checks of a call's arrays, in C and in Python, against what NumPy says of those arrays."""

import itertools
import sys

import numpy as np
import pytest

from aioqnn._dispatch import extension
from aioqnn._execute.kernels import range_test
from aioqnn._execute.taking import taker
from tests.support import needs

pytestmark = pytest.mark.emulated("windows", "aarch64")

F4 = np.dtype("f4")


@pytest.fixture(autouse=True, params=["c", "python"])
def language(request, monkeypatch):
    needs.need(request.param != "c" or extension.compiled() is not None, "needs the C core")
    monkeypatch.setenv("AIOQNN_DISPATCH", request.param)


def specs(*names, shape=(2, 3)):
    return [(name, shape, F4) for name in names]


def test_arrays_come_in_the_graphs_order_with_none_for_what_out_lacks():
    a, b, z = (np.zeros((2, 3), F4) for _ in range(3))
    take = taker(specs("a", "b"), specs("y", "z"))
    for out, wanted in [({}, [a, b]), ({"z": z}, [a, b, None, z])]:
        arrays, has_views = take({"b": b, "a": a}, out)
        assert [*map(id, arrays)] == [*map(id, wanted)] and not has_views
    assert take({"a": a, "b": a[...]}, {})[1]
    assert take({"a": a}, {}) is None
    assert take({"a": a, "b": b}, {"z": z, "other": z.copy()}) is None
    assert take({"a": a, "b": b}, {"z": None}) is None


UNFIT = {
    "list": lambda: np.zeros((2, 3)).tolist(),
    "buffer": lambda: memoryview(np.zeros((2, 3), F4)),
    "masked": lambda: np.ma.zeros((2, 3), F4),
    "shape": lambda: np.zeros((3, 2), F4),
    "rank": lambda: np.zeros((2, 3, 1), F4),
    "same width": lambda: np.zeros((2, 3), "i4"),
    "byte order": lambda: np.zeros((2, 3), F4.newbyteorder()),
    "dates": lambda: np.zeros((2, 3), "M8[s]"),
    "columns": lambda: np.zeros((2, 3), F4, order="F"),
    "strided": lambda: np.zeros((2, 6), F4)[:, ::2],
    "reversed": lambda: np.zeros((2, 3), F4)[::-1],
    "unaligned": lambda: np.zeros(25, "u1")[1:].view(F4).reshape(2, 3),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_an_array_that_the_device_cannot_use_as_it_is_is_not_taken(kind):
    take, good, bad = taker(specs("x"), specs("y")), np.zeros((2, 3), F4), UNFIT[kind]()
    references = sys.getrefcount(good), sys.getrefcount(bad)
    assert take({"x": bad}, {}) is None
    assert take({"x": good}, {"y": bad}) is None
    assert (sys.getrefcount(good), sys.getrefcount(bad)) == references


def test_a_read_only_array_is_taken_only_as_an_input():
    take, frozen = taker(specs("x"), specs("y")), np.frombuffer(bytes(24), F4).reshape(2, 3)
    assert take({"x": frozen}, {})
    assert take({"x": frozen.copy()}, {"y": frozen}) is None


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1)])
def test_scalars_and_empty_arrays_are_taken(shape):
    x, y = np.zeros(shape, F4), np.zeros(shape, F4)
    assert taker(specs("x", shape=shape), specs("y", shape=shape))({"x": x}, {"y": y})


def test_only_an_output_that_shares_memory_is_refused():
    random, memory, refused = np.random.default_rng(0), np.zeros(120, F4), 0
    for _ in range(300):
        arrays = [memory[at : at + random.integers(1, 20)] for at in random.integers(100, size=5)]
        tensors = [(str(at), array.shape, F4) for at, array in enumerate(arrays)]
        named = [(str(at), array) for at, array in enumerate(arrays)]
        pairs = (pair for pair in itertools.combinations(range(5), 2) if pair[1] >= 3)
        is_shared = any(np.shares_memory(arrays[a], arrays[b]) for a, b in pairs)
        taken = taker(tensors[:3], tensors[3:])(dict(named[:3]), dict(named[3:]))
        assert (taken is None) == is_shared
        refused += is_shared
    assert 50 < refused < 250


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "value, is_harmless",
    [(0, True), (0.5, True), (-100, True), (0.25, False), (101, False), (np.nan, False)],
)
def test_every_input_is_held_to_its_own_range(dtype, value, is_harmless):
    test = range_test([("a", 0, 1000.0, 0), ("b", 0.5, 100.0, 0)], 10)
    inputs = {"a": np.full(3, 500, dtype), "b": np.array([0, value, 0], dtype)}
    assert test(inputs) is is_harmless


@pytest.mark.parametrize(
    "given",
    [None, [1.0], np.ones(11, F4), np.ones(2, "M8[s]"), np.ones(2, object), np.ones(2, "S1")],
)
def test_what_cannot_be_measured_at_once_is_not_called_harmless(given):
    assert range_test([("a", 0, 10.0, 0)], 10)({"a": given}) is False
    assert range_test([("a", 0, 10.0, 0)], 10)({}) is False


@pytest.mark.parametrize("value", [-1e9, -np.inf])
def test_a_masks_values_count_as_the_peak_that_is_given_for_them(value):
    inputs = {"a": np.array([1, value], F4)}
    assert range_test([("a", 0, 10.0, 0)], 10)(inputs) is True
    assert range_test([("a", 0, 10.0, np.inf)], 10)(inputs) is False
