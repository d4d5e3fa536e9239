"""Reads a language model's logits, and adds up their exponentials, in C where it can."""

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


class LogitsReader:
    """Turns the logits output of a graph, as the device stores it, into one token's real values.

    Calling it picks the last token's row, and dequantizes or converts it to float32. `name` is the
    model's, for errors. `info` describes the output, whose rows may be padded past `vocab_size`.
    """

    def __init__(self, name: str, info: TensorInfo, vocab_size: int) -> None:
        self._name, self._info, self._vocab_size = name, info, vocab_size
        self._quantizer, self._is_quantized = quantizer_for(info), is_quantized(info)
        self._widen = widener()
        # AI Hub's Whisper gives its one row as (1, vocab_size, 1, 1).
        self._row_length = max(info.shape[-1], vocab_size)

    def __call__(self, stored: Array, count: int) -> Array:
        """Give the float32 logits after the last of a call's `count` tokens, as a new 1-D array.

        `stored` is the graph's output in the device's dtype, which has a row for each token or only
        for the last. Raises `ExecutionError` if a logit is NaN, or the largest is infinite.
        """
        rows = stored.reshape(-1, self._row_length)
        row: Array = rows[min(count, len(rows)) - 1]
        if self._is_quantized:
            row, quantizer = row.reshape((1,) * (stored.ndim - 1) + (-1,)), self._quantizer
            real = quantizer.dequantize(row, None) if quantizer else from_storage(row, self._info)
            return real.reshape(-1)[: self._vocab_size].astype(FLOAT32, copy=False)
        row = row[: self._vocab_size]
        if self._widen and row.dtype == np.float16 and (logits := self._widen(row)) is not None:
            return logits
        logits = row.astype(FLOAT32)
        if not math.isfinite(logits[logits.argmax()]):
            raise ExecutionError(
                f"{self._name} gave logits that are not finite: a value has left the backend's "
                "range. Quantize the model, or export it again."
            )
        return logits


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


@functools.cache
def _sum_exp() -> Callable[[Array, float], float]:
    return exp_summer()


def exp_summer(*, vectors: bool = True) -> Callable[[Array, float], float]:
    """Give a function that computes ``sum(exp(logits - peak))``, in C or else in NumPy.

    The function takes a contiguous row of float32 `logits`, and their finite maximum as `peak`.
    Without `vectors` the C code uses no AVX2, so that tests can compare the two.
    """
    if not extension.wanted():
        return lambda logits, peak: float(np.exp(logits - peak).sum())
    core = extension.compiled()
    pointer, add_up = core.ffi.from_buffer, core.lib.aq_sum_exp
    vectors = vectors and core.lib.aq_has_vectors()
    return lambda logits, peak: add_up(pointer(logits), len(logits), peak, vectors)


def log_sum_exp(logits: Array, peak: float) -> float:
    """Compute ``log(sum(exp(logits)))`` for a row of float32 `logits` whose maximum is `peak`."""
    return peak if peak == -math.inf else peak + math.log(_sum_exp()(logits, peak))
