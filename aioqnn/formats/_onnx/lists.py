"""Reading the lists of sizes in ``dims``, and the values in ``pad``."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._words import did_you_mean, quoted
from ...errors import InputError
from .._model.sizes import Array, Sizes, is_list
from .dims import checked_dims, checked_size, dimension_names
from .reader import Value

#: Each is a compile, and a copy of the weights in memory.
MOST_SIZES = 64


def checked_lists(
    label: str, name: str, inputs: Sequence[Value], dims: Mapping[str, Any], pad: object
) -> tuple[Sizes, dict[str, int]]:
    """The sizes to load, and the dims of the largest. A call's errors use `name`."""
    lists = {}
    for key in (key for key, sizes in dims.items() if is_list(sizes)):
        lists[key] = tuple(sorted({checked_size(key, size) for size in dims[key]}))
        if not lists[key]:
            raise InputError(f'dims["{key}"] is empty. List its sizes, as in [16, 64].')
    largest = checked_dims(label, inputs, {**dims, **{k: v[-1] for k, v in lists.items()}}, lists)
    if (count := math.prod(map(len, lists.values()))) > MOST_SIZES:
        raise InputError(
            f"dims makes {count} combinations of sizes, and each would be compiled and held in "
            f"memory. List fewer: {MOST_SIZES} is the most."
        )
    shapes: dict[str, tuple[int | str, ...]] = {}
    for value in inputs:
        if not lists.keys().isdisjoint(keys := dimension_names(value)):
            shapes[value.name] = tuple(
                size or 0 if key is None else key if key in lists else largest[key]
                for key, size in zip(keys, value.shape or (), strict=True)
            )
    if not isinstance(pad, Mapping | None):
        raise InputError(f'pad maps inputs to values, like {{"input_ids": 1}}, and got {pad!r}.')
    values = dict(pad or {})
    for key in values.keys() - shapes.keys():
        raise InputError(
            f'pad names "{key}", and the inputs of {label} that are padded are {quoted(shapes)}.'
            f"{did_you_mean(key, shapes, 'Leave it out.')}"
        )
    fills = {one.name: _fill(one, values.get(one.name, 0)) for one in inputs if one.name in shapes}
    return Sizes(name, dict(sorted(lists.items())), shapes, fills), largest


def _fill(value: Value, given: Any) -> Array:
    dtype = value.dtype or np.dtype(np.float32)
    if isinstance(given, int | float | np.number | np.bool_ | np.ndarray):
        number = np.asarray(given)
        if number.ndim == 0 and number.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                fill = number.astype(dtype)
            is_rounded = dtype.kind == "f" and np.isfinite(fill)
            if is_rounded or fill.item() == number.item():
                return fill
    raise InputError(
        f'pad["{value.name}"] is {given!r}, and that input holds {dtype}. '
        "Give one number that it can hold."
    )
