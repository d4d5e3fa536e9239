"""Makes up inputs for a compiled graph, from their shapes and dtypes alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tensor import TensorInfo


def sample_inputs(inputs: Mapping[str, TensorInfo]) -> dict[str, NDArray[Any]]:
    """The same arrays on every run: noise for images and reals, and ones for the rest.

    Wider integers are usually indices or masks. One is in range for nearly every table, and as a
    mask it switches no work off.
    """
    random = np.random.default_rng(0)

    def sample(info: TensorInfo) -> NDArray[Any]:
        if info.dtype.kind == "f":
            return np.asarray(random.random(info.shape), info.dtype)
        if info.dtype == np.uint8:
            return random.integers(0, 256, info.shape, np.uint8)
        return np.ones(info.shape, info.dtype)

    return {name: sample(info) for name, info in inputs.items()}
