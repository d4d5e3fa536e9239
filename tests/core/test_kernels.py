"""The C core's conversions give what NumPy's give, bit for bit, with and without vectors."""

import os
from pathlib import Path

import numpy as np
import pytest

from aioqnn import InputError, Quantization, TensorInfo
from aioqnn._dispatch import extension
from aioqnn._execute import kernels
from aioqnn._execute.arrays import from_storage, to_storage
from tests.support import needs

pytestmark = pytest.mark.emulated("windows", "aarch64")

STORAGES = ["u1", "i1", "u2", "i2"]
FLOAT = np.finfo("f4")
EDGES = [0, FLOAT.smallest_subnormal, FLOAT.tiny, 0.49999997, 2**22 + 0.5, 2**31, FLOAT.max, np.inf]


@pytest.fixture(autouse=True)
def c_core(monkeypatch):
    needs.need(extension.compiled() is not None, "needs the C core")
    monkeypatch.delenv("AIOQNN_DISPATCH", raising=False)


@pytest.fixture(params=[True, False], ids=["vectors", "plain"])
def vectors(request):
    return request.param


def tensor(shape, storage, *quantization, dtype="f4"):
    return TensorInfo("x", shape, np.dtype(dtype), np.dtype(storage), Quantization(*quantization))


def assert_same(quantizer, info, values, codes):
    wanted = to_storage(values, info, "x", raw=False, narrow=False), from_storage(codes, info)
    for ours, numpys in zip(
        (quantizer.quantize(values), quantizer.dequantize(codes, None)), wanted, strict=True
    ):
        assert (ours.dtype, ours.shape) == (numpys.dtype, numpys.shape)
        assert ours.tobytes() == numpys.tobytes(), info


@pytest.mark.parametrize("storage", STORAGES)
def test_every_code_tie_and_edge(storage, vectors):
    limits = np.iinfo(storage)
    codes = np.arange(limits.min, limits.max + 1).astype(storage)
    for scale, zero_point in [
        (1, 0),
        (0.25, limits.min),
        (1 / 255, limits.max),
        (0.0137, 101),
        (3e-40, 7),
        (1e30, -(2**20)),
    ]:
        halves = np.arange(2 * limits.min - 5, 2 * limits.max + 6) / 2 - zero_point
        ties = (halves * np.float32(scale)).astype("f4")
        edges = np.array([EDGES, np.negative(EDGES)], "f4").ravel()
        around = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
        values = np.concatenate([edges, ties, *around, edges])
        info = tensor(values.shape, storage, scale, zero_point)
        with np.errstate(all="ignore"):
            assert_same(kernels.Quantizer(info, 0, vectors=vectors), info, values, codes)


@pytest.mark.parametrize("storage", ["u1", "i1"])
def test_a_lone_value_near_a_tie_among_ordinary_ones(storage):
    """Vector code may divide only the blocks that hold such a value."""
    random = np.random.default_rng(0)
    for scale in random.uniform(0.001, 3, 8).astype("f4"):
        ties = ((np.arange(-260, 260) + 0.5) * scale).astype("f4")
        near = (ties.view("i4") + np.arange(-6, 7, dtype="i4")[:, None]).view("f4").ravel()
        far = np.outer([1, -1], [*EDGES, *(2**15 - np.arange(300)) * scale]).astype("f4").ravel()
        rare = np.concatenate([near, far])
        values = (random.integers(-300, 300, (len(rare), 32)) * scale).astype("f4")
        values[np.arange(len(rare)), random.integers(0, 32, len(rare))] = rare
        info = tensor(values.shape, storage, float(scale), int(random.integers(0, 128)))
        with np.errstate(all="ignore"):
            assert_same(kernels.Quantizer(info, 0), info, values, np.zeros(values.shape, storage))


@pytest.mark.parametrize("storage", STORAGES)
def test_every_length_and_a_nan_at_every_place(storage, vectors):
    info = tensor((1,), storage, 0.3, 9)
    quantizer, random = kernels.Quantizer(info, 0, vectors=vectors), np.random.default_rng(0)
    for length in range(36):
        values = random.normal(0, 50, length + 1).astype("f4")[1:]
        assert_same(quantizer, info, values, random.integers(0, 127, length).astype(storage))
    for nan in (0x7FC00000, 0xFFC00000, 0x7F800001):
        for place in range(length):
            spoiled = values.copy()
            spoiled.view("u4")[place] = nan
            assert quantizer.quantize(spoiled) is None


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("axis", [0, 1, -2])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_channels_batches_and_other_floats(storage, axis, dtype):
    random, shape = np.random.default_rng(0), (2, 3, 21)
    scales, zero_points = random.random(shape[axis]) + 0.1, random.integers(0, 99, shape[axis])
    info = tensor(shape, storage, scales, zero_points, axis, dtype=dtype)
    given = (6 if axis else 2, *shape[1:])
    values = random.normal(0, 90, given[::-1]).astype(dtype).T
    codes = random.integers(0, 127, given).astype(storage)
    assert_same(kernels.quantizer_for(info), info, values, codes)


@pytest.mark.parametrize("kind", ["i", "u"])
@pytest.mark.parametrize("size", [4, 8])
def test_integers_are_refused_just_where_numpy_refuses_them(kind, size):
    wide, storage = np.dtype(f"{kind}8"), np.dtype(f"{kind}{size}")
    info, step = TensorInfo("x", (11,), wide, storage), kernels.narrower_for(wide, storage)
    near = [sign * 2**bit + by for sign in (1, -1) for bit in (0, 31, 32, 63) for by in (-1, 0, 1)]
    for value in (one for one in near if np.iinfo(wide).min <= one <= np.iinfo(wide).max):
        for place in (0, 5, 10):
            array = np.arange(11, dtype=wide)
            array[place] = value
            try:
                wanted = to_storage(array, info, "x", raw=False, narrow=True)
            except InputError:
                assert step(array) is None
            else:
                np.testing.assert_array_equal(step(array), wanted, strict=True)


def test_the_search_for_nan_finds_nothing_else():
    core = extension.compiled()
    values = np.array([EDGES, np.negative(EDGES)] * 2, "f4").ravel()
    assert core.lib.aq_has_no_nan(core.ffi.from_buffer(values), values.size)
    for nan in (0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF):
        for place in range(values.size):
            spoiled = values.copy()
            spoiled.view("u4")[place] = nan
            assert not core.lib.aq_has_no_nan(core.ffi.from_buffer(spoiled), values.size)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists() or os.name == "nt", reason="needs Linux")
def test_the_core_uses_avx2_where_the_processor_has_it():
    if "avx2" in Path("/proc/cpuinfo").read_text().split():
        assert extension.compiled().lib.aq_has_vectors()
