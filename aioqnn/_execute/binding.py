"""Binding a call's arrays to a graph's tensors, by name."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._runtime.shared_memory import region_of
from .._words import did_you_mean, quoted
from ..errors import InputError
from ..formats import Port
from ..tensor import TensorInfo
from .arrays import (
    Array,
    as_array,
    check_no_nan,
    from_storage,
    has_nan,
    is_borrowable,
    is_quantized,
    shape_error,
    to_storage,
)

#: Converting more elements than this could hold the loop for half a millisecond.
_HEAVY = 150_000
#: So could looking through this many for NaN.
_HEAVY_TO_SCAN = 1_000_000


class Bound:
    """One call's buffers."""

    __slots__ = ("arrays", "multiple", "out", "shared")

    def __init__(self, arrays: list[Array], multiple: int, out: Mapping[str, Array]) -> None:
        self.arrays = arrays  # what the device reads and then what it writes, as in the plan
        self.multiple = multiple  # of the graph's batch size
        self.out = out
        self.shared = False  # whether any of them is shared memory


def _is_converted(info: TensorInfo) -> bool:
    return is_quantized(info) or info.dtype != info.storage_dtype


class Binder:
    """With `narrow` the backend computes int64 as int32.

    With `batches` it takes multiples of a batch, and runs each part alone. That is wrong where the
    first axis is a sequence, say, so with None only a first axis of size 1 counts as a batch.
    """

    def __init__(
        self,
        label: str,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        *,
        narrow: bool,
        batches: bool | None,
    ) -> None:
        self._label, self._narrow = label, narrow
        self.inputs = {port.info.name: port.info for port in inputs}
        self.outputs = {port.info.name: port.info for port in outputs}
        self._used = [port.info for port in inputs if port.native is not None]
        infos = [*self._used, *self.outputs.values()]
        self._batch = None if batches is False else _batch_size(infos)
        self._may_batch = batches or self._batch == 1
        self._elements = sum(math.prod(info.shape) for info in infos)
        self._converts_outputs = any(map(_is_converted, self.outputs.values()))
        self._allocations = [(info.shape, info.storage_dtype) for info in self.outputs.values()]
        self._places = list(enumerate(self.outputs, len(self._used)))
        self._only = next(iter(self.inputs)) if len(self.inputs) == 1 else None
        self._scanned = [port.info.name for port in inputs if port.refuses_nan]
        needs_care = (
            len(self._used) < len(self.inputs)
            or any(narrow and info.storage_dtype.name in ("int64", "uint64") for info in self._used)
            or sum(math.prod(self.inputs[name].shape) for name in self._scanned) > _HEAVY_TO_SCAN
        )
        converts_inputs = any(map(_is_converted, self._used))
        self._borrows = (not needs_care and not converts_inputs, not needs_care)  # by `raw`

    def borrow(self, inputs: Any, raw: bool) -> Bound | None:
        """The short way, for inputs that are just what the device reads. Otherwise None."""
        if type(inputs) is not dict:
            inputs = {self._only: inputs}
        if not self._borrows[raw] or len(inputs) != len(self._used):
            return None
        arrays = []
        for info in self._used:
            array = inputs.get(info.name)
            if type(array) is not np.ndarray or array.shape != info.shape:
                return None
            if not is_borrowable(array, info.storage_dtype):
                return None
            if array.base is not None and region_of(array):
                return None
            arrays.append(array)
        if self._scanned and any(has_nan(inputs[name]) for name in self._scanned):
            return None
        for shape, dtype in self._allocations:
            arrays.append(np.empty(shape, dtype))
        return Bound(arrays, 1, {})

    def is_slow_to_bind(self, inputs: Any) -> bool:
        first = inputs.get(self._used[0].name) if self._used and type(inputs) is dict else inputs
        return max(self._elements, first.size if isinstance(first, np.ndarray) else 0) > _HEAVY

    def bind(self, inputs: Any, raw: bool, out: Any) -> Bound:
        """Check and convert the inputs, and choose where the device writes."""
        given = self._by_name(inputs, self.inputs, "input")
        if missing := [info.name for info in self._used if info.name not in given]:
            raise InputError(
                f"{self._label} is missing input {quoted(missing)}. "
                f"Its inputs are {quoted(self.inputs)}."
            )
        arrays, multiple = [], 0
        for info in self._used:
            where = f'input "{info.name}" of {self._label}'
            array = as_array(given[info.name], info, where)
            multiple = multiple or self._multiple(array, info)
            if multiple > 1 and not self._may_batch:
                raise InputError(
                    f"{where} needs shape {info.shape} and got {array.shape}.\nLoad with other "
                    "dims=. Or, if its first axis is a batch, give it in parts: in Python, "
                    "Options(batch_multiples=True) does that for you."
                )
            _check_shape(array, info, multiple, where)
            arrays.append(to_storage(array, info, where, raw=raw, narrow=self._narrow))
            if info.name in self._scanned:
                check_no_nan(arrays[-1], where)
        multiple = multiple or 1
        targets = {} if out is None else self._targets(out, multiple, raw)
        for name, info in self.outputs.items():
            target = targets.get(name)
            if (
                target is None
                or (_is_converted(info) and not raw)
                or not is_borrowable(target, info.storage_dtype)
                or any(np.may_share_memory(target, array) for array in arrays)
            ):
                target = np.empty(_scaled(info.shape, multiple), info.storage_dtype)
            arrays.append(target)
        bound = Bound(arrays, multiple, targets)
        bound.shared = any(map(region_of, arrays))
        return bound

    def _by_name(self, given: Any, known: Collection[str], what: str) -> Mapping[str, Any]:
        if not isinstance(given, Mapping):
            if len(known) != 1:
                raise InputError(
                    f"{self._label} has {len(known)} {what}s, and got one {type(given).__name__}. "
                    f"Give a dict with the keys {quoted(known)}."
                )
            return dict.fromkeys(known, given)
        for name in given:
            if name not in known:
                hint = did_you_mean(name, set(known) - given.keys(), "Leave it out.")
                raise InputError(
                    f'{self._label} has no {what} "{name}". Its {what}s are {quoted(known)}.{hint}'
                )
        return given

    def _multiple(self, array: Array, info: TensorInfo) -> int:
        if not self._batch or array.shape[1:] != info.shape[1:] or array.shape[0] % self._batch:
            return 1
        if array.shape[0] // self._batch * self._elements * 8 >= 2**32:
            return 1  # QNN counts a buffer's bytes in 32 bits
        return array.shape[0] // self._batch or 1

    def _targets(self, out: Any, multiple: int, raw: bool) -> Mapping[str, Array]:
        targets = dict(self._by_name(out, self.outputs, "output"))
        for name, array in targets.items():
            info, where = self.outputs[name], f'out["{name}"] of {self._label}'
            shape, dtype = _scaled(info.shape, multiple), info.storage_dtype if raw else info.dtype
            remedy = f"Give one such as np.empty({shape}, np.{dtype})."
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise InputError(f"{where} is not a writable NumPy array. {remedy}")
            if (array.shape, array.dtype) != (shape, dtype):
                raise InputError(f"{where} is {array.dtype} of shape {array.shape}. {remedy}")
        for (one, first), (other, second) in itertools.combinations(targets.items(), 2):
            if np.shares_memory(first, second):
                raise InputError(f'out["{one}"] and out["{other}"] overlap. Give each its own.')
        return targets

    def is_slow_to_unpack(self, bound: Bound, raw: bool) -> bool:
        if self._elements * bound.multiple <= _HEAVY:
            return False
        written = zip(self.outputs, bound.arrays[len(self._used) :], strict=True)
        copies = any(bound.out.get(name, array) is not array for name, array in written)
        return copies or (self._converts_outputs and not raw)

    def unpack(self, bound: Bound, raw: bool) -> dict[str, Array]:
        """What the device wrote, as the caller gets it."""
        arrays = bound.arrays  # a comprehension takes half the time of dict(zip(..., strict=))
        results = {name: arrays[index] for index, name in self._places}
        if self._converts_outputs and not raw:
            for name, info in self.outputs.items():
                results[name] = from_storage(results[name], info)
        for name, target in bound.out.items():
            if results[name] is not target:
                np.copyto(target, results[name])
                results[name] = target
        return results


def _batch_size(infos: Sequence[TensorInfo]) -> int | None:
    """The size of the first axis, if it looks like a batch: all tensors have the same one."""
    for info in infos:
        per_row = info.quantization and info.quantization.axis in (0, -len(info.shape))
        if len(info.shape) < 2 or info.shape[0] != infos[0].shape[0] or per_row:
            return None
    return infos[0].shape[0] if infos else None


def _scaled(shape: tuple[int, ...], multiple: int) -> tuple[int, ...]:
    return shape if multiple == 1 else (shape[0] * multiple, *shape[1:])


def _check_shape(array: Array, info: TensorInfo, multiple: int, where: str) -> None:
    if array.shape != (wanted := _scaled(info.shape, multiple)):
        raise shape_error(where, info.name, wanted, array.shape)
