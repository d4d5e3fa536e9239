"""A session's keys and values: one buffer, which the device reads and the host writes in place."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .._execute.arrays import Array
from ..tensor import TensorInfo
from ._decoder import Decoder, Step

_PAGE = 4096
#: Writing more elements than this could hold the loop for a millisecond.
_HEAVY = 100_000


def _nbytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.storage_dtype.itemsize


def _room(decoder: Decoder) -> list[int]:
    """The bytes of each slot, in whole pages, as its longest graph has it."""
    inputs = max(decoder.steps, key=lambda step: step.capacity).graph.inputs
    return [-(-_nbytes(inputs[slot.past]) // _PAGE) * _PAGE for slot in decoder.slots]


def size_of(decoder: Decoder) -> int:
    return sum(_room(decoder))


class Cache:
    """Graphs of different capacities read the one buffer with different strides.

    So a step's new columns are held back until the next step is known, and written in its layout.
    Every column that is not live holds zeros: a mask of -50 does not hide what was left there.
    """

    def __init__(self, decoder: Decoder, buffer: Array) -> None:
        """Blocks. `buffer` is `size_of` bytes."""
        self._slots = decoder.slots
        starts = np.cumsum([0, *_room(decoder)])
        self._layouts: dict[int, dict[str, Array]] = {}
        for step in decoder.steps:
            infos = [step.graph.inputs[slot.past] for slot in self._slots]
            self._layouts[step.capacity] = {
                info.name: buffer[start:][: _nbytes(info)]
                .view(info.storage_dtype)
                .reshape(info.shape)
                for info, start in zip(infos, starts, strict=False)
            }
        self._columns = {capacity: self._by_column(capacity) for capacity in self._layouts}
        self._zeros = [_code_of_zero(info) for info in infos]
        self._column_size = sum(columns[0].size for columns in self._columns[step.capacity])
        self._capacity = max(self._layouts)  # of the layout that the buffer is in
        for columns, zero in zip(self._columns[self._capacity], self._zeros, strict=True):
            columns.fill(zero)
        self._written = 0  # columns in the buffer
        self._held_back: Sequence[Array] = ()  # those that come after them
        #: How many columns are live. Lowering it forgets the last.
        self.length = 0

    def _by_column(self, capacity: int) -> list[Array]:
        views = self._layouts[capacity]
        return [views[slot.past].swapaxes(0, slot.axis) for slot in self._slots]

    def is_slow_to_arrange(self, step: Step) -> bool:
        moved = self._written if step.capacity != self._capacity else 0
        return (moved + abs(self.length - self._written)) * self._column_size > _HEAVY

    def arrange(self, step: Step) -> Mapping[str, Array]:
        """The live columns, as the step's inputs."""
        old, new = self._columns[self._capacity], self._columns[step.capacity]
        written, kept = self._written, min(self._written, self.length)
        if new is not old:
            for before, after, zero in zip(old, new, self._zeros, strict=True):
                live = before[:kept].copy("K")
                before[:written] = zero
                after[:kept] = live
        elif kept < written:
            for columns, zero in zip(old, self._zeros, strict=True):
                columns[kept:written] = zero
        if (count := self.length - kept) > 0:
            for columns, added in zip(new, self._held_back, strict=True):
                columns[kept : self.length] = added[:count]
        self._capacity, self._written, self._held_back = step.capacity, self.length, ()
        return self._layouts[step.capacity]

    def extend(self, outputs: Mapping[str, Array], count: int) -> None:
        """Take the first `count` new columns of the step that it was last arranged for."""
        self._held_back = [outputs[new].swapaxes(0, axis) for _, new, axis in self._slots]
        self.length += count


def _code_of_zero(info: TensorInfo) -> int:
    zero = info.quantization.zero_point if info.quantization else 0
    assert isinstance(zero, int)
    return zero
