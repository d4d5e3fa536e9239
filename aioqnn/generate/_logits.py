"""From a step's stored logits to the real values of its last token."""

import math

import numpy as np

from .._execute.arrays import Array, from_storage, is_quantized
from .._execute.kernels import quantizer_for
from .._model.floats import FLOAT16_MAX
from ..errors import ExecutionError
from ..tensor import TensorInfo

#: The bits of a float32 that a float16's sign, exponent and fraction move to.
_FLOAT16_BITS = np.uint32(0x8FFF_E000).view(np.int32)
_REBIAS = np.float32(2.0 ** (127 - 15))  # from the bias of float16's exponent to float32's


class LogitsReader:
    def __init__(self, name: str, info: TensorInfo, vocab_size: int) -> None:
        self._name, self._info, self._vocab_size = name, info, vocab_size
        self._quantizer = quantizer_for(info)
        # AI Hub's Whisper gives its one row as (1, vocab_size, 1, 1).
        self._row_length = max(info.shape[-1], vocab_size)

    def __call__(self, stored: Array, count: int) -> Array:
        """The float32 logits of the last of `count` tokens. `stored` may hold only that row."""
        rows = stored.reshape(-1, self._row_length)
        row = rows[min(count, len(rows)) - 1].reshape((1,) * (stored.ndim - 1) + (-1,))
        quantizer = self._quantizer
        real = quantizer.dequantize(row, None) if quantizer else from_storage(row, self._info)
        logits = real.reshape(-1)[: self._vocab_size]
        if is_quantized(self._info):
            return logits.astype(np.float32, copy=False)
        # Either is a copy, which does not keep the other rows alive.
        logits = _widened(logits) if logits.dtype == np.float16 else np.array(logits, np.float32)
        if not math.isfinite(logits[logits.argmax()]):
            raise ExecutionError(
                f"{self._name} gave logits that are not finite: a value has left the backend's "
                "range. Quantize the model, or export it again."
            )
        return logits


def _widened(halves: Array) -> Array:
    """float16 as float32. Moving the bits takes a sixth of the time that NumPy's cast does."""
    bits = halves.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= _FLOAT16_BITS
    values: Array = bits.view(np.float32)
    values *= _REBIAS
    # Infinities and NaNs come out past float16's range.
    is_finite = -FLOAT16_MAX <= values[values.argmin()] <= values[values.argmax()] <= FLOAT16_MAX
    return values if is_finite else halves.astype(np.float32)
