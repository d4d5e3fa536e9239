"""A language model's KV cache, in one buffer that the device reads and the application updates."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .._model.arrays import Array
from ..tensor import TensorInfo
from ._decoder import Decoder, Step

_PAGE = 4096
#: Writing one token's column of more elements than this could hold the loop for a millisecond.
_HEAVY = 100_000
#: The time to write a further token's column, as a share of the time for the first. The elements of
#: a column may lie far apart in memory, but each lies beside the same element of the next column.
_FURTHER_COLUMN = 1 / 16


def _nbytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.storage_dtype.itemsize


def _tensor_sizes(decoder: Decoder) -> list[int]:
    """The bytes that each tensor of a model's KV cache needs at most, rounded up to whole pages."""
    inputs = max(decoder.steps, key=lambda step: step.cache_length).graph.inputs
    return [-(-_nbytes(inputs[kv.past]) // _PAGE) * _PAGE for kv in decoder.kv_tensors]


def size_of(decoder: Decoder) -> int:
    """The bytes that one session's KV cache takes for this model."""
    return sum(_tensor_sizes(decoder))


class Cache:
    """The KV cache of one session of a language model, with all its tensors in one buffer.

    A *column* is one token's keys or values in one tensor of the cache. Unused columns hold zeros.
    A quantized attention mask may lower their scores by only 50, which would not be enough to hide
    old values left there.

    A model may have graphs for several cache lengths, which read the one buffer with different
    strides. So a call's new columns are held back until the next graph is known, and are then
    written in that graph's layout.
    """

    def __init__(self, decoder: Decoder, buffer: Array) -> None:
        """Set up an empty cache for `decoder` in `buffer`, an array of ``size_of(decoder)`` bytes.

        This blocks while it clears the buffer.
        """
        self._kv_tensors = decoder.kv_tensors
        starts = np.cumsum([0, *_tensor_sizes(decoder)])
        self._layouts: dict[int, dict[str, Array]] = {}
        for step in decoder.steps:
            infos = [step.graph.inputs[kv.past] for kv in self._kv_tensors]
            self._layouts[step.cache_length] = {
                info.name: buffer[start:][: _nbytes(info)]
                .view(info.storage_dtype)
                .reshape(info.shape)
                for info, start in zip(infos, starts, strict=False)
            }
        self._columns = {
            cache_length: self._by_column(cache_length) for cache_length in self._layouts
        }
        self._zeros = [_code_of_zero(info) for info in infos]
        self._column_size = sum(columns[0].size for columns in self._columns[step.cache_length])
        self._cache_length = max(self._layouts)  # of the layout that the buffer is in
        for columns, zero in zip(self._columns[self._cache_length], self._zeros, strict=True):
            columns.fill(zero)
        self._written = 0  # columns in the buffer
        self._new_columns: Sequence[Array] = ()  # the last step's, which come after those
        self._first_new_columns: Sequence[Array] = ()  # its first token's, without the token axis
        self._source: Array | None = None  # the output that the first of them is a view of
        #: How many tokens are cached. Lowering it forgets the last ones.
        self.length = 0

    def _by_column(self, cache_length: int) -> list[Array]:
        """Give a view of each tensor of the KV cache, with the token axis first.

        The views read the buffer in the layout of the graphs whose cache has room for
        `cache_length` tokens.
        """
        views = self._layouts[cache_length]
        return [views[kv.past].swapaxes(0, kv.axis) for kv in self._kv_tensors]

    def is_slow_to_arrange(self, step: Step) -> bool:
        """Whether preparing the KV cache for the next call could stall the event loop.

        `step` is the forward pass that runs next. Before it, `arrange` must write the newest
        tokens' keys and values, clear those of tokens that were removed, and move all the others if
        its graph has another cache length. The result is true if that touches so many values that
        it belongs on a worker thread.
        """
        moved = self._written if step.cache_length != self._cache_length else 0
        changed = abs(self.length - self._written)
        columns = moved + (1 + (changed - 1) * _FURTHER_COLUMN if changed else 0)
        return columns * self._column_size > _HEAVY

    def arrange(self, step: Step) -> Mapping[str, Array]:
        """Bring the KV cache up to date for the next call, and give its cache inputs by name.

        `step` is the forward pass that runs next. This writes the newest tokens' keys and values,
        clears those of tokens that were removed, and moves the rest if the step's graph has another
        cache length than the last one's. The arrays that it returns are views of the cache's
        buffer.
        """
        old, new = self._columns[self._cache_length], self._columns[step.cache_length]
        written, kept = self._written, min(self._written, self.length)
        if new is not old:
            for before, after, zero in zip(old, new, self._zeros, strict=True):
                live = before[:kept].copy("K")
                before[:written] = zero
                after[:kept] = live
        elif kept < written:
            for columns, zero in zip(old, self._zeros, strict=True):
                columns[kept:written] = zero
        if (count := self.length - kept) == 1:  # as after most steps, and it takes half the time
            for columns, added in zip(new, self._first_new_columns, strict=True):
                columns[kept] = added
        elif count > 0:
            for columns, added in zip(new, self._new_columns, strict=True):
                columns[kept : self.length] = added[:count]
        self._cache_length, self._written = step.cache_length, self.length
        return self._layouts[step.cache_length]

    def extend(self, outputs: Mapping[str, Array], count: int) -> None:
        """Add `count` tokens to the KV cache, from the `outputs` of the call that ran them.

        The outputs are only borrowed here, and the next `arrange` copies them.
        """
        # Single tokens' steps write to the same arrays each time, so their views are made once.
        if (source := outputs[self._kv_tensors[0].new]) is not self._source:
            self._source = source
            self._new_columns = [
                outputs[new].swapaxes(0, axis)[first:] for _, new, axis, first in self._kv_tensors
            ]
            self._first_new_columns = [columns[0] for columns in self._new_columns]
        self.length += count


def _code_of_zero(info: TensorInfo) -> int:
    """The stored value that stands for 0.0 in a tensor: its zero point, if it is quantized."""
    zero = info.quantization.zero_point if info.quantization else 0
    assert isinstance(zero, int)
    return zero
