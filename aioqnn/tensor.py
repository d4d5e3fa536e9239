"""The values that describe a graph's tensors: their names, shapes, types and quantization."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Quantization:
    """How stored integers (codes) stand for real values: ``real = scale * (code - zero_point)``.

    If ``axis`` is set, ``scale`` and ``zero_point`` hold one value for each index along that axis.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None = None

    def __post_init__(self) -> None:
        # Lists and NumPy values become plain ones, so that equality and hashing work.
        scale, zero_point = np.asarray(self.scale), np.asarray(self.zero_point)
        if scale.ndim == 1 and zero_point.ndim == 0:
            zero_point = np.broadcast_to(zero_point, scale.shape)
        for name, value in (("scale", scale), ("zero_point", zero_point)):
            object.__setattr__(self, name, tuple(value.tolist()) if value.ndim else value.item())


@dataclass(frozen=True)
class TensorInfo:
    """Describes a graph's tensor, such as an input: its name, shape, types and quantization.

    ``dtype`` is the type of the arrays that `execute` takes and returns. ``storage_dtype`` is the
    type that the device reads and writes, such as uint8 for a quantized tensor. With ``raw=True``,
    `execute` takes and returns that type instead. An axis whose length varies is ``None`` in
    ``shape``.
    """

    name: str
    shape: tuple[Any, ...]  # of ints, with None for an axis that is open or depends on the data
    dtype: np.dtype[Any]
    storage_dtype: np.dtype[Any]
    quantization: Quantization | None = None
