"""From a step's stored logits to the real values of its last token."""

import numpy as np

from .._execute.arrays import Array, from_storage, is_quantized
from .._execute.kernels import quantizer_for
from ..errors import ExecutionError
from ..tensor import TensorInfo

with np.errstate(invalid="ignore"):  # some of the codes are signalling NaNs
    _FLOAT16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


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
        if logits.dtype == np.float16:  # a table takes a third of the time that NumPy's cast does
            logits = _FLOAT16_VALUES.take(logits.view(np.uint16), mode="wrap")
        else:
            logits = np.array(logits, np.float32)  # a copy does not keep the other rows alive
        if not np.isfinite(logits.max()):
            raise ExecutionError(
                f"{self._name} gave logits that are not finite: a value has left the backend's "
                "range. Quantize the model, or export it again."
            )
        return logits
