"""Reads a call's inputs for `CheckedRunner`: their peaks, and copies for a comparison.

An input's peak is the largest magnitude among its values. It is negated if the values lie so close
together that float16 would round away their differences.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._dispatch.call import Call
from .._model.arrays import Array, Tensors
from .._model.interface import GraphInterface
from .._model.parts import SplitModel
from .._model.ranges import NARROW, Ranges
from .._runtime.jit import Jit
from .._runtime.shared_memory import Allocated
from .._tasks.snapshot import snapshot
from .arrays import as_array, from_storage, is_quantized
from .binding import Binder
from .kernels import measurer
from .magnitudes import Scan
from .on_cpu import is_heavy, off_loop_if, real_valued
from .overlaps import may_overlap
from .slicing import why_not_sliced

#: For each input of the ONNX model: its array, or None if it is not to be measured.
Arrays = list[Array | None]


class InputReader:
    """Measures the peaks of a call's inputs, and copies the inputs for a comparison with the CPU.

    It serves one compiled size of a model, whose inputs `interface` describes. `jit` holds the
    original ONNX model, which gives the order of the inputs and the name for errors.
    """

    def __init__(self, jit: Jit, interface: GraphInterface | SplitModel) -> None:
        self._label, self._ports = jit.name, interface.inputs
        self._magnitude = measurer(narrow=NARROW)
        self._used = {port.info.name: port.info for port in self._ports if port.native is not None}
        self._order = [*jit.original.inputs]
        self._names = [name if name in self._used else None for name in self._order]
        self._only = self._order[0] if len(self._order) == 1 else None
        first = next(iter(self._used.values()), None)
        #: The index of the input whose first axis shows the batch multiple, and that axis's size.
        self._rows = (
            (self._order.index(first.name), first.shape[0]) if first and first.shape else None
        )
        #: The indexes of the quantized inputs. With raw=True they are not measured: codes cannot
        #: leave their range, and their magnitude says nothing of the real values.
        self.codes = [
            at
            for at, name in enumerate(self._order)
            if name in self._used and is_quantized(self._used[name])
        ]
        vouched = jit.original.target.settings.batch_multiples
        self._binders = [
            Binder(
                jit.name,
                ports,
                (),
                narrow=False,
                batches=vouched,
                why_not_sliced=why_not_sliced(interface.rows, vouched),
            )
            for ports in ([p._replace(info=real_valued(p.info)) for p in self._ports], self._ports)
        ]

    def borrow(self, inputs: Any) -> Arrays | None:
        """List a call's input arrays in the model's order, without copying them.

        `inputs` is as given to `execute`. The list has None for an input that the model never
        reads. It returns None in place of the list if any input is missing or is not yet an array
        of numbers.
        """
        if type(inputs) is not dict:
            inputs = {self._only: inputs}
        arrays: Arrays = []
        for name in self._names:
            array = None
            if name is not None:
                array = inputs.get(name)
                if type(array) is not np.ndarray and not isinstance(array, Allocated):
                    return None
                if array.dtype.kind not in "fiub":
                    return None
            arrays.append(array)
        return arrays

    async def read(self, call: Call, inputs: Any) -> Any:
        """Return a call's `inputs` by name, with any lists or foreign tensors made into arrays.

        A missing input is left for the runner to report, and so is a lone array for a model of
        several inputs, which is returned as it is.
        """
        if not isinstance(inputs, Mapping):
            if self._only is None:
                return inputs
            inputs = {self._only: inputs}
        given = snapshot(inputs)

        def read() -> dict[str, Any]:
            for name, info in self._used.items():
                if name in given:
                    given[name] = as_array(given[name], info, f'input "{name}" of {self._label}')
            return given  # type: ignore[no-any-return]

        others = (one for one in given.values() if not isinstance(one, np.ndarray))
        return await off_loop_if(call, is_heavy(others), read)

    def multiple(self, arrays: Arrays) -> int:
        """The batch size of a call's input `arrays`, as a multiple of the compiled batch size."""
        if self._rows is None or (array := arrays[self._rows[0]]) is None or not array.ndim:
            return 1
        return array.shape[0] // (self._rows[1] or 1) or 1

    def named(self, arrays: Arrays) -> Tensors:
        """Turn input `arrays` in the model's order into a dict by name, leaving out any None."""
        pairs = zip(self._order, arrays, strict=True)
        return {name: array for name, array in pairs if array is not None}

    def slices(self, inputs: Mapping[str, Any], raw: bool) -> list[Tensors]:
        """Copy a call's `inputs` for the CPU, as one set for each slice of the compiled batch size.

        With `raw`, the inputs hold quantized codes, which become real values. An input that the
        model never reads gets zeros. Inputs that do not suit the model raise `InputError`. This is
        slow for large inputs.
        """
        bound = self._binders[raw].bind(inputs, raw, None)
        unused = {
            port.info.name: np.zeros(port.info.shape, port.info.dtype)
            for port in self._ports
            if port.native is None
        }
        slices = [dict(unused) for _ in range(bound.multiple)]
        for (name, info), array in zip(self._used.items(), bound.arrays, strict=True):
            values = np.array(from_storage(array, info) if raw else array)
            for one, rows in zip(slices, values.reshape(len(slices), *info.shape), strict=True):
                one[name] = np.asarray(rows)
        return slices

    def peaks_of(self, inputs: Tensors, ranges: Ranges) -> list[float]:
        """List the peaks of `inputs` in the model's order, with 0 for an input that is unused.

        `ranges` knows which inputs are attention masks, whose huge negative values do not count.
        The peak of an input whose values all lie close together is negated.
        """
        return self.peaks([inputs[name] if name else None for name in self._names], ranges)

    def peaks(self, arrays: Arrays, ranges: Ranges) -> list[float]:
        """List the peak of each input in `arrays`, with 0 for one that is None.

        `ranges` knows which inputs are attention masks, whose huge negative values do not count. In
        any other float input, values of -1e9 and below give a peak of at least 1e9. The peak of an
        input whose values all lie close together is negated.
        """
        magnitude, mask_peaks = self._magnitude, ranges.mask_peaks
        return [
            0.0 if array is None else magnitude(array, mask_peaks[at])
            for at, array in enumerate(arrays)
        ]

    def scan(self, call: Call, arrays: Arrays, ranges: Ranges) -> Scan:
        """Start to measure large input `arrays` piece by piece, while the device runs the call.

        It returns the running scan, whose `finish` gives the peaks by name. `ranges` knows which
        inputs are attention masks, whose huge negative values do not count.
        """
        mask_peaks = dict(zip(self._order, ranges.mask_peaks, strict=True))
        return Scan(call, self._magnitude, self.named(arrays), mask_peaks)

    def in_order(self, peaks: Mapping[str, float]) -> list[float]:
        """List the inputs' `peaks` in the model's order, with 0 for an input that has none."""
        return [peaks.get(name, 0.0) for name in self._order]


def is_overwritten(arrays: Arrays, out: Any) -> bool:
    """Whether a call's outputs may overwrite its input `arrays`, by sharing memory with them.

    `out` is what the caller gave to write the outputs into: a dict of arrays, or one array.
    """
    inputs = [array for array in arrays if array is not None]
    targets = out.values() if isinstance(out, Mapping) else (out,)
    both = [*inputs, *(one for one in targets if isinstance(one, np.ndarray))]
    if all(one.flags.owndata for one in both):
        return not set(map(id, inputs)).isdisjoint(map(id, both[len(inputs) :]))
    return min(may_overlap(both), default=len(inputs)) < len(inputs)
