"""Validates two options of a load: the lists of sizes in ``dims=``, and the values in ``pad=``."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._model.arrays import Array
from ..._model.sizes import is_list
from ..._words import did_you_mean, quoted
from ...errors import InputError
from .dims import checked_size
from .reader import Value

#: The most sizes in one list, and the most combinations of several lists.
#: Each is a compile, and a copy of the weights in memory.
MOST_SIZES = 64


def lists_in(dims: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Pick out the dimensions for which the user's `dims` gives a list of lengths, not one length.

    Returns each such list by the dimension's name, sorted and without repeats. It raises
    `InputError` if a list is empty or holds anything but positive integers, or if the lists make
    more than 64 combinations.
    """
    lists, count = {}, 1
    too_many = (
        f"and each would be compiled and held in memory. List fewer: {MOST_SIZES} is the most."
    )
    for key in (key for key, sizes in dims.items() if is_list(sizes)):
        sizes = list(itertools.islice(dims[key], MOST_SIZES + 1))
        if not sizes:
            raise InputError(f'dims["{key}"] is empty. List its sizes, as in [16, 64].')
        if len(sizes) > MOST_SIZES:
            raise InputError(f'dims["{key}"] lists over {MOST_SIZES} sizes, {too_many}')
        lists[key] = tuple(sorted({checked_size(key, size) for size in sizes}))
        if (count := count * len(lists[key])) > MOST_SIZES:
            raise InputError(f"dims makes {count} combinations of sizes or more, {too_many}")
    return lists


def checked_fills(label: str, padded: Sequence[Value], pad: object) -> dict[str, Array]:
    """Validate the user's ``pad=`` option, and return the scalar to pad each input with, by name.

    `pad` is None, or maps inputs' names to numbers. `padded` describes the inputs that get padded,
    and one that `pad` does not name is padded with 0. It raises `InputError` if `pad` names any
    other input, or has a number that the input's dtype cannot hold. `label` names the model in
    errors.
    """
    if not isinstance(pad, Mapping | None):
        raise InputError(f'pad maps inputs to values, like {{"input_ids": 1}}, and got {pad!r}.')
    values, names = dict(pad or {}), [one.name for one in padded]
    for key in values.keys() - set(names):
        raise InputError(
            f'pad names "{key}", and the inputs of {label} that are padded are {quoted(names)}.'
            f"{did_you_mean(key, names, 'Leave it out.')}"
        )
    return {one.name: _fill(one, values.get(one.name, 0)) for one in padded}


def _fill(value: Value, given: Any) -> Array:
    """Convert `given`, the user's padding value for the input `value`, to a scalar of its dtype.

    It raises `InputError` unless `given` is one number that the dtype can hold. A float dtype may
    round it, but not to infinity. An input with no dtype is taken for float32.
    """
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
