"""`SharedArray`: a NumPy array that the NPU reads and writes in place."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._qnn.tensors import data_type_for
from ._runtime import shared_memory
from ._runtime.engine import Engine
from ._tasks.workers import offload
from .errors import InputError


class SharedArray(shared_memory.Allocated):
    """A NumPy array that the NPU reads and writes in place, for inputs and ``out=``.

        features = await backend.shared_array((1, 256), np.float32)
        await encoder.execute(image, out=features)
        scores = await classifier.execute(features)

    It has no ``close``: its memory is freed once no view of it is left and no call is using it.
    """

    @property
    def shared(self) -> bool:
        """Whether the device maps this array's memory. If not, it works as an ordinary array."""
        return (region := shared_memory.region_of(self)) is not None and region.shared

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # What is computed from shared memory is not in it, so it is a plain array or scalar.
        if isinstance(array, SharedArray) and shared_memory.region_of(array):
            return array
        return array[()] if array.ndim == 0 else array.view(np.ndarray)


async def shared_array(
    engine: Engine, shape: int | Iterable[int], dtype: DTypeLike, fd: int | None, offset: int
) -> SharedArray:
    engine.check()
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        kind, offset = np.dtype(dtype), operator.index(offset)
        fd = None if fd is None else operator.index(fd)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"shared_array takes a shape, a dtype, and whole numbers as fd and offset: {error}."
        ) from None
    if min(sizes, default=1) < 1 or data_type_for(kind) is None or not kind.isnative:
        raise InputError(
            f"no tensor is {kind} of shape {sizes}. Give the shape and dtype of an input or output."
        )
    if offset and (fd is None or offset < 0 or offset % kind.itemsize):
        raise InputError(
            f"offset is {offset}. It is a place in fd=, at a multiple of {kind.itemsize} bytes."
        )
    end = offset + math.prod(sizes) * kind.itemsize

    def make() -> SharedArray:
        region = (
            shared_memory.allocate(engine, end)
            if fd is None
            else shared_memory.adopt(engine, fd, end)
        )
        whole = np.zeros(end, np.uint8) if region is None else np.asarray(region)
        return whole[offset:end].view(kind).reshape(sizes).view(SharedArray)

    return await offload(make)
