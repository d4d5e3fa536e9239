"""Constant folding: NumPy versions of the ops that exporters use for shapes and indices."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ..._model.arrays import Array


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[n]), -x.shape[axis])  # ONNX clamps it, also when stepping back
        index[axis] = slice(start, int(ends[n]), 1 if steps is None else int(steps[n]))
    return x[tuple(index)]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _gather_elements(x: Array, indices: Array, axis: int = 0) -> Any:
    places: list[Any] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return x[tuple(places)]


def _first(x: Array, *_: Any, **__: Any) -> Array:
    return x


def _filled(shape: Array, value: Any = 0) -> Array:
    return np.full(tuple(shape), np.ravel(value)[0])


#: Each takes a node's inputs, and its attributes by name. The caller gives the result its dtype
#: and shape, so a Cast or a Reshape only has to return its input.
FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _first),
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Div": _divide,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Range": lambda start, limit, delta: np.arange(start.item(), limit.item(), delta.item()),
    "Reciprocal": np.reciprocal,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": np.tile,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Where": np.where,
}
