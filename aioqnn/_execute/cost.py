"""Chooses the conversion that an input needs, and estimates how long it would block the loop.

The unit of cost is the time that NumPy takes to convert one element.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._model.arrays import Array
from ..errors import InputError
from ..tensor import TensorInfo
from .arrays import has_nan, is_converted, may_wrap, to_storage
from .kernels import FLOAT32, Convert, Quantizer, narrower_for

#: The cost of one element: converted in the C core, searched for NaN, and read from a list.
IN_C, _SCANNED, _IN_A_LIST = 1 / 3, 1 / 7, 10
_AN_ARRAY = 1000
_MOST_AXES = 64


def conversion_for(
    info: TensorInfo, quantizer: Quantizer | None, *, raw: bool, narrow: bool, scanned: bool
) -> tuple[Convert | None, float]:
    """Choose the function that turns an array of the input `info` into what the device stores.

    The array is taken to have the dtype that users give already, or with `raw` the device's own.
    `quantizer` is the input's fast quantizer, if it has one. `narrow` says that the backend
    computes 64-bit integers in 32 bits, and `scanned` that NaN must be refused.

    Returns the function and its cost for each element, where 1 is a plain NumPy conversion. The
    function is None if the array needs nothing done, and itself returns None for an array with
    values that it refuses.
    """
    storage = info.storage_dtype
    given = storage if raw else info.dtype
    if not may_wrap(storage, narrow) and (raw or not is_converted(info)):
        return (_without_nan, _SCANNED) if scanned else (None, 0)
    if quantizer:
        return quantizer.quantize, IN_C if given == FLOAT32 else 1
    if narrower := narrower_for(given, storage):
        return narrower, IN_C

    def convert(array: Array) -> Array | None:
        try:
            array = to_storage(array, info, "", raw=raw, narrow=narrow)
        except InputError:
            return None
        return _without_nan(array) if scanned else array

    return convert, 1


def _without_nan(array: Array) -> Array | None:
    return None if has_nan(array) else array


def cost_to_read(value: Any) -> float:
    """Estimate the most that it costs to make an array of `value`: an array, a tensor or lists.

    The unit is the time that NumPy takes to convert one element. The cost is infinite if the size
    is unknown.
    """
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return _AN_ARRAY + math.prod(size for size in shape if isinstance(size, int))
    if hasattr(value, "__array__") or hasattr(value, "__dlpack__"):
        return math.inf  # its size is unknown
    count = 1
    for _ in range(_MOST_AXES):
        if not isinstance(value, Sequence) or not value or isinstance(value, str | memoryview):
            break
        count, value = count * len(value), value[0]
    return _AN_ARRAY + count * max(_IN_A_LIST, value.size if isinstance(value, np.ndarray) else 1)
