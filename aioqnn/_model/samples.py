"""Makes up inputs for a compiled graph, from their shapes and dtypes alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tensor import TensorInfo


def sample_inputs(inputs: Mapping[str, TensorInfo]) -> dict[str, NDArray[Any]]:
    """Make up an array for each of a graph's inputs. They are the same on every run.

    Floats and uint8 images get noise. Other types get ones, since they are usually indices or
    masks: 1 is in range for nearly every table, and as a mask it switches no work off.
    """
    random = np.random.default_rng(0)

    def sample(info: TensorInfo) -> NDArray[Any]:
        if info.dtype.kind == "f":
            return np.asarray(random.random(info.shape), info.dtype)
        if info.dtype == np.uint8:
            return random.integers(0, 256, info.shape, np.uint8)
        return np.ones(info.shape, info.dtype)

    return {name: sample(info) for name, info in inputs.items()}
