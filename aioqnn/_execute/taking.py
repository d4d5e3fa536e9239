"""Takes a call's arrays out of its dicts, if they are just as the graph needs them.

The C core does this where there is one (`_dispatch/c/arrays.h`), and the Python here otherwise.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from .._dispatch import extension
from .._runtime.shared_memory import Allocated
from .arrays import is_borrowable
from .overlaps import may_overlap

#: A tensor's name, and the shape and dtype that its array must have.
Spec: TypeAlias = tuple[str, tuple[int, ...], np.dtype[Any]]
#: The arrays in the graph's order, and whether any of them is a view of other memory.
Taken: TypeAlias = tuple[list[Any], bool]
Take: TypeAlias = Callable[[dict[Any, Any], dict[Any, Any]], Taken | None]


def taker(inputs: Iterable[Spec], outputs: Iterable[Spec]) -> Take:
    """Make a function that lists a call's arrays in a graph's order, if none needs converting.

    `inputs` and `outputs` give the name, shape and dtype of each of the graph's tensors. The
    function is given two dicts by name: the call's inputs, and any arrays that the caller gave for
    outputs. It returns the list, inputs first, and whether any array is a view of other memory. The
    list has only the inputs if the second dict is empty, and otherwise has None for each output
    that it lacks. The whole result is None if an input is missing or an array does not fit. It runs
    in C where it can, and otherwise is `take_in_python`.
    """
    specs = tuple(inputs), tuple(outputs)
    if extension.wanted():
        return functools.partial(extension.compiled().take, np.ndarray, Allocated, *specs)
    return functools.partial(take_in_python, *specs)


def take_in_python(
    input_specs: Iterable[Spec],
    output_specs: Iterable[Spec],
    inputs: dict[Any, Any],
    out: dict[Any, Any],
) -> Taken | None:
    """List a call's `inputs` in the graph's order, and then the output arrays in `out`.

    The specs give the name, shape and dtype of each of the graph's tensors. The result is a pair:
    the list, and whether any of its arrays is a view of other memory. If `out` is empty the list
    has only the inputs. Otherwise None stands for each output that `out` lacks.

    The whole result is None if an input is missing, or an array is not contiguous or does not match
    its spec. It is also None if an array of `out` is read-only, has an unknown name, or shares
    memory with another array of the call.
    """
    arrays: list[Any] = []
    for name, shape, dtype in input_specs:
        arrays.append(array := inputs.get(name))
        if not _fits(array, shape, dtype):
            return None
    present, count = arrays.copy(), len(arrays)
    if out:
        for name, shape, dtype in output_specs:
            arrays.append(array := out.get(name))
            if array is not None and _fits(array, shape, dtype) and array.flags.writeable:
                present.append(array)
        if len(present) - count != len(out) or _is_an_output_overlapped(present, count):
            return None
    return arrays, any(array.base is not None for array in present)


def _is_an_output_overlapped(arrays: list[Any], input_count: int) -> bool:
    """Whether an output may share memory with another of a call's `arrays`.

    The first `input_count` of them are the inputs, and the rest are outputs.
    """
    owners = {id(array) for array in arrays if array.flags.owndata}
    if len(owners) == len(arrays):  # the usual case, which needs no addresses
        return False
    return max(may_overlap(arrays), default=-1) >= input_count


def _fits(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    is_plain = type(array) is np.ndarray or isinstance(array, Allocated)
    return is_plain and array.shape == shape and is_borrowable(array, dtype)
