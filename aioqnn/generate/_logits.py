"""From a step's stored logits to the real values of its last token."""

import numpy as np

from .._execute.arrays import Array, from_storage, is_quantized
from .._execute.kernels import coder_for
from ..errors import ExecutionError
from ..tensor import TensorInfo


class LogitsReader:
    def __init__(self, name: str, info: TensorInfo, vocab_size: int) -> None:
        self._name, self._info, self._vocab_size = name, info, vocab_size
        self._coder = coder_for(info)
        # AI Hub's Whisper gives its one row as (1, vocab_size, 1, 1).
        self._row_length = max(info.shape[-1], vocab_size)

    def __call__(self, stored: Array, count: int) -> Array:
        """The float32 logits of the last of `count` tokens. `stored` may hold only that row."""
        rows = stored.reshape(-1, self._row_length)
        row = rows[min(count, len(rows)) - 1].reshape((1,) * (stored.ndim - 1) + (-1,))
        real = self._coder.dequantize(row, None) if self._coder else from_storage(row, self._info)
        logits = real.reshape(-1)[: self._vocab_size]
        if is_quantized(self._info):
            return logits.astype(np.float32, copy=False)
        if not np.isfinite(logits.max()):
            raise ExecutionError(
                f"{self._name} gave logits that are not finite: a value has left the backend's "
                "range. Quantize the model, or export it again."
            )
        return np.array(logits, np.float32)  # a copy, which does not keep the other rows alive
