"""Options of the HTA backend, the tensor accelerator of older chips."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ._base import Level, Options, setting
from ._checks import between, flag
from ._structs import tagged

_FOLD_RELU_OFF = 1
_OPTIMIZATION = 1
_SCHEDULE_THRESHOLD, _FINALIZE_RETRIES = 1, 2
_EXACT_IN_FLOAT32 = 2**24  # QNN takes these counts as floats


@dataclass(frozen=True, kw_only=True, repr=False)
class HtaOptions(Options):
    """Options of the HTA backend, the tensor accelerator of older chips.

    For the `Backend` only: ``fold_relu`` merges a ReLU into the convolution before it.

    For a graph: ``schedule_threshold`` and ``finalize_retries`` are whole numbers that tune the
    HTA's compiler. They are passed as they are to QNN's graph optimisation options of those names.
    """

    fold_relu: bool | None = setting("backend", flag)
    schedule_threshold: int | None = setting("graph", between(0, _EXACT_IN_FLOAT32))
    finalize_retries: int | None = setting("graph", between(0, _EXACT_IN_FLOAT32))

    _backend = "hta"

    def _structs(self, level: Level) -> Iterator[bytes]:
        if level == "backend" and self.fold_relu is not None:
            yield struct.pack("<I", 0 if self.fold_relu else _FOLD_RELU_OFF)
        elif level == "graph":
            if self.schedule_threshold is not None:
                yield tagged(_OPTIMIZATION, 4, "If", _SCHEDULE_THRESHOLD, self.schedule_threshold)
            if self.finalize_retries is not None:
                yield tagged(_OPTIMIZATION, 4, "If", _FINALIZE_RETRIES, self.finalize_retries)
