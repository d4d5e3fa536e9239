"""The C core's routines for arrays: quantizing, narrowing integers, and measuring peaks.

Each conversion gives what the NumPy code in `arrays.py` gives, bit for bit. It gives None for
values that must be refused, and the NumPy code then raises the error that says why.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from .._dispatch import extension
from .._model.arrays import Array
from .._model.floats import MASKED
from ..tensor import TensorInfo
from .arrays import is_borrowable, is_quantized

#: A function that turns a contiguous, aligned array of a tensor's `dtype` into what the device
#: reads.
Convert: TypeAlias = Callable[[Array], Array | None]

FLOAT32 = np.dtype(np.float32)
#: Conversions of fewer elements keep the GIL, since getting it back may take 5 ms.
_LONG = 450_000
#: With fewer elements in a row of one channel, NumPy is as fast.
_SHORTEST_RUN = 8
_LARGEST_ZERO_POINT = 2**20


@functools.cache
def _function(name: str) -> tuple[Any, Any]:
    """Two ways to call the C function `name`: the first keeps the GIL, the second releases it."""
    core = extension.compiled()
    return getattr(core.lib, name), core.ffi.addressof(core.lib, name)


class Quantizer:
    """Quantizes and dequantizes arrays in C, with the scales and zero points of the tensor `info`.

    An array may hold a multiple of the tensor's batch. `run` is how many consecutive elements share
    one scale and zero point. If `vectors` is false, no SIMD instructions are used, so that tests
    can compare the results with and without them.
    """

    def __init__(self, info: TensorInfo, run: int, *, vectors: bool = True) -> None:
        assert info.quantization is not None
        core, storage = extension.compiled(), info.storage_dtype
        self._info, self._pointer = info, core.ffi.from_buffer
        self._quantize, self._dequantize = _function("aq_quantize"), _function("aq_dequantize")
        scales = core.ffi.new("float[]", np.ravel(info.quantization.scale).tolist())
        zero_points = core.ffi.new("int32_t[]", np.ravel(info.quantization.zero_point).tolist())
        self._parameters = scales, zero_points  # which the struct does not keep alive
        kind = storage.itemsize, storage.kind == "i", vectors and core.lib.aq_has_vectors()
        self.coding = core.ffi.new("aq_coding *", [scales, zero_points, len(scales), run, *kind])

    def quantize(self, values: Array) -> Array | None:
        """Quantize floats of any dtype and layout into a new array. Returns None if any is NaN."""
        if not is_borrowable(values, FLOAT32):
            with np.errstate(all="ignore"):
                values = np.array(values, FLOAT32, order="C")
        codes, count = np.empty(values.shape, self._info.storage_dtype), values.size
        quantize, pointer = self._quantize[count > _LONG], self._pointer
        return codes if quantize(self.coding, pointer(values), pointer(codes), count) else None

    def dequantize(self, codes: Array, target: Array | None) -> Array:
        """Turn stored `codes` into real values, and return those.

        They are written into `target` if that is a contiguous float32 array of the same shape, and
        otherwise into a new array.
        """
        if not is_borrowable(codes, self._info.storage_dtype):
            codes = np.array(codes, self._info.storage_dtype, order="C")
        if target is None or target.shape != codes.shape or not is_borrowable(target, FLOAT32):
            target = np.empty(codes.shape, FLOAT32)
        count, pointer = codes.size, self._pointer
        self._dequantize[count > _LONG](self.coding, pointer(codes), pointer(target), count)
        return target.astype(self._info.dtype, copy=False)


def quantizer_for(info: TensorInfo) -> Quantizer | None:
    """Make the C quantizer for the tensor `info`, or return None if it can have none.

    It has none if it is not quantized, if the C core is not in use, or if the C code does not cover
    its quantization, as with 32-bit codes. NumPy then does any converting.
    """
    quantization, storage = info.quantization, info.storage_dtype
    if quantization is None or not is_quantized(info) or not extension.wanted():
        return None
    if storage.kind not in "iu" or storage.itemsize > 2 or None in info.shape:
        return None
    zero_points, channels, run = np.ravel(quantization.zero_point), 1, _SHORTEST_RUN
    if (axis := quantization.axis) is not None:
        channels, run = info.shape[axis], math.prod(info.shape[axis:][1:])
    if not channels == zero_points.size == np.size(quantization.scale) or run < _SHORTEST_RUN:
        return None
    if zero_points.dtype.kind != "i" or np.any(abs(zero_points) > _LARGEST_ZERO_POINT):
        return None
    return Quantizer(info, run)


def narrower_for(given: np.dtype[Any], storage: np.dtype[Any]) -> Convert | None:
    """Make a function that checks in C that 64-bit integers fit in 32 bits, and converts them.

    That function takes an array of dtype `given`. It returns the array in dtype `storage`, or None
    if a value does not fit.

    `narrower_for` itself returns None without the C core, or unless `given` is a 64-bit integer
    dtype and `storage` is a 32-bit or 64-bit one of the same signedness.
    """
    if given.kind not in "iu" or given.itemsize != 8 or not extension.wanted():
        return None
    if storage.kind != given.kind or storage.itemsize < 4:
        return None
    pointer, is_signed = extension.compiled().ffi.from_buffer, given.kind == "i"
    fits, narrow = _function("aq_fits_32_bits"), _function("aq_narrow")

    def check(wide: Array) -> Array | None:
        return wide if fits[wide.size > _LONG](pointer(wide), wide.size, is_signed) else None

    def convert(wide: Array) -> Array | None:
        array, count = np.empty(wide.shape, storage), wide.size
        fitted = narrow[count > _LONG](pointer(wide), pointer(array), count, is_signed)
        return array if fitted else None

    return check if storage == given else convert


def numpy_magnitude(array: Array, mask_peak: float = 0.0, *, narrow: float = 1.0) -> float:
    """The peak of an array: the largest magnitude among its values.

    Floats of -1e9 and below are taken for an attention mask, and are left out. If the array has
    any, the result is at least `mask_peak`.

    The peak is NaN if any value is, and otherwise infinite if any is plus infinity. It is 0 for an
    array that is empty or all zeros.

    The peak is negated to mark floats that lie in a narrow band: their magnitudes are not all
    equal, and each is zero or over `narrow` times the peak. With `narrow` at 1 that never happens.
    """
    with np.errstate(all="ignore"):
        least, most = float(array.min(initial=0)), float(array.max(initial=0))
        if least <= MASKED and array.dtype.kind == "f":
            least = float(array.min(initial=0, where=array > np.float64(MASKED)))
            if mask_peak > max(most, -least):
                return mask_peak
    peak = max(most, -least)  # both are NaN, or neither
    if narrow < 1 and array.dtype.kind == "f" and peak:
        floor = np.float64(narrow * peak)
        if not 0 < abs(array.flat[0]) <= floor:  # which settles most arrays without another pass
            counted = (array != 0) & (array > np.float64(MASKED))
            if floor < np.abs(array).min(initial=np.inf, where=counted) < peak:
                return -peak
    return peak


def measurer(*, narrow: float = 1.0, vectors: bool = True) -> Callable[..., float]:
    """Return a function that measures an array's peak, in C if it can and otherwise in NumPy.

    That function takes ``(array, mask_peak=0.0)``. It leaves out an attention mask's huge negative
    values, and reports at least `mask_peak` if there are any. It returns the peak negated, as a
    flag, if the array's floats lie in a narrow band: their magnitudes are not all equal, and each
    is zero or over `narrow` times the peak.

    If `vectors` is false, the C code uses no SIMD instructions, so that tests can compare the
    results with and without them.
    """
    if not extension.wanted():
        return functools.partial(numpy_magnitude, narrow=narrow)
    measure = extension.compiled().magnitude
    vectors = vectors and bool(extension.compiled().lib.aq_has_vectors())

    def magnitude(array: Array, mask_peak: float = 0.0) -> float:
        peak: float | None = measure(array, narrow, mask_peak, vectors)
        if peak is None:  # it is strided, or of a dtype that the C code lacks
            array = np.require(array.ravel("K"), requirements=("C", "A"))
            peak = measure(array, narrow, mask_peak, vectors)
        return numpy_magnitude(array, mask_peak, narrow=narrow) if peak is None else peak

    return magnitude


def range_test(
    ranges: Iterable[tuple[str, float, float, float]], most_elements: int
) -> Callable[[dict[Any, Any]], bool]:
    """Make a quick test of whether a call's inputs, given as a dict, all have harmless peaks.

    Each of `ranges` has an input's name, its lowest and its highest harmless peak, and the peak
    that an attention mask's values (-1e9 and below) count as in it, where 0 leaves them out.

    The test returns True if each of those inputs is an array of at most `most_elements` whose peak
    is zero or in its range. It may also fail for an array of an unusual layout, so a failure only
    calls for a closer look.
    """
    ranges = tuple(ranges)
    if extension.wanted():
        core = extension.compiled()
        vectors = bool(core.lib.aq_has_vectors())
        return functools.partial(core.are_within, np.ndarray, ranges, most_elements, vectors)

    def are_within(inputs: dict[Any, Any]) -> bool:
        for name, lowest, highest, mask_peak in ranges:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.dtype.kind not in "fiub":
                return False
            if array.size > most_elements:
                return False
            if (peak := numpy_magnitude(array, mask_peak)) and not lowest <= peak <= highest:
                return False
        return True

    return are_within
