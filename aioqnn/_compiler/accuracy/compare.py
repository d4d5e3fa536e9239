"""Measures how far one tensor is from another, and whether float16 can hold it."""

from collections.abc import Mapping

import numpy as np

from ..._model.agreement import SCALE_OF_ZEROS
from ..._model.agreement import errors as errors
from ..._model.agreement import peak as peak
from ..._model.arrays import Array
from ..._model.floats import FLOAT16_MAX as FLOAT16_MAX
from ..._model.floats import MINUS_INFINITY
from ..._model.report import OutputAccuracy

#: The largest error allowed in a node on equal inputs, as a share of its output's peak.
TOLERANCE = 0.01

INT32_MAX = 2**31 - 1

# float16 keeps fewer than its eleven bits below 6.1e-5, and backends may flush those to zero.
TINY = 1e-4
_STEP = 2.0**-10


def relative_error(actual: Array, expected: Array) -> float:
    """The largest error of any element, as a share of the peak of `expected`.

    If `expected` is all zeros, its peak is taken as 0.1.
    """
    return float(errors(actual, expected).max(initial=0)) / (peak(expected) or SCALE_OF_ZEROS)


def allowance(expected: Array) -> float:
    """The largest absolute error allowed in any element of a result that should be `expected`.

    It is 1% of the peak for floats, and 0 for other types. Floats that are all zeros are taken to
    have a peak of 0.1.
    """
    return TOLERANCE * (peak(expected) or SCALE_OF_ZEROS) if expected.dtype.kind == "f" else 0.0


def is_close(actual: Array, expected: Array) -> bool:
    """Whether every element is within 1% of the peak of `expected`. Integers must be equal."""
    return bool(errors(actual, expected).max(initial=0) <= allowance(expected))


def accuracy(actual: Array, expected: Array) -> OutputAccuracy:
    """Measure how far the output `actual` is from `expected`.

    It gives the cosine similarity, and the largest error, both absolute and as a share of the peak.
    The cosine is 0 if their sizes differ. If either is all zeros, it is 1 when the largest error is
    under 0.0001, and otherwise 0.
    """
    largest, cosine = float(errors(actual, expected).max(initial=0)), 0.0
    if actual.size == expected.size:
        got, wanted = (one.astype(np.float64).ravel() for one in (actual, expected))
        counted = np.isfinite(wanted) & (wanted > MINUS_INFINITY)
        got, wanted = np.nan_to_num(got[counted], posinf=0, neginf=0), wanted[counted]
        lengths = float(np.linalg.norm(got) * np.linalg.norm(wanted))
        cosine = min(float(got @ wanted) / lengths, 1.0) if lengths else float(largest < TINY)
    return OutputAccuracy(cosine, largest, largest / (peak(expected) or SCALE_OF_ZEROS))


def accuracies(
    actual: Mapping[str, Array], expected: Mapping[str, Array]
) -> dict[str, OutputAccuracy]:
    return {name: accuracy(actual[name], one) for name, one in expected.items() if name in actual}


def magnitude(tensor: Array) -> float:
    """The largest absolute value among a tensor's finite values.

    The huge negative values of an attention mask count too.
    """
    values = tensor.astype(np.float64)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def is_out_of_range(tensor: Array) -> bool:
    """Whether a tensor's values are beyond what the HTP computes with.

    For floats, the peak is then over 65,504, infinite, or under 0.0001 without being zero, which
    float16 cannot hold well. For 64-bit integers, it is too large for int32.
    """
    size = magnitude(tensor)
    if tensor.dtype.kind == "f":
        return size > FLOAT16_MAX or 0 < size < TINY or bool(np.isinf(tensor).any())
    return size > INT32_MAX + 1 and tensor.dtype.itemsize == 8


def perturbed(values: Array, reference: Array, random: np.random.Generator, sign: int = 1) -> Array:
    """Return `values` with each float moved at random by up to one float16 step.

    This imitates a different rounding. `reference` has the CPU's own values of the same tensor. A
    value stays as it is if it equals the CPU's and float16 holds it exactly. With the same state of
    `random`, a `sign` of -1 makes the opposite moves.
    """
    if values.dtype.kind != "f":
        return values
    with np.errstate(all="ignore"):
        rounded = values.astype(np.float16) != values
        rounded |= values != reference if reference.shape == values.shape else True
        noise = random.uniform(0.5, 1, values.shape) * random.choice([-sign, sign], values.shape)
        moved = np.asarray(values * (1 + _STEP * noise * rounded)).astype(values.dtype)
    return np.where(np.isfinite(moved), moved, values)
