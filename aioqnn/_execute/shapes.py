"""The `Runner` of a model that is compiled at several sizes. It pads each call to one of them."""

import dataclasses
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._dispatch.call import Call
from .._model.arrays import Array
from .._model.evidence import Evidence
from .._model.interface import Port
from .._model.parts import Part
from .._model.sizes import Cut, Size, Sizes, cut_back, padding_share
from .._tasks.snapshot import snapshot
from ..tensor import TensorInfo
from .arrays import as_array, is_quantized, to_storage
from .binding import Binder
from .off_loop import off_loop
from .runner import Runner, RunResult, storage_of

#: Copying more elements than this could block the loop for half a millisecond.
_HEAVY = 500_000
#: Reading more elements than this from lists could block the loop for as long.
_HEAVY_TO_READ = 15_000


class ShapesRunner:
    """Pads each call to the smallest compiled size that fits, and cuts its outputs back.

    `sizes` lists the sizes and the values to pad with, and `runners` has the runner of each size.
    `cuts` has, by output name, the formulas for the true lengths of its axes. `padding` says for
    each dimension whether the check found that padding leaves the answer as it is. A call that
    needs padding in a dimension where the check did not find that raises `InputError`, as does one
    that is too long for every size.

    The tensors and parts that it reports are those of the largest size.
    """

    def __init__(
        self,
        sizes: Sizes,
        cuts: Mapping[str, tuple[Cut, ...]],
        padding: Mapping[str, Evidence],
        runners: Mapping[Size, Runner],
    ) -> None:
        self.sizes, self.cuts, self.padding, self._runners = sizes, cuts, padding, runners
        self._largest = largest = runners[max(runners)]
        self.inputs, self.outputs = largest.inputs, largest.outputs
        self.inputs_as_given = {
            name: _with_open_axes(
                info,
                [at for at, one in enumerate(sizes.shapes.get(name, ())) if isinstance(one, str)],
            )
            for name, info in self.inputs.items()
        }
        self.outputs_as_returned = {
            name: _with_open_axes(info, [cut.axis for cut in cuts.get(name, ())])
            for name, info in self.outputs.items()
        }
        self._size_names = {size: sizes.words(size) for size in runners}
        self._where = {name: f'input "{name}" of {sizes.label}' for name in sizes.shapes}
        self._elements = {
            size: sum(math.prod(runner.inputs[name].shape) for name in sizes.shapes)
            for size, runner in runners.items()
        }
        self._is_slow_to_read = max(self._elements.values()) > _HEAVY_TO_READ
        self._codes = {
            size: {name: _code(fill, runner.inputs[name]) for name, fill in sizes.fills.items()}
            for size, runner in runners.items()
        }
        # The fallback may leave a small size to the host, which has real values and no codes.
        alike = [one for one in sorted(runners) if storage_of(runners[one]) == storage_of(largest)]
        self._for_raw = {
            size: next(one for one in alike if all(map(operator.le, size, one))) for size in runners
        }

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._largest.parts

    def serves(self, arrays: Mapping[str, Array]) -> bool:
        """Whether a call's input `arrays` match a compiled size, or can safely be padded to one.

        It is False if they need padding that is not known to keep the answer. Arrays that are too
        long for every size, or have the wrong shape, raise `InputError`.
        """
        lengths = self.sizes.measure(arrays)
        axes = zip(self.sizes.lists, lengths, self.sizes.fitting(lengths), strict=True)
        return all(length == size or self.padding[name].harmless for name, length, size in axes)

    async def run(self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int) -> RunResult:
        sizes, out = self.sizes, snapshot(out)
        if not isinstance(inputs, Mapping):
            if len(self.inputs) > 1:  # the inner runner raises the right error
                return await self._largest.run(call, inputs, raw=raw, out=out, level=level)
            inputs = dict.fromkeys(self.inputs, inputs)
        if self._is_slow_to_read and not all(isinstance(v, np.ndarray) for v in inputs.values()):
            arrays = await off_loop(call, self._read, snapshot(inputs))
        else:
            arrays = self._read(inputs)
        lengths = sizes.measure(arrays)
        size = self._for_raw[sizes.fitting(lengths)] if raw else sizes.fitting(lengths)
        runner = self._runners[size]
        ran_at = self._size_names[size], padding_share(lengths, size)
        result = None
        try:
            if lengths == size:
                result = await runner.run(call, arrays, raw=raw, out=out, level=level)
            else:
                sizes.check_padding(lengths, size, self.padding)
                fills = self._codes[size] if raw else None
                if self._elements[size] > _HEAVY:
                    arrays = await off_loop(call, sizes.pad, snapshot(arrays), size, fills)
                else:
                    arrays = sizes.pad(arrays, size, fills)
                result = await runner.run(call, arrays, raw=raw, out=None, level=level)
                result.arrays = await self._cut(call, result.arrays, lengths, raw, out)
        except BaseException:
            call.unfinished = result or call.unfinished or RunResult({}, None, runner.parts)
            call.unfinished.size = ran_at
            raise
        result.size = ran_at
        if result.profile is not None:
            result.profile.size, result.profile.padding = ran_at
        return result

    def _read(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arrays = dict(inputs)
        for name, where in self._where.items():
            if name in arrays:
                arrays[name] = as_array(arrays[name], self.inputs[name], where)
        return arrays

    async def _cut(
        self, call: Call, results: dict[str, Array], lengths: Size, raw: bool, out: Any
    ) -> dict[str, Array]:
        views = {
            name: cut_back(array, self.cuts.get(name, ()), lengths)
            for name, array in results.items()
        }
        targets = {} if out is None else self._targets(views, raw, out)
        copied = (
            one for name, one in views.items() if name in targets or not one.flags.c_contiguous
        )
        if sum(one.size for one in copied) <= _HEAVY:
            return _delivered(views, targets)
        return await off_loop(call, _delivered, views, targets, to_end=bool(targets))

    def _targets(self, views: Mapping[str, Array], raw: bool, out: Any) -> Mapping[str, Array]:
        """Check the arrays that the caller gave as `out` for the outputs, and return them by name.

        They must have the shapes of `views`, which are the call's outputs with their padding cut
        off. With `raw`, they must have the device's own dtypes. A fault raises `InputError`.
        """
        ports = [
            Port(dataclasses.replace(self.outputs[name], shape=view.shape), name)
            for name, view in views.items()
        ]
        binder = Binder(self.sizes.label, (), ports, narrow=False, batches=False)
        return binder.bind({}, raw, out).out


def _delivered(views: Mapping[str, Array], targets: Mapping[str, Array]) -> dict[str, Array]:
    for name, target in targets.items():
        np.copyto(target, views[name])
    return {
        name: targets[name] if name in targets else np.asarray(view, order="C")
        for name, view in views.items()
    }


def _with_open_axes(info: TensorInfo, axes: Collection[int]) -> TensorInfo:
    shape = tuple(None if axis in axes else one for axis, one in enumerate(info.shape))
    return dataclasses.replace(info, shape=shape)


def _code(fill: Array, info: TensorInfo) -> Array:
    """Quantize the padding value `fill` as the input `info` is stored, for calls with ``raw=True``.

    The result broadcasts to the input's shape. If the input is not quantized, it is `fill` itself.
    """
    if not is_quantized(info):
        return fill
    assert info.quantization is not None
    shape = [1] * len(info.shape)
    if (axis := info.quantization.axis) is not None:
        shape[axis] = info.shape[axis]
    return to_storage(np.full(shape, fill), info, f'pad["{info.name}"]', raw=False, narrow=False)
