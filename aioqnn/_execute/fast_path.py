"""The fast path for binding a call whose arrays have just the graph's shapes and dtypes.

It raises no error. A call that is unusual or wrong goes on to `Binder.bind`, which explains.
"""

from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from .._dispatch.core import Conversion, Plan
from .._model.arrays import Array
from .._qnn.abi import CData
from .._runtime.shared_memory import region_of
from .kernels import Convert
from .taking import taker

#: The QNN memory handles of a call's arrays, after the plan that they were looked up for.
MemoryHandles = tuple[Plan, list[CData | None]]

_NO_TARGETS: dict[Any, Any] = {}


class Bound:
    """The arrays of one call, checked and converted, as the device reads and writes them.

    `arrays` has the inputs and then the outputs, in the device's order. `multiple` is how many
    times the graph's batch size the call has. `out` has the arrays that the caller gave to write
    outputs into, by name.

    The other fields are set later. `writes_out` says that the device is known to write all of `out`
    in place. `shared` says that some array is in memory that is shared with the NPU, and `memory`
    remembers QNN's handles for that. `before` and `after` list the conversions that a lane does
    around the job, and `called` has the name, for errors, of each input in `before`.
    """

    __slots__ = (
        "after",
        "arrays",
        "before",
        "called",
        "memory",
        "multiple",
        "out",
        "shared",
        "writes_out",
    )

    def __init__(self, arrays: list[Array], multiple: int, out: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self.multiple = multiple
        self.out = out
        self.shared = False
        self.memory: MemoryHandles | None = None
        self.writes_out = False
        self.before: Sequence[Conversion] = ()
        self.after: Sequence[Conversion] = ()
        self.called: Sequence[str]


class InputSpec(NamedTuple):
    """The name, shape and dtype that an input's array must have to take the fast path.

    `convert` turns that array into what the device reads. It is None if the device reads it as it
    is.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    convert: Convert | None


class OutputSpec(NamedTuple):
    """The name, shape and dtype of an output as the caller gets it.

    `storage` is the dtype that the device writes, or None if that is `dtype` too.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    storage: np.dtype[Any] | None


class FastPath:
    """Binds the calls to one graph whose arrays already have the right shapes and dtypes.

    `inputs` and `outputs` are the graph's tensors, in the device's order. `names` has every input
    that a caller may give, even those that the graph ignores.
    """

    def __init__(self, names: Sequence[str], inputs: list[InputSpec], outputs: list[OutputSpec]):
        self._names, self._input_count = frozenset(names), len(inputs)
        self._only_input = names[0] if len(names) == 1 else None
        self._only_output = outputs[0].name if len(outputs) == 1 else None
        self._take = taker([one[:3] for one in inputs], [one[:3] for one in outputs])
        self._conversions = [(at, one.convert) for at, one in enumerate(inputs) if one.convert]
        self._allocations = [(one.shape, one.storage or one.dtype) for one in outputs]
        self._is_stored = [one.storage is not None for one in outputs]
        self._stores_any = any(self._is_stored)

    def bind(self, inputs: Any, out: Any) -> Bound | None:
        """Check and convert a call's arrays, and return them with a buffer for every output.

        `inputs` is what the caller gave: a dict by name, or one array. `out` has the caller's
        arrays for outputs in the same form, or is None, and the other buffers are allocated. It
        returns None, and never raises, if any array is unusual or wrong. The slower `Binder.bind`
        then converts it or explains the fault.
        """
        if type(inputs) is not dict:
            inputs = {self._only_input: inputs}
        if len(inputs) != self._input_count and not self._names.issuperset(inputs):
            return None
        if out is None:
            targets = _NO_TARGETS
        else:
            targets = out.copy() if type(out) is dict else {self._only_output: out}
        if (taken := self._take(inputs, targets)) is None:
            return None
        arrays, has_views = taken
        for at, convert in self._conversions:
            arrays[at] = converted = convert(np.asarray(arrays[at]))
            if converted is None:
                return None
        bound = Bound(arrays, 1, targets)
        if not targets:
            arrays += starmap(np.empty, self._allocations)
        elif self._stores_any or len(targets) < len(self._allocations):
            self._allocate_the_rest(bound)
        else:
            bound.writes_out = True
        if has_views:
            bound.shared = any(map(region_of, arrays))
        return bound

    def _allocate_the_rest(self, bound: Bound) -> None:
        """Put a new buffer in `bound` for each output that cannot go straight to a caller's array.

        Those are the outputs that the caller gave no array for, and those that the device writes in
        another dtype. It also sets `bound.writes_out` to whether all the caller's arrays are used.
        """
        bound.writes_out = True
        for at, is_stored in enumerate(self._is_stored):
            is_given = bound.arrays[self._input_count + at] is not None
            if is_stored or not is_given:
                bound.arrays[self._input_count + at] = np.empty(*self._allocations[at])
                bound.writes_out &= not is_given
