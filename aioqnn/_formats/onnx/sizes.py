"""Measures an ONNX model's tensors, and refuses those that are too large for QNN.

QNN's compiler would work on such a tensor without end.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from ...errors import InputError, ModelError
from .dims import with_dims
from .reader import DTYPES, OnnxModel, Value

_LARGEST = 2**32 - 1  # QNN counts a buffer's bytes in 32 bits


def sized_tensors(model: OnnxModel, inner: Iterable[Value]) -> list[tuple[str, Value, int]]:
    """List a model's tensors, so that `check_sizes` can refuse those that are too large for QNN.

    They are its inputs, its outputs, and the intermediate tensors in `inner`, apart from any that
    have no numeric dtype. Each item has the tensor's role ("input", "output" or "tensor"), its
    description, and the fewest bytes that one of its elements may take in QNN.
    """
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
    """Raise an error if any of a model's tensors would be over QNN's limit of 4 GiB.

    Each of `tensors` is a role such as "input", a description, and the bytes of one element. `dims`
    gives the lengths of open dimensions, and one that it lacks counts as 1. The error names the
    model as `label`. It is an `InputError` if smaller `dims` may help, and otherwise a
    `ModelError`.
    """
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


def weight_bytes(model: OnnxModel) -> int:
    """The fewest bytes that a model's weights take on the NPU, which holds floats in 16 bits.

    Only the main graph's initializers are counted, at no more than two bytes a value.
    """
    # Field 2 of a TensorProto is its type, and field 1 its shape. An unknown type has 4 or 8 bits.
    sizes = {code: min(np.dtype(name).itemsize, 2) for code, name in DTYPES.items()}
    tensors = model.initializers.values()
    return int(sum(math.prod(one.integers(1)) * sizes.get(one.integer(2), 0.5) for one in tensors))
