"""Reads a language model's logits, and finds their peak and their sum, in C where it can."""

import functools
import math
from collections.abc import Callable

import numpy as np

from .._dispatch import extension
from .._execute.arrays import from_storage, is_quantized
from .._execute.kernels import FLOAT32, quantizer_for
from .._model.arrays import Array
from ..errors import ExecutionError
from ..tensor import TensorInfo

#: Takes a contiguous row of float16 or float32 logits, and the start and the end of a range of ids
#: in it. Gives the range's likeliest id, that id's logit as the peak, and the sum of
#: ``exp(logit - peak)`` over the range. The peak is NaN if the range holds NaN or plus infinity,
#: and minus infinity if it holds nothing finite. The sum is then 1, and the id means nothing.
Summarise = Callable[[Array, int, int], tuple[int, float, float]]

_FLOAT16 = np.dtype(np.float16)


class LogitsReader:
    """Picks one token's logits out of a graph's output, as the device stores it.

    `info` describes the output, whose rows may be padded past `vocab_size`.
    """

    def __init__(self, info: TensorInfo, vocab_size: int) -> None:
        self._info, self._vocab_size = info, vocab_size
        self._quantizer, self._is_quantized = quantizer_for(info), is_quantized(info)
        # AI Hub's Whisper gives its one row as (1, vocab_size, 1, 1).
        self._row_length = max(info.shape[-1], vocab_size)

    def __call__(self, stored: Array, count: int) -> Array:
        """Give the logits after the last of a call's `count` tokens, as 1-D float16 or float32.

        `stored` is the graph's output in the device's dtype, which has a row for each token or only
        for the last. If that dtype is one of those two, the result is a view of `stored`.
        """
        rows = stored.reshape(-1, self._row_length)
        row: Array = rows[min(count, len(rows)) - 1]
        if self._is_quantized:
            row, quantizer = row.reshape((1,) * (stored.ndim - 1) + (-1,)), self._quantizer
            real = quantizer.dequantize(row, None) if quantizer else from_storage(row, self._info)
            row = real.reshape(-1)
        row = row[: self._vocab_size]
        return row if row.dtype is _FLOAT16 else row.astype(FLOAT32, copy=False)


def as_float32(logits: Array, name: str) -> Array:
    """Copy a contiguous row of float16 or float32 `logits` to a new float32 array.

    Raises `ExecutionError`, which calls their model `name`, if a logit is NaN or the largest is
    infinite.
    """
    widen = _widener() if logits.dtype == _FLOAT16 else None
    if widen and (copy := widen(logits)) is not None:
        return copy
    copy = logits.astype(FLOAT32)
    if not math.isfinite(copy[copy.argmax()]):
        raise not_finite(name)
    return copy


def not_finite(name: str) -> ExecutionError:
    """The error for a model, which it calls `name`, whose logits hold NaN or infinity."""
    return ExecutionError(
        f"{name} gave logits that are not finite: a value has left the backend's range. "
        "Quantize the model, or export it again."
    )


def widener(*, vectors: bool = True) -> Callable[[Array], Array | None] | None:
    """Give a C function that copies a row of float16 as float32, or None without the C core.

    The function takes a tenth of the time of NumPy's cast, and gives None if a value is not finite.
    Without `vectors` it uses no AVX2, so that tests can compare the two.
    """
    if not extension.wanted():
        return None
    core = extension.compiled()
    pointer, convert = core.ffi.from_buffer, core.lib.aq_widen
    vectors = vectors and core.lib.aq_has_vectors()

    def widen(halves: Array) -> Array | None:
        values = np.empty(count := len(halves), FLOAT32)
        return values if convert(pointer(halves), pointer(values), count, vectors) else None

    return widen


#: Every token needs the function, and asking the processor for its features is slow.
_widener = functools.cache(widener)


def summariser(*, vectors: bool = True) -> Summarise:
    """Give a function that finds the peak of a range of logits, and adds up their exponentials.

    `Summarise` describes it. It is in C, or else in NumPy. Without `vectors` the C code uses no
    AVX2, so that tests can compare the two.
    """
    if not extension.wanted():
        return numpy_summary
    core = extension.compiled()
    return functools.partial(core.summarise, vectors and bool(core.lib.aq_has_vectors()))


def numpy_summary(logits: Array, start: int, stop: int) -> tuple[int, float, float]:
    """The likeliest id from `start` up to `stop`, its logit, and the sum of ``exp(logit - it)``."""
    if start >= stop:
        return start, -math.inf, 1
    part = logits[start:stop].astype(FLOAT32, copy=False)
    peak = float(part[best := int(part.argmax())])
    if not math.isfinite(peak):
        return start, peak if peak < 0 else math.nan, 1
    return start + best, peak, float(np.exp(part - peak).sum())
