"""The `Runner` of a model that came compiled: it refuses the values that it cannot compute.

Such a model has no original for the CPU to run, so no call of it can be compared or answered there.
"""

import math
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

import numpy as np

from .._dispatch.call import Call
from .._model.arrays import Array
from .._model.floats import FLOAT16_MAX, MASKED
from .._model.interface import Port
from .._tasks.snapshot import snapshot
from ..errors import InputError
from .arrays import as_array
from .kernels import measurer, range_test
from .magnitudes import SMALL, Scan
from .off_loop import off_loop
from .prebound import PreboundInputs
from .runner import Runner, RunResult

_FROM_SOURCE = "load the ONNX model that it was compiled from, which checks such calls on the CPU"


class LimitsRunner:
    """Runs calls on the runner `inner`, but refuses inputs that float16 cannot compute with.

    It is for a model that came compiled. `ports` describes the inputs, with the largest and
    smallest peaks that each takes, and whether it refuses an attention mask's -1e9. `label` is the
    model's name, for errors.
    """

    def __init__(self, inner: Runner, label: str, ports: Sequence[Port]) -> None:
        self._inner, self._label, self._magnitude = inner, label, measurer()
        self.inputs, self.outputs, self.parts = inner.inputs, inner.outputs, inner.parts
        self.inputs_as_given = inner.inputs_as_given
        self.outputs_as_returned = inner.outputs_as_returned
        self._limits = {one.info.name: one.limit for one in ports if one.limit is not None}
        self._floors = {one.info.name: one.floors for one in ports if one.floors}
        self._limits = dict.fromkeys(self._floors, math.inf) | self._limits
        self._takes_nan = {one.info.name for one in ports if one.takes_nan}
        # In an input that is no mask, a mask's values count as a peak that is past every limit.
        self._mask_peaks = {one.info.name: math.inf if one.is_not_mask else 0.0 for one in ports}
        self._together = {name: one.together for name, one in self._floors.items() if one.together}
        self._is_large = sum(math.prod(self.inputs[name].shape) for name in self._limits) > SMALL
        lowest = {name: max(one.alone, one.together) for name, one in self._floors.items()}
        ranges = [
            (name, lowest.get(name, 0.0), limit, self._mask_peaks[name])
            for name, limit in self._limits.items()
        ]
        self._are_harmless = range_test(ranges, SMALL)

    def run(
        self, call: Call, inputs: Any, *, raw: bool, out: Any, level: int
    ) -> Coroutine[Any, Any, RunResult]:
        """Run a call on the inner runner, unless float16 cannot compute with its `inputs`.

        Values that are too large or too small raise `InputError`, and so does NaN in an input that
        may not hold it. Large arrays are measured while the call runs, so the error may come after
        it has run. A language model's `PreboundInputs` are not checked.

        `inputs` is a dict by name, or one array. With `raw`, quantized tensors are given and
        returned as the integers that the device stores. `out` has the caller's arrays to write
        outputs into, or is None. `level` says how closely to profile the call, with 0 for not at
        all.

        The caller awaits the result. This is not ``async def``, which would cost each call one more
        coroutine.
        """
        if type(inputs) is not dict:
            if type(inputs) is np.ndarray and len(self.inputs) == 1:
                inputs = dict.fromkeys(self.inputs, inputs)
            elif type(inputs) is PreboundInputs:  # a language model's cache, which the graph wrote
                return self._inner.run(call, inputs, raw=raw, out=out, level=level)
            elif isinstance(inputs, Mapping):
                inputs = dict(inputs)
            elif len(self.inputs) == 1:
                inputs = dict.fromkeys(self.inputs, inputs)
            else:  # the inner runner raises the right error
                return self._inner.run(call, inputs, raw=raw, out=out, level=level)
        if not self._are_harmless(inputs):
            for name in self._limits:
                array = inputs.get(name)
                if type(array) is not np.ndarray or array.size > SMALL or array.dtype.kind != "f":
                    return self._run_unusual(call, inputs, raw, out, level)
            magnitudes = {
                name: self._magnitude(inputs[name], self._mask_peaks[name]) for name in self._limits
            }
            self._check(magnitudes, inputs)
        return self._inner.run(call, inputs, raw=raw, out=out, level=level)

    async def _run_unusual(
        self, call: Call, inputs: dict[str, Any], raw: bool, out: Any, level: int
    ) -> RunResult:
        """Run a call whose `inputs` have many elements, or are not yet arrays of floats.

        It returns the inner runner's result, or raises `InputError` if the values are beyond the
        model's limits. They are measured while the call runs, or before it if the caller gave `out`
        arrays for the outputs, which a refused call must not change. With `raw`, quantized tensors
        are given and returned as the integers that the device stores. `level` says how closely to
        profile the call, with 0 for not at all.
        """
        given = {name: inputs[name] for name in self._limits if name in inputs}
        if not all(isinstance(one, np.ndarray) for one in given.values()):
            inputs, out = snapshot(inputs), snapshot(out)
            given = await off_loop(call, self._read, given) if self._is_large else self._read(given)
            inputs = inputs | given
        numbers = {name: np.asarray(one) for name, one in given.items() if one.dtype.kind in "iuf"}
        if out is not None:  # a refused call must not have written to the caller's arrays
            inputs, out = snapshot(inputs), snapshot(out)
        scan = Scan(call, self._magnitude, numbers, self._mask_peaks)
        try:
            if out is not None:
                self._check(await scan.finish(), numbers)
            result = await self._inner.run(call, inputs, raw=raw, out=out, level=level)
            self._check(await scan.finish(), numbers)
        finally:
            scan.close()
        return result

    def _read(self, given: Mapping[str, Any]) -> dict[str, Array]:
        return {
            name: value
            if isinstance(value, np.ndarray)
            else as_array(value, self.inputs[name], f'input "{name}" of {self._label}')
            for name, value in given.items()
        }

    def _check(self, magnitudes: Mapping[str, float], arrays: Mapping[str, Array]) -> None:
        """Raise `InputError` if an input is too large, too small or NaN for the compiled model.

        `magnitudes` has the peak of each of the input `arrays` by name, which is NaN for an array
        that holds NaN. If that input may hold NaN, its array is measured again without them.
        """
        magnitudes = dict(magnitudes)
        for name, magnitude in magnitudes.items():
            if name in self._takes_nan and math.isnan(magnitude):
                magnitudes[name] = magnitude = self._magnitude(
                    np.where(np.isnan(arrays[name]), 0, arrays[name]), self._mask_peaks[name]
                )
            if not magnitude <= self._limits[name]:
                raise self._refusal(name, magnitude, arrays[name])
        self._check_floors(magnitudes)

    def _check_floors(self, magnitudes: Mapping[str, float]) -> None:
        """Raise `InputError` if a call's inputs are so small that float16 would lose the answer.

        `magnitudes` has each input's peak. An input has one lower limit of its own, and another
        that applies when the other float inputs are small too. The error is never for an input that
        is all zeros, since zeros lose no precision.
        """
        for name, floors in self._floors.items():
            if 0 < magnitudes.get(name, 0) < floors.alone:
                raise self._too_small(name, magnitudes[name], floors.alone, "")
        if all(magnitudes.get(name, floor) < floor for name, floor in self._together.items()):
            for name, floor in self._together.items():
                if magnitudes[name]:
                    others = ", and the other float inputs are small too"
                    raise self._too_small(name, magnitudes[name], floor, others)

    def _too_small(self, name: str, magnitude: float, floor: float, others: str) -> InputError:
        return InputError(
            f'input "{name}" of {self._label} reaches only {magnitude:.3g}{others}. When the model '
            f"was compiled, inputs under {floor:.3g} made its inner values too small for the NPU's "
            f"float16. Scale it up, or {_FROM_SOURCE}."
        )

    def _refusal(self, name: str, magnitude: float, array: Array) -> InputError:
        """Make the error for the input `name`, whose `array` holds NaN or is past its limit.

        `magnitude` is the array's peak, which is NaN if it holds NaN.
        """
        where, limit = f'input "{name}" of {self._label}', self._limits[name]
        if math.isnan(magnitude):
            return InputError(
                f"{where} holds NaN, which the NPU turns into ordinary numbers. Replace it, as "
                f"with numpy.nan_to_num, or {_FROM_SOURCE}."
            )
        if self._mask_peaks[name] and (least := float(np.nanmin(array))) <= MASKED:
            return InputError(
                f"{where} holds {least:.6g}, and the NPU's float16 ends at {-FLOAT16_MAX:,.0f}. "
                "Only an attention mask may go lower, and this input was not recognised as one. "
                "If it is one, give inputs like this one to `aioqnn compile`. Otherwise keep its "
                f"values within {limit:,.5g} of zero, or {_FROM_SOURCE}."
            )
        if limit == FLOAT16_MAX:
            return InputError(
                f"{where} reaches {magnitude:,.6g}, and the NPU holds it in float16, which ends "
                f"at {FLOAT16_MAX:,.0f}. Scale it down, or {_FROM_SOURCE}."
            )
        return InputError(
            f"{where} reaches {magnitude:,.6g}. When the model was compiled, inputs past "
            f"{limit:,.4g} made its inner values too large for the NPU's float16. Scale it down, "
            f"or give inputs like this one to `aioqnn compile`, or {_FROM_SOURCE}."
        )
