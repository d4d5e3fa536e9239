"""Options of the GPU backend."""

# ruff: noqa: RUF009  (setting() makes a field, not a shared default)

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .._qnn.paths import narrow
from ._base import Level, Options, setting
from ._checks import flag, one_of, path
from ._structs import WithString, tagged

_TUNING, _PERFORMANCE_CACHE, _WEIGHT_SHARING = 0, 1, 3
_PERFORMANCE_HINT, _KERNEL_CACHE = 0, 2
_HINTS = {"high": 0, "normal": 1, "low": 2}
_PRECISIONS = {"float32": 0, "float16": 1, "hybrid": 2, "tensors": 3}


@dataclass(frozen=True, kw_only=True, repr=False)
class GpuOptions(Options):
    """Options of the Adreno GPU.

    For the `Backend` only:

    - ``tuning``: time several kernels for each op, and keep the results in ``tuning_cache``.
    - ``weight_sharing``: store once the weights that graphs have in common.

    For a context:

    - ``performance_hint``: ``"high"`` favours speed, and ``"low"`` saves power.
    - ``kernel_cache``: a folder that keeps compiled kernels.

    For a graph:

    - ``precision``: ``"hybrid"`` stores float16 and sums in float32; ``"tensors"``, the default,
      follows each tensor's dtype.
    - ``memory_optimizations``, ``node_optimizations``, ``queue_recording``: False turns off QNN's
      optimisation of that name. All are on by default.

    ONNX Runtime's QNN provider cannot set those of a graph, so they raise `UnsupportedError` when
    it compiles an ONNX model. They work for a composed graph, a DLC file and a model library.
    """

    tuning: bool | None = setting("backend", flag)
    tuning_cache: str | os.PathLike[str] | None = setting("backend", path)
    weight_sharing: bool | None = setting("backend", flag)
    performance_hint: Literal["high", "normal", "low"] | None = setting("context", one_of(_HINTS))
    kernel_cache: str | os.PathLike[str] | None = setting("context", path)
    precision: Literal["float32", "float16", "hybrid", "tensors"] | None = setting(
        "graph", one_of(_PRECISIONS)
    )
    memory_optimizations: bool | None = setting("graph", flag)
    node_optimizations: bool | None = setting("graph", flag)
    queue_recording: bool | None = setting("graph", flag)

    _backend = "gpu"

    def _structs(self, level: Level) -> Iterator[bytes]:
        if level == "backend":
            if self.tuning is not None:
                yield tagged(_TUNING, 8, "?", self.tuning)
            if self.tuning_cache is not None:
                yield WithString(_PERFORMANCE_CACHE, narrow(self.tuning_cache, "tuning_cache"))
            if self.weight_sharing is not None:
                yield tagged(_WEIGHT_SHARING, 8, "?", self.weight_sharing)
        elif level == "context":
            if self.performance_hint is not None:
                yield tagged(_PERFORMANCE_HINT, 8, "I", _HINTS[self.performance_hint])
            if self.kernel_cache is not None:
                yield WithString(_KERNEL_CACHE, narrow(self.kernel_cache, "kernel_cache"))
        elif level == "graph" and self._at("graph").keys() - {"custom"}:
            # One struct holds all four, and its flags say what to turn off.
            on = (self.memory_optimizations, self.node_optimizations, self.queue_recording)
            precision = _PRECISIONS[self.precision or "tensors"]
            yield struct.pack("<I???", precision, *(one is False for one in on))
