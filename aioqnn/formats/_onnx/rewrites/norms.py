"""Normalisations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from .editor import CannotRewriteError, Edit, known
from .tensors import attributes, is_standard

_FUSED = ("RMSNormalization", "SimplifiedLayerNormalization")


def rms_norm(edit: Edit) -> str | None:
    """Spelt out, it squares in float16, which any value past 255 overflows. Fused, it does not."""
    found = spelt_out_rms_norm(edit)
    return _normalised(edit, found.x, found.axes, found.epsilon) if found else None


class RmsNorm(NamedTuple):
    x: str
    axes: list[int]
    epsilon: float
    square: onnx.NodeProto


def spelt_out_rms_norm(edit: Edit) -> RmsNorm | None:
    """The one that this Div or Mul ends."""
    first, second = edit.node.input
    if edit.node.op_type == "Div":
        x, mean_square = first, _base(edit, second, 0.5)
    elif mean_square := _base(edit, second, -0.5):
        x = first
    else:
        x, mean_square = second, _base(edit, first, -0.5)
    epsilon = 0.0
    if terms := _inputs(edit, mean_square, "Add"):
        mean_square, small = sorted(terms, key=edit.tensors.is_fixed)
        epsilon = known(_number(edit, small))
    if not (reduced := _inputs(edit, mean_square, "ReduceMean")):
        return None
    squared = _base(edit, reduced[0], 2)
    if not squared or _source(edit, squared) != _source(edit, x) or _is_centred(edit, x):
        return None
    given, rank = (
        attributes(known(edit.tensors.maker(_source(edit, mean_square)))),
        len(edit.shape(x)),
    )
    axes = edit.value(reduced[1]).tolist() if any(reduced[1:]) else given.get("axes")
    if not axes or not given.get("keepdims", 1) or epsilon < 0:
        return None
    square = known(edit.tensors.maker(_source(edit, reduced[0])))
    return RmsNorm(x, sorted(axis % rank for axis in axes), epsilon, square)


def rms_norm_weight(edit: Edit) -> str | None:
    """The fused op has a weight of its own, which saves the Mul that follows it."""
    normalised, weight = sorted(edit.node.input, key=edit.tensors.is_fixed)
    if not edit.tensors.is_fixed(weight) or not (inputs := _inputs(edit, normalised, *_FUSED)):
        return None
    fused, ones = known(edit.tensors.maker(_source(edit, normalised))), edit.value(inputs[1])
    if (ones != 1).any() or edit.shape(weight) != ones.shape or len(fused.output) > 1:
        return None
    if edit.dtype(weight) != ones.dtype:
        return None
    return edit.add(fused.op_type, inputs[0], weight, **attributes(fused))


def norm_over_several_axes(edit: Edit) -> str | None:
    """LayerNormalization and RMSNormalization are refused over more than the last axis."""
    x, *weights = filter(None, edit.node.input)
    shape = edit.shape(x)
    axis = edit.attributes.get("axis", -1) % len(shape)
    if axis == len(shape) - 1 or any(edit.shape(one) != shape[axis:] for one in weights):
        return None
    width = math.prod(shape[axis:])
    rows = edit.reshape(x, (math.prod(shape[:axis]), width))
    y = edit.again(rows, *(edit.reshape(one, (width,)) for one in weights), axis=-1)
    return edit.reshape(y, shape)


def rms_norm_in_rows(edit: Edit) -> str | None:
    """The fused op is garbage on many shapes with two long axes before the last, as Qwen3's are."""
    shape, weight = edit.shape(edit.input()), edit.node.input[1]
    if not _has_rows_on_several_axes(shape) or edit.shape(weight) != shape[-1:]:
        return None
    if edit.attributes.get("axis", -1) % len(shape) != len(shape) - 1:
        return None
    rows = edit.reshape(edit.input(), (math.prod(shape[:-1]), shape[-1]))
    return edit.reshape(edit.again(rows, weight, axis=-1), shape)


def _has_rows_on_several_axes(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape[:-1]) > 1


def _normalised(edit: Edit, x: str, axes: list[int], epsilon: float) -> str:
    """The provider takes the fused op only over the last of up to four axes."""
    if edit.dtype(x) not in (np.float16, np.float32):
        raise CannotRewriteError
    order = [axis for axis in range(len(edit.shape(x))) if axis not in axes] + axes
    width, moved = math.prod(edit.shape(x)[axis] for axis in axes), order != sorted(order)
    x = edit.add("Transpose", x, perm=order) if moved else x
    shape = edit.shape(x)
    if len(shape) > 4 or len(axes) > 1 or _has_rows_on_several_axes(shape):
        x = edit.reshape(x, (math.prod(shape) // width, width))
    op_type = "RMSNormalization" if edit.tensors.opset >= 23 else "SimplifiedLayerNormalization"
    y = edit.add(op_type, x, np.ones(width, edit.dtype(x)), axis=-1, epsilon=epsilon)
    y = edit.reshape(y, shape)
    return edit.add("Transpose", y, perm=np.argsort(order).tolist()) if moved else y


def _source(edit: Edit, name: str) -> str:
    """The tensor before any casts that change no value."""
    while (node := edit.tensors.maker(name)) and node.op_type in ("Cast", "CastLike", "Identity"):
        if not np.can_cast(edit.dtype(node.input[0]), edit.dtype(name)):
            break
        name = node.input[0]
    return name


def _inputs(edit: Edit, name: str, *op_types: str) -> Sequence[str]:
    """Those of the node that gives this tensor, if it is of such a type."""
    node = edit.tensors.maker(_source(edit, name)) if name else None
    return node.input if node and node.op_type in op_types and is_standard(node) else ()


def _number(edit: Edit, name: str) -> float | None:
    value = edit.tensors.value(name)
    return float(value.item()) if value is not None and value.size == 1 else None


def _base(edit: Edit, name: str, power: float) -> str:
    """The tensor of which this one is that power, however that is spelt. Empty if it is none."""
    if (found := _inputs(edit, name, "Pow")) and _number(edit, found[1]) == power:
        return found[0]
    if power == 0.5 and (found := _inputs(edit, name, "Sqrt")):
        return found[0]
    if power == 2 and (found := _inputs(edit, name, "Mul")):
        return found[0] if _source(edit, found[0]) == _source(edit, found[1]) else ""
    found = _inputs(edit, name, "Reciprocal", "Div")
    if power < 0 and found and (len(found) == 1 or _number(edit, found[0]) == 1):
        return _base(edit, found[-1], -power)
    return ""


def _is_centred(edit: Edit, x: str) -> bool:
    """Then the whole is a LayerNorm, which ONNX Runtime fuses."""
    terms = _inputs(edit, x, "Sub")
    mean = _inputs(edit, terms[1], "ReduceMean") if terms else ()
    return bool(mean) and _source(edit, mean[0]) == _source(edit, terms[0])
