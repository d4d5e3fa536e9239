"""Rewrites of activations in quantized models."""

import numpy as np

from ..._model.arrays import Array
from .editor import CannotRewriteError, Edit, known
from .quantized import requantized_like


def quantized_silu(edit: Edit) -> str | None:
    """Put an op that does nothing between the Sigmoid and the Mul of ``x * Sigmoid(x)``.

    With 16-bit quantization, after a Conv, the HTP gets the pair wrong at many sizes, though it
    gets each op right. The op between them is a Max of the Sigmoid's result with itself. The node
    of `edit` is the Mul. Returns the new result's name, or None unless it is such a pair in 16
    bits.
    """
    tensors = edit.tensors
    for x, gate in (edit.node.input, edit.node.input[::-1]):
        codes = _input_of(edit, gate, "DequantizeLinear")
        sigmoid = _input_of(edit, codes, "QuantizeLinear")
        taken = _input_of(edit, _input_of(edit, sigmoid, "Sigmoid"), "DequantizeLinear")
        if not taken or taken != _input_of(edit, x, "DequantizeLinear"):
            continue
        if edit.dtype(taken) in (np.uint16, np.int16):
            same, scaling = edit.add("Max", gate, gate), known(tensors.producer(gate))
            return edit.add("Mul", x, requantized_like(edit, same, scaling))
    return None


def quantized_clip_bounds(edit: Edit) -> str | None:
    """Give a Clip plain constants as its bounds, in place of dequantized constants.

    The compiler drops a Clip with dequantized bounds when it follows a quantized op, so nothing
    would be clipped. Returns the new result's name, or None if neither bound is dequantized.
    """
    x, *bounds = edit.node.input
    if not any(_input_of(edit, name, "DequantizeLinear") for name in bounds):
        return None
    return edit.add("Clip", x, *(name and _constant(edit, name) for name in bounds))


def _constant(edit: Edit, name: str) -> Array:
    """Compute the value of the scalar constant `name`, for the rewrite in `edit`.

    Any QuantizeLinear and DequantizeLinear nodes that it passes through are applied. If the value
    is not known, the rewrite is given up by raising `CannotRewriteError`.
    """
    node = edit.tensors.producer(name)
    if not node or node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return edit.value(name).reshape(())
    x, scale, *zero = (_constant(edit, one) for one in node.input if one)
    offset, dtype = int(zero[0]) if zero else 0, edit.dtype(name)
    if node.op_type == "DequantizeLinear":
        if x.dtype.kind not in "iu":
            raise CannotRewriteError
        return np.array((int(x) - offset) * scale, dtype)
    limits = np.iinfo(dtype)
    return np.array(np.clip(np.rint(x / scale) + offset, limits.min, limits.max), dtype)


def _input_of(edit: Edit, name: str, op_type: str) -> str:
    """The name of the first input of the node that computes the tensor `name`.

    It is "" unless that node is of `op_type`.
    """
    node = edit.tensors.producer(name) if name else None
    return node.input[0] if node and node.op_type == op_type else ""
