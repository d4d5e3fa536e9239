"""Leaves the quantizing and dequantizing of large tensors to the C core's lanes.

That takes the work off the event loop at no cost, whereas a worker thread would need two more turns
of the loop.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from .._dispatch.core import Conversion
from .._model.arrays import Array
from ..tensor import TensorInfo
from .arrays import is_borrowable
from .fast_path import Bound
from .kernels import FLOAT32, Quantizer

#: A smaller tensor is converted in about the time that handing it to a lane takes.
_LARGE = 30_000


def _is_worth_it(info: TensorInfo) -> bool:
    return info.dtype == FLOAT32 and math.prod(info.shape) >= _LARGE


class LaneConversions:
    """Chooses which of a graph's tensors the lanes convert, and sets that up for each call.

    They convert the float32 tensors of 30,000 elements or more that have a quantizer. `inputs` and
    `outputs` have each tensor's description and its quantizer (None if it has none), in the order
    of the graph's arrays. `scanned` names the inputs that must be searched for NaN even without a
    quantizer. `label` is the model's name, for errors.
    """

    def __init__(
        self,
        inputs: Mapping[str, tuple[TensorInfo, Quantizer | None]],
        outputs: Mapping[str, tuple[TensorInfo, Quantizer | None]],
        scanned: Collection[str],
        label: str,
    ) -> None:
        self.inputs = {
            name: (place, info.storage_dtype, quantizer)
            for place, (name, (info, quantizer)) in enumerate(inputs.items())
            if _is_worth_it(info)
            and (quantizer or (name in scanned and info.storage_dtype == FLOAT32))
        }
        self._called = [f'input "{name}" of {label}' for name in self.inputs]
        self.outputs = {
            name: (place, quantizer)
            for place, (name, (info, quantizer)) in enumerate(outputs.items(), len(inputs))
            if _is_worth_it(info) and quantizer
        }

    def after(self, bind: Callable[[Any, Any], Bound | None]) -> Callable[[Any, Any], Bound | None]:
        """Wrap the function `bind`, so that a call's large arrays are converted on a lane.

        `bind` takes a call's `inputs` and its `out` arrays, and returns them as a `Bound`: the
        arrays that the device will read and write. It returns None if it cannot use them as they
        are. The wrapper does the same, and also notes in the `Bound` which conversions the lane has
        to do. If the graph has no such tensors, `bind` itself is returned.
        """

        def deferring(inputs: Any, out: Any) -> Bound | None:
            if bound := bind(inputs, out):
                self._defer_inputs(bound)
                self.defer_outputs(bound)
            return bound

        return deferring if self.inputs or self.outputs else bind

    def _defer_inputs(self, bound: Bound) -> None:
        """Arrange for a lane to quantize a call's large inputs, or to search them for NaN.

        `bound` holds the call's arrays, and gets the list of that work. Each input that is to be
        quantized is replaced there by an empty buffer, which the lane will fill.
        """
        conversions: list[Conversion] = []
        for place, storage, quantizer in self.inputs.values():
            values = bound.arrays[place]
            if quantizer is not None:
                bound.arrays[place] = np.empty(values.shape, storage)
            conversions.append((quantizer, values, bound.arrays[place]))
        bound.before, bound.called = conversions, self._called

    def defer_outputs(self, bound: Bound) -> None:
        """Arrange for a lane to dequantize a call's large outputs once the graph has run.

        `bound` holds the call's arrays, and gets the list of those conversions. The floats go into
        the caller's ``out=`` array if the lane can write it directly, and otherwise into a new
        array.
        """
        conversions: list[Conversion] = []
        for name, (place, quantizer) in self.outputs.items():
            codes, values = bound.arrays[place], bound.out.get(name)
            if values is None or not is_borrowable(values, FLOAT32):
                values = np.empty(codes.shape, FLOAT32)
            conversions.append((quantizer, values, codes))
        bound.after = conversions

    def results(self, bound: Bound) -> dict[str, Array]:
        """The outputs that a lane has dequantized, by name. `bound` has the call's arrays."""
        return {name: one[1] for name, one in zip(self.outputs, bound.after, strict=False)}
