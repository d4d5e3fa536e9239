"""The guard's measure of an array, in the C core and in NumPy, against plain Python."""

import functools
import math
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

from aioqnn._dispatch import extension
from aioqnn._execute import kernels, magnitudes
from aioqnn._tasks.loops import current_loop
from tests.support import needs

pytestmark = pytest.mark.emulated("windows", "aarch64")


@pytest.fixture(params=["vectors", "plain", "numpy"])
def measurer(request, monkeypatch):
    if request.param == "numpy":
        return lambda **given: functools.partial(kernels.numpy_magnitude, **given)
    needs.need(extension.compiled() is not None, "needs the C core")
    monkeypatch.delenv("AIOQNN_DISPATCH", raising=False)
    return functools.partial(kernels.measurer, vectors=request.param == "vectors")


@pytest.fixture
def magnitude(measurer):
    return measurer()


def expected(array):
    values = [float(one) for one in array.ravel().tolist()]
    if any(map(math.isnan, values)):
        return math.nan
    return max((abs(one) for one in values if array.dtype.kind != "f" or one > -1e9), default=0)


def edges(dtype):
    if dtype.kind == "b":
        return [True]
    if dtype.kind != "f":
        return [np.iinfo(dtype).min, np.iinfo(dtype).max, 100]
    info = np.finfo(dtype)
    near_mask = [] if dtype.itemsize == 2 else [-1e9, 1e9, np.nextafter(dtype.type(-1e9), 0)]
    return [
        info.min,
        info.max,
        info.smallest_subnormal,
        -7.5,
        np.inf,
        -np.inf,
        np.nan,
        -np.nan,
        *near_mask,
    ]


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?", ">f4"]
)
def test_one_value_is_found_wherever_it_is(magnitude, dtype):
    for value in edges(np.dtype(dtype)):
        for count, at in [(1, 0), (256, 255), (600, 0), (600, 301), (600, 599)]:
            for rest in (0, 1):
                array = np.full(count, rest, dtype)
                array[at] = value
                np.testing.assert_equal(magnitude(array), expected(array), str(value))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "values, found",
    [
        ([100, 99], -100),
        ([0, -100, -90, -np.inf], -100),
        ([100, 87], 100),
        ([100, 100, 0], 100),
        ([0, 0], 0),
        ([100, np.inf], np.inf),
        ([100, 99, np.nan], np.nan),
    ],
)
def test_narrow_floats_have_a_negative_peak(measurer, dtype, values, found):
    for repeats in (1, 300):
        array = np.array(values * repeats, dtype)
        np.testing.assert_equal(measurer(narrow=7 / 8)(array), found)
    assert measurer(narrow=7 / 8)(np.int64([100, 99])) == 100


@pytest.mark.parametrize("peaks, whole", [((-3, -4), -4), ((0, -3), -3), ((1, -3), 3)])
def test_an_array_is_narrow_only_if_each_slice_is(peaks, whole):
    assert magnitudes._joined(*peaks) == whole


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
def test_a_masks_values_can_be_given_a_peak(magnitude, dtype):
    for at in (0, 301, 599):
        array = np.full(600, 3, dtype)
        assert magnitude(array, 1e9) == 3
        array[at] = -np.inf
        assert (magnitude(array, 1e9), magnitude(array)) == (1e9, 3)
        for other in (np.inf, np.nan):
            array[1] = other
            np.testing.assert_equal(magnitude(array, 1e9), other)


def test_any_layout_is_measured(magnitude):
    array = np.random.default_rng(0).normal(size=(30, 40)).astype("f4")
    unaligned = np.frombuffer(b"\0" + array.tobytes(), "f4", offset=1)
    spread = np.broadcast_to(array[0], (5, 40))
    for view in (
        array.T,
        array[::2, 1::3],
        array[::-1],
        array[:0],
        array[3, 4, ...],
        spread,
        unaligned,
    ):
        assert magnitude(view) == expected(view)


async def test_a_scan_runs_while_its_caller_waits_and_stops_when_closed(monkeypatch):
    monkeypatch.setattr(magnitudes, "_SLICE", 100)
    call, seen = SimpleNamespace(loop=current_loop(), check=lambda: None), []

    def counted(values, mask_peak):
        seen.append(values.size)
        return kernels.numpy_magnitude(values)

    arrays = {"x": np.arange(-300.0, 100).reshape(20, 20).T, "y": np.ones(250), "z": np.ones(0)}
    arrays["y"][5] = np.nan
    scan = magnitudes.Scan(call, counted, arrays)
    assert not seen
    await anyio.wait_all_tasks_blocked()
    assert seen
    np.testing.assert_equal(await scan.finish(), {"x": 300, "y": np.nan, "z": 0})
    assert (sum(seen), max(seen)) == (650, 100)
    magnitudes.Scan(call, counted, arrays).close()
    await anyio.wait_all_tasks_blocked()
    assert sum(seen) == 650
