"""Limits on floats: the ends of float16, and those that stand for minus infinity."""

import numpy as np

from .arrays import Array

FLOAT16_MAX = 65504.0
#: float16's least normal value. It keeps fewer bits below this, and backends may flush those to 0.
FLOAT16_LEAST = 2.0**-14
#: In an input, this value and those below it are a mask's way of saying minus infinity. The C core
#: has the same limit, in magnitude.c.
MASKED = -1e9
#: Any value below this stands for minus infinity, wherever it is: no model computes with it.
MINUS_INFINITY = -1e30


def input_peak(array: Array) -> float:
    """The largest magnitude in an input, leaving out NaN, infinities and values of -1e9 or less.

    Attention masks use such values for minus infinity.
    """
    return float(np.abs(array[np.isfinite(array) & (array > np.float64(MASKED))]).max(initial=0))
