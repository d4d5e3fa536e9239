"""Refusing tensors that are too large for QNN, which would compile them without end."""

import math
from collections.abc import Iterable, Mapping

from ...errors import InputError, ModelError
from .dims import with_dims
from .reader import OnnxModel, Value

_LARGEST = 2**32 - 1  # QNN counts a buffer's bytes in 32 bits


def sized_tensors(model: OnnxModel, inner: Iterable[Value]) -> list[tuple[str, Value, int]]:
    """What each tensor is, and the fewest bytes that one of its elements may take in QNN."""
    # Inside, the HTP may hold floats in 16 bits, or in 8 if the model is quantized.
    quantized = any(node.op_type == "QuantizeLinear" for node in model.nodes)
    sides = ("input", model.inputs, 8), ("output", model.outputs, 8)
    return [
        (kind, value, min(value.dtype.itemsize, most))
        for kind, values, most in (*sides, ("tensor", inner, 1 if quantized else 2))
        for value in values
        if value.dtype is not None
    ]


def check_sizes(
    label: str, tensors: Iterable[tuple[str, Value, int]], dims: Mapping[str, int]
) -> None:
    for kind, value, itemsize in tensors:
        shape = with_dims(value, dims).shape or ()
        size = itemsize * math.prod(one for one in shape if isinstance(one, int))
        if size <= _LARGEST:
            continue
        taken = f"{size:,}" if size < 2**128 else "2**128"
        problem = (
            f'{kind} "{value.name}" of {label} has shape {shape}, which takes at least {taken} '
            "bytes, and QNN's limit for a tensor is 4 GiB."
        )
        if shape != value.shape or (dims and kind == "tensor"):
            raise InputError(f"{problem} Give smaller dims.")
        raise ModelError(f"{problem} Export the model with smaller shapes, or split it.")
