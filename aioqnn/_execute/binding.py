"""Binds a call's arrays to a graph's tensors: matches them by name, checks and converts them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._model.arrays import Array
from .._model.interface import Port
from .._runtime.shared_memory import region_of
from .._words import did_you_mean, quoted
from ..errors import InputError
from ..tensor import TensorInfo
from .arrays import (
    as_array,
    check_no_nan,
    from_storage,
    is_borrowable,
    is_converted,
    shape_error,
    to_storage,
)
from .cost import IN_C, conversion_for, cost_to_read
from .fast_path import Bound, FastPath, InputSpec, OutputSpec
from .kernels import FLOAT32, quantizer_for
from .lane_conversions import LaneConversions
from .overlaps import may_overlap, overlapping, overlaps_itself

__all__ = ["Binder", "Bound"]

#: Converting more elements than this with NumPy could block the loop for half a millisecond.
_HEAVY = 150_000

_NOT_ASKED = (
    "Load with other dims=. Or, if its first axis is a batch, give it in parts: in Python, "
    "Options(batch_multiples=True) does that for you."
)


class Binder:
    """Checks and converts the arrays of calls to one graph, and unpacks their outputs.

    `inputs` and `outputs` describe the graph's tensors, in the device's order. `label` is the
    model's name, for errors. `narrow` says that the backend computes int64 as int32, so that larger
    values must be refused.

    `batches` says whether a call may have a multiple of the graph's batch size, with each batch run
    alone. That is wrong where the first axis is a sequence, say, so None allows it only if the
    first axis has size 1. If `why_not_sliced` is not empty, every multiple is refused, and the
    error ends with that text.

    With `defers`, the C core's lanes dequantize large float32 outputs. They also quantize large
    float32 inputs, if the call's arrays already have the right shapes and dtypes.
    """

    def __init__(
        self,
        label: str,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        *,
        narrow: bool,
        batches: bool | None,
        defers: bool = False,
        why_not_sliced: str = "",
    ) -> None:
        self._label, self._narrow = label, narrow
        self.inputs = {port.info.name: port.info for port in inputs}
        self.outputs = {port.info.name: port.info for port in outputs}
        self._used = [port.info for port in inputs if port.native is not None]
        infos = [*self._used, *self.outputs.values()]
        self._batch = None if batches is False else _batch_size(infos)
        self._why_not_sliced = why_not_sliced
        if not (why_not_sliced or batches or self._batch == 1):
            self._why_not_sliced = _NOT_ASKED
        self._elements = sum(math.prod(info.shape) for info in infos)
        self._converted = [info for info in self.outputs.values() if is_converted(info)]
        self._places = list(enumerate(self.outputs, len(self._used)))
        self._scanned = {port.info.name for port in inputs if port.refuses_nan}
        self._quantizers = {info.name: quantizer_for(info) for info in self._used}
        self._dequantizers = {info.name: quantizer_for(info) for info in self._converted}
        self._on_lanes = LaneConversions(
            {info.name: (info, self._quantizers[info.name]) for info in self._used if defers},
            {
                name: (info, self._dequantizers.get(name))
                for name, info in self.outputs.items()
                if defers
            },
            self._scanned,
            label,
        )
        #: The index of each output among a call's arrays. None if any output has to be converted.
        self.written_as_given = None if self._converted else self._places
        self._converted = [one for one in self._converted if one.name not in self._on_lanes.outputs]
        self._unpacking = sum(
            math.prod(info.shape) * (IN_C if self._dequantizers[info.name] else 1)
            for info in self._converted
        )
        #: The fast path for real values, and the one for raw codes. Index it with `raw`.
        self.fast_paths = self._fast_path(raw=False), self._fast_path(raw=True)

    def _fast_path(self, *, raw: bool) -> Callable[[Any, Any], Bound | None]:
        """Make the function that binds calls whose arrays already have the right shapes and dtypes.

        That function takes a call's inputs and the caller's output arrays (or None). It returns the
        arrays as the device uses them, or None for any other call. If converting even such inputs
        would stall the event loop, it always returns None. With `raw` it expects quantized tensors
        as integer codes, and otherwise as real values.
        """
        input_specs, work = [], 0.0
        for info in self._used:
            dtype = info.storage_dtype if raw else info.dtype
            convert, cost = conversion_for(
                info,
                self._quantizers[info.name],
                raw=raw,
                narrow=self._narrow,
                scanned=info.name in self._scanned,
            )
            if info.name in self._on_lanes.inputs and not raw:
                convert, cost = None, 0
            input_specs.append(InputSpec(info.name, info.shape, dtype, convert))
            work += math.prod(info.shape) * cost
        output_specs = [
            OutputSpec(name, info.shape, info.dtype, info.storage_dtype)
            if is_converted(info) and not raw
            else OutputSpec(name, info.shape, info.storage_dtype, None)
            for name, info in self.outputs.items()
        ]
        if work > _HEAVY:  # too long for the loop, even for inputs that are as they should be
            return lambda inputs, out: None
        bind = FastPath(list(self.inputs), input_specs, output_specs).bind
        return bind if raw else self._on_lanes.after(bind)

    def borrow(self, inputs: Any, raw: bool, out: Any = None) -> Bound | None:
        """Quickly bind a call whose arrays already have the right shapes and dtypes.

        It returns the input and output arrays as the device uses them, or None if the call needs
        the slower `bind`, which converts anything and explains faults. `inputs` is what the caller
        gave: a dict by name, or one array. With `raw`, quantized tensors are given and returned as
        the integers that the device stores. `out` has the caller's arrays to write outputs into, or
        is None.
        """
        return self.fast_paths[raw](inputs, out)

    def is_slow_to_bind(self, inputs: Any, out: Any = None) -> bool:
        """Whether checking and converting a call's arrays could stall the event loop.

        It goes by the sizes of the caller's `inputs`, and of any arrays in `out` that the caller
        gave for the outputs. It is always True for a graph whose own inputs are large.
        """
        values = inputs.values() if isinstance(inputs, Mapping) else (inputs,)
        work = sum(cost_to_read(value) for value in values)
        if isinstance(out, Mapping) and len(out) > 1:
            # Finding overlaps among them may take a scan of their bytes.
            work += sum(cost_to_read(value) for value in out.values())
        return max(work, sum(math.prod(info.shape) for info in self._used)) > _HEAVY

    def bind(self, inputs: Any, raw: bool, out: Any) -> Bound:
        """Check a call's inputs, convert them for the device, and find buffers for its outputs.

        It returns all those arrays, or raises `InputError`. `inputs` is what the caller gave: a
        dict by name, or one array. With `raw`, quantized tensors are given and returned as the
        integers that the device stores. `out` has the caller's arrays to write outputs into, or is
        None. The device writes straight into an array of `out` where it can, and otherwise into a
        new one.
        """
        given = by_name(self._label, inputs, self.inputs, "input")
        check_none_missing(self._label, given, [one.name for one in self._used], self.inputs)
        arrays, multiple = [], 0
        for info in self._used:
            where = f'input "{info.name}" of {self._label}'
            array = as_array(given[info.name], info, where)
            multiple = multiple or self._multiple(array, info)
            if multiple > 1 and self._why_not_sliced:
                raise InputError(
                    f"{where} needs shape {info.shape} and got {array.shape}.\n"
                    f"{self._why_not_sliced}"
                )
            _check_shape(array, info, multiple, where)
            quantizer = None if raw or array.dtype.kind != "f" else self._quantizers[info.name]
            stored = quantizer.quantize(array) if quantizer else None
            if stored is None:
                stored = to_storage(array, info, where, raw=raw, narrow=self._narrow)
            arrays.append(stored)
            if info.name in self._scanned:
                check_no_nan(arrays[-1], where)
        multiple = multiple or 1
        targets = {} if out is None else self._targets(out, multiple, raw)
        near = may_overlap([*targets.values(), *arrays]) if targets else ()
        apart = {name: array for at, (name, array) in enumerate(targets.items()) if at not in near}
        for name, info in self.outputs.items():
            target = apart.get(name)
            if (
                target is None
                or (is_converted(info) and not raw)
                or not is_borrowable(target, info.storage_dtype)
            ):
                target = np.empty(_scaled(info.shape, multiple), info.storage_dtype)
            arrays.append(target)
        bound = Bound(arrays, multiple, targets)
        bound.shared = any(map(region_of, arrays))
        if not raw:
            self._on_lanes.defer_outputs(bound)
        return bound

    def _multiple(self, array: Array, info: TensorInfo) -> int:
        """How many of the graph's batches an `array` for the input `info` holds.

        It returns 1 if the array is no whole multiple, if the graph has no batch axis, or if the
        call would be too large for QNN.
        """
        if not self._batch or array.shape[1:] != info.shape[1:] or array.shape[0] % self._batch:
            return 1
        if array.shape[0] // self._batch * self._elements * 8 >= 2**32:
            return 1  # QNN counts a buffer's bytes in 32 bits
        return array.shape[0] // self._batch or 1

    def _targets(self, out: Any, multiple: int, raw: bool) -> Mapping[str, Array]:
        """Check the arrays that the caller gave as `out` for the outputs, and return them by name.

        They must be writable, must not overlap themselves or each other, and must have the shapes
        of a call of `multiple` times the graph's batch size. Their dtypes must be the device's own
        if `raw`, and otherwise the ones that users see. A fault raises `InputError`.
        """
        targets = dict(by_name(self._label, out, self.outputs, "output"))
        for name, array in targets.items():
            info, where = self.outputs[name], f'out["{name}"] of {self._label}'
            shape, dtype = _scaled(info.shape, multiple), info.storage_dtype if raw else info.dtype
            # This comes first, since NumPy warns when asked if a broadcast array is writable.
            if isinstance(array, np.ndarray) and overlaps_itself(array):
                fault = "an array whose elements share memory, as a broadcast array's do"
            elif not isinstance(array, np.ndarray) or not array.flags.writeable:
                fault = "not a writable NumPy array"
            elif (array.shape, array.dtype) != (shape, dtype):
                fault = f"{array.dtype} of shape {array.shape}"
            else:
                continue
            raise InputError(f"{where} is {fault}. Give one such as np.empty({shape}, np.{dtype}).")
        if pair := overlapping(list(targets.values())):
            one, other = (list(targets)[at] for at in pair)
            raise InputError(f'out["{one}"] and out["{other}"] overlap. Give each its own.')
        return targets

    def is_slow_to_unpack(self, bound: Bound, raw: bool) -> bool:
        """Whether converting and copying a finished call's outputs could stall the event loop.

        `bound` holds the call's buffers. With `raw`, the outputs are not dequantized, so only
        copies into the caller's `out` arrays count.
        """
        if self._elements * bound.multiple <= _HEAVY:
            return False
        work = 0 if raw else self._unpacking * bound.multiple
        for index, name in self._places if bound.out else ():
            target = bound.out.get(name)
            if target is not None and target is not bound.arrays[index]:
                decoded_there = (
                    not raw and self._dequantizers.get(name) and is_borrowable(target, FLOAT32)
                )
                work += 0 if decoded_there else target.size
        return work > _HEAVY

    def unpack(self, bound: Bound, raw: bool) -> dict[str, Array]:
        """Turn the buffers that the device wrote for a call, in `bound`, into its outputs by name.

        Quantized outputs become real values, unless `raw`. An output that the caller gave an array
        for is copied into it, if the device did not write there.
        """
        arrays, out = bound.arrays, bound.out
        results = {}
        for index, name in self._places:  # a loop takes half the time of dict(zip(..., strict=))
            results[name] = arrays[index]
        if bound.after:
            results.update(self._on_lanes.results(bound))
        if self._converted and not raw:
            for info in self._converted:
                name, quantizer = info.name, self._dequantizers[info.name]
                if quantizer is None:
                    results[name] = from_storage(results[name], info)
                else:
                    results[name] = quantizer.dequantize(results[name], out.get(name))
        if out:
            for name, target in out.items():
                if results[name] is not target:
                    np.copyto(target, results[name])
                    results[name] = target
        return results


def by_name(label: str, given: Any, known: Collection[str], what: str) -> Mapping[str, Any]:
    """Return a call's inputs, or its `out`, as a mapping from names to arrays.

    `given` is a mapping, or a bare array if `known` holds only one name. A name that is not in
    `known` raises `InputError`. That error names the model as `label`, and `what` is "input" or
    "output".
    """
    if not isinstance(given, Mapping):
        if len(known) != 1:
            raise InputError(
                f"{label} has {len(known)} {what}s, and got one {type(given).__name__}. "
                f"Give a dict with the keys {quoted(known)}."
            )
        return dict.fromkeys(known, given)
    for name in given:
        if name not in known:
            unused = set(known) - given.keys()
            hint = did_you_mean(name, unused, "Use one of those." if unused else "Leave it out.")
            raise InputError(
                f'{label} has no {what} "{name}". Its {what}s are {quoted(known)}.{hint}'
            )
    return given


def check_none_missing(
    label: str, given: Collection[str], needed: Collection[str], known: Collection[str]
) -> None:
    """Raise if an input name in `needed` is not in `given`.

    The error names the model as `label`, and lists all of its inputs, which are in `known`.
    """
    if missing := [name for name in needed if name not in given]:
        raise InputError(
            f"{label} is missing input {quoted(missing)}. Its inputs are {quoted(known)}."
        )


def _batch_size(infos: Sequence[TensorInfo]) -> int | None:
    """The size of the tensors' first axis if it looks like a batch axis, and otherwise None.

    It does if all have the same size there, have a second axis, and are not quantized along the
    first.
    """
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
