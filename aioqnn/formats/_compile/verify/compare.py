"""How far one tensor is from another, and whether float16 can hold it."""

import math
from collections.abc import Mapping

import numpy as np

from ..._model.report import OutputAccuracy
from ..._onnx.cpu import Array

#: The share of its peak that a tensor may be off by.
TOLERANCE = 0.01

FLOAT16_MAX = 65504.0
INT32_MAX = 2**31 - 1

# float16 keeps fewer than its eleven bits below 6.1e-5, and backends may flush those to zero.
FAINT = 1e-4
# Any value below this is a mask's way of saying minus infinity, and any far-off value will do.
_MASKED, _FAR = -1e30, 60000.0
_PEAK_OF_ZEROS = 0.1
_STEP = 2.0**-10


def errors(actual: Array, expected: Array) -> Array:
    """Each element's distance. Where the CPU gives NaN there is no right answer to miss."""
    if actual.shape != expected.shape:
        if actual.size != expected.size:
            return np.full(expected.shape if expected.size else (), math.inf)
        actual = actual.reshape(expected.shape)
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.nan_to_num(np.abs(got - wanted), nan=math.inf, posinf=math.inf)
        fine = np.isnan(wanted) | ((wanted < _MASKED) & (got < -_FAR))
        fine |= np.isposinf(wanted) & (got > _FAR)
    return np.where(fine, 0.0, distance)


def peak(tensor: Array) -> float:
    """The largest size among its values, but for masked and infinite ones."""
    values = tensor.astype(np.float64)
    return float(np.abs(values[np.isfinite(values) & (values > _MASKED)]).max(initial=0))


def relative_error(actual: Array, expected: Array) -> float:
    return float(errors(actual, expected).max(initial=0)) / (peak(expected) or _PEAK_OF_ZEROS)


def allowance(expected: Array) -> float:
    """How far an element may be off. Integers are to be exact."""
    return TOLERANCE * (peak(expected) or _PEAK_OF_ZEROS) if expected.dtype.kind == "f" else 0.0


def is_close(actual: Array, expected: Array) -> bool:
    return bool(errors(actual, expected).max(initial=0) <= allowance(expected))


def accuracy(actual: Array, expected: Array) -> OutputAccuracy:
    largest, cosine = float(errors(actual, expected).max(initial=0)), 0.0
    if actual.size == expected.size:
        got, wanted = (one.astype(np.float64).ravel() for one in (actual, expected))
        counted = np.isfinite(wanted) & (wanted > _MASKED)
        got, wanted = np.nan_to_num(got[counted], posinf=0, neginf=0), wanted[counted]
        lengths = float(np.linalg.norm(got) * np.linalg.norm(wanted))
        cosine = min(float(got @ wanted) / lengths, 1.0) if lengths else float(largest < FAINT)
    return OutputAccuracy(cosine, largest, largest / (peak(expected) or _PEAK_OF_ZEROS))


def accuracies(
    actual: Mapping[str, Array], expected: Mapping[str, Array]
) -> dict[str, OutputAccuracy]:
    return {name: accuracy(actual[name], one) for name, one in expected.items() if name in actual}


def reach(tensor: Array) -> float:
    """The largest size among its finite values, masks included."""
    values = tensor.astype(np.float64)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def is_out_of_range(tensor: Array) -> bool:
    """Whether it is past float16's or int32's end, or so faint that float16 loses it."""
    size = reach(tensor)
    if tensor.dtype.kind == "f":
        return size > FLOAT16_MAX or 0 < size < FAINT or bool(np.isinf(tensor).any())
    return size > INT32_MAX + 1 and tensor.dtype.itemsize == 8


def shaken(values: Array, truth: Array, random: np.random.Generator, sign: int = 1) -> Array:
    """Moved by up to one of float16's steps, but for the elements that no rounding touches."""
    if values.dtype.kind != "f":
        return values
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float16) != values
        rounded |= values != truth if truth.shape == values.shape else True
        noise = random.uniform(0.5, 1, values.shape) * random.choice([-sign, sign], values.shape)
        moved = np.asarray(values * (1 + _STEP * noise * rounded)).astype(values.dtype)
    return np.where(np.isfinite(moved), moved, values)
