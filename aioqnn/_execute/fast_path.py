"""The fast path for binding a call whose arrays have just the graph's shapes and dtypes.

It raises no error. A call that is unusual or wrong goes on to `Binder.bind`, which explains.
"""

from collections.abc import Mapping, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy import empty, ndarray

from .._dispatch.core import Conversion
from .._runtime.shared_memory import Allocated, region_of
from .arrays import Array
from .kernels import Convert
from .overlaps import may_overlap

_NO_TARGETS: Mapping[str, Array] = {}

#: From this many tensors on, `map` over all of them is quicker than a loop in Python.
MANY = 8

_SHAPE, _DTYPE, _FLAGS = attrgetter("shape"), attrgetter("dtype"), attrgetter("flags")
_IS_CARRAY, _OWNS_DATA = attrgetter("carray"), attrgetter("owndata")


class Bound:
    """The arrays of one call, checked and converted, as the device reads and writes them."""

    __slots__ = ("after", "arrays", "before", "called", "multiple", "out", "shared", "writes_out")

    def __init__(self, arrays: list[Array], multiple: int, out: Mapping[str, Array]) -> None:
        self.arrays = arrays  # the inputs and then the outputs, in the device's order
        self.multiple = multiple  # how many times the graph's batch size the call has
        self.out = out
        self.shared = False  # whether any of them is shared memory
        self.writes_out = False  # whether the device is known to write all of `out` in place
        #: The conversions that a lane does before and after the job, and how errors name each
        #: input.
        self.before: Sequence[Conversion] = ()
        self.after: Sequence[Conversion] = ()
        self.called: Sequence[str]


class InputSpec(NamedTuple):
    """The shape and dtype that an input must have, and the conversion that it then needs."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    convert: Convert | None


class OutputSpec(NamedTuple):
    """The shape and dtype of an output. `storage` is the device's dtype, or None if the same."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    storage: np.dtype[Any] | None


class _Many:
    """Takes many arrays from a dict at once, if they are all as the device needs them."""

    def __init__(self, tensors: Sequence[InputSpec | OutputSpec]) -> None:
        self._names = [one.name for one in tensors]
        self._shapes, self._dtypes = [*map(_SHAPE, tensors)], [*map(_DTYPE, tensors)]

    def take(self, given: dict[Any, Any]) -> list[Array] | None:
        """The arrays in order, or None unless each fits, is writable and owns its memory."""
        arrays: list[Any] = [*map(given.get, self._names)]
        if len(given) != len(arrays) or {*map(type, arrays)} != {ndarray}:
            return None
        if [*map(_SHAPE, arrays)] != self._shapes or [*map(_DTYPE, arrays)] != self._dtypes:
            return None
        flags = [*map(_FLAGS, arrays)]
        return arrays if all(map(_IS_CARRAY, flags)) and all(map(_OWNS_DATA, flags)) else None


class FastPath:
    """Binds the usual calls to one graph. `names` has every input, even those that it ignores."""

    def __init__(self, names: Sequence[str], inputs: list[InputSpec], outputs: list[OutputSpec]):
        self._names = frozenset(names)
        self._only_input = names[0] if len(names) == 1 else None
        self._only_output = outputs[0].name if len(outputs) == 1 else None
        # Plain tuples unpack in half the time.
        self._input_specs: list[Any] = [(*spec,) for spec in inputs]
        self._output_specs: list[Any] = [(*spec,) for spec in outputs]
        self._allocations = [(one.shape, one.storage or one.dtype) for one in outputs]
        self._many_inputs = self._many_outputs = None
        if len(inputs) >= MANY and not any(one.convert for one in inputs):
            self._many_inputs = _Many(inputs)
        if len(outputs) >= MANY and not any(one.storage is not None for one in outputs):
            self._many_outputs = _Many(outputs)

    def bind(self, inputs: Any, out: Any) -> Bound | None:
        if type(inputs) is not dict:
            inputs = {self._only_input: inputs}
        if len(inputs) != len(self._input_specs) and not self._names.issuperset(inputs):
            return None
        arrays = (self._many_inputs and self._many_inputs.take(inputs)) or []
        views = shared = False
        for name, shape, dtype, convert in () if arrays else self._input_specs:
            array = inputs.get(name)
            if type(array) is not ndarray:
                if not isinstance(array, Allocated):
                    return None
                array = np.asarray(array)
            if array.shape != shape:
                return None
            flags = array.flags
            if array.dtype is not dtype and array.dtype != dtype:
                return None
            if not flags.carray and not (flags.c_contiguous and flags.aligned):
                return None
            if convert is not None and (array := convert(array)) is None:
                return None
            if not flags.owndata:
                views, shared = True, shared or region_of(array) is not None
            arrays.append(array)
        if out is None:
            arrays += starmap(empty, self._allocations)
            bound: Bound | None = Bound(arrays, 1, _NO_TARGETS)
        else:
            bound = self._with_targets(arrays, out, views)
        if shared and bound:
            bound.shared = True
        return bound

    def _with_targets(self, arrays: list[Array], out: Any, views: bool) -> Bound | None:
        targets: dict[Any, Any] = out.copy() if type(out) is dict else {self._only_output: out}
        inputs, unseen, shared = len(arrays), len(targets), False
        filled_later = []
        if taken := self._many_outputs and self._many_outputs.take(targets):
            arrays += taken
            unseen = 0
        for name, shape, dtype, storage in () if taken else self._output_specs:
            array = targets.get(name)
            if array is None:
                arrays.append(empty(shape, storage or dtype))
                continue
            if (type(array) is not ndarray and not isinstance(array, Allocated)) or (
                array.shape != shape
            ):
                return None
            flags = array.flags
            if not flags.carray or (array.dtype is not dtype and array.dtype != dtype):
                return None
            if storage is not None:
                filled_later.append(array)
                array = empty(shape, storage)
            if not flags.owndata:
                views, shared = True, shared or region_of(array) is not None
            arrays.append(array)
            unseen -= 1
        if unseen or _written_twice(arrays + filled_later, inputs, views):
            return None
        bound = Bound(arrays, 1, targets)
        bound.shared, bound.writes_out = shared, not filled_later
        return bound


def _written_twice(arrays: list[Array], inputs: int, views: bool) -> bool:
    """Whether any output array shares memory with another array. The first `inputs` are inputs."""
    if views:
        return max(may_overlap(arrays), default=-1) >= inputs
    # Each owns its memory, so it overlaps only itself.
    seen = set(map(id, arrays[:inputs]))
    before = len(seen)
    seen.update(map(id, arrays[inputs:]))
    return len(seen) - before != len(arrays) - inputs
