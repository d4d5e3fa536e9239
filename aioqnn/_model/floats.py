"""Float values that have a meaning of their own."""

import numpy as np

from .arrays import Array

FLOAT16_MAX = 65504.0
#: In an input, this value and those below it are a mask's way of saying minus infinity. The C core
#: has the same limit, in magnitude.c.
MASKED = -1e9
#: Any value below this stands for minus infinity, wherever it is: no model computes with it.
MINUS_INFINITY = -1e30


def input_peak(array: Array) -> float:
    """An input's largest magnitude, without NaN, infinity and the values of a mask."""
    return float(np.abs(array[np.isfinite(array) & (array > np.float64(MASKED))]).max(initial=0))
