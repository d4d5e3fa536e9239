"""Checks a call's dict of inputs, its feed, as strictly as ONNX Runtime does.

`Graph.execute` converts arrays that ONNX Runtime would refuse, and a session must refuse them too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._formats.onnx.reader import DTYPES
from .._model.arrays import Array

_SPELLINGS = {"float32": "float", "float64": "double"}
#: By ONNX Runtime's names for them, the types that a `Graph` has.
TYPES = {f"tensor({_SPELLINGS.get(name, name)})": np.dtype(name) for name in DTYPES.values()}


class Feeds:
    """Checks the input dicts of an ONNX Runtime session's calls against its declared inputs.

    It is made from the session's `get_inputs()`, which must all be tensors of a type in `TYPES`,
    the dtypes that a `Graph` takes. `names` holds the inputs' names, and `dimensions` the names of
    their open dimensions.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._inputs = [(one.name, TYPES[one.type], tuple(one.shape)) for one in inputs]
        self.names = {one.name for one in inputs}
        self.dimensions = {size for one in inputs for size in one.shape if isinstance(size, str)}

    @property
    def values(self) -> int | None:
        """The number of elements in all of a call's inputs, or None if a dimension is open."""
        shapes = [shape for _, _, shape in self._inputs]
        if all(isinstance(size, int) for shape in shapes for size in shape):
            return sum(map(math.prod, shapes))
        return None

    def arrays(self, feed: Mapping[str, Any]) -> dict[str, Array] | None:
        """Return `feed`, a call's inputs by name, as NumPy arrays. Lists are converted.

        Returns None unless it holds exactly the model's inputs, each a list or an array of the
        declared dtype and shape.
        """
        if len(feed) != len(self._inputs):
            return None
        arrays = {}
        for name, dtype, shape in self._inputs:
            value = feed.get(name)
            if type(value) is list:
                try:
                    value = np.array(value, dtype)
                except (TypeError, ValueError, OverflowError):
                    return None
            if not isinstance(value, np.ndarray) or value.dtype != dtype:
                return None
            if value.shape != shape and not _fits(value.shape, shape):
                return None
            arrays[name] = value
        return arrays


def _fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    if not declared:  # ONNX Runtime shows an unknown rank as it does a scalar's
        return True
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, declared, strict=True)
    )
