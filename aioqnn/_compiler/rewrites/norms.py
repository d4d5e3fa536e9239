"""Rewrites of normalisations.

A norm written as separate ops squares its input in float16, where values past 255 overflow and
small values underflow. The fused ops have neither problem.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from ..._model.floats import FLOAT16_LEAST
from ..graph.ops import attributes, is_standard
from ..graph.shapes import TensorFacts
from .editor import CannotRewriteError, Edit, integers, known
from .formulas import MOST_TERMS
from .squares import SumOfSquares, before_casts, before_expand, is_per_row, match_squares, uncentred

_FUSED = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
# A model guards its division with max(length, floor) or length + offset. Up to these sizes the
# fused op's epsilon stands in for them, which changes no result by over 0.2% unless the whole
# vector is shorter than float16's smallest normal number.
_TINY_FLOOR, _TINY_OFFSET = 1.01e-6, 1.01e-7


def rms_norm(edit: Edit) -> str | None:
    """Replace an RMSNorm that is written as separate ops by the single fused op.

    The separate ops overflow float16 when they square. An L2 normalisation is replaced too, as it
    differs only by a constant weight. Returns the new result's name, or None unless the node of
    `edit` is the Div or Mul that ends such a norm.
    """
    found = match_norm(edit.tensors, edit.node)
    return _normalised(edit, found) if found and not found.centred else None


def layer_norm(edit: Edit) -> str | None:
    """Replace a LayerNorm that is written as separate ops by one LayerNormalization.

    The separate ops overflow float16 when they square. ONNX Runtime fuses them itself, but only if
    they are written in one particular way. Returns the new result's name, or None unless the node
    of `edit` is the Div or Mul that divides by the standard deviation.
    """
    found = match_norm(edit.tensors, edit.node)
    return _normalised(edit, found) if found and found.centred else None


def match_norm(tensors: TensorFacts, node: onnx.NodeProto) -> SumOfSquares | None:
    """Recognise `node` as the last step of a norm.

    That is a Div or Mul which divides a tensor by the root of its own sum of squares. Returns the
    formula of that divisor, or None if the node is no such step. It also returns None if the root
    is given a lower bound of over 1e-6, or has over 1e-7 added to it, since a fused op's epsilon
    cannot stand in for those.
    """
    if node.op_type not in ("Div", "Mul") or len(node.input) != 2:
        return None
    first, second = node.input
    orders = [(first, second)] if node.op_type == "Div" else [(first, second), (second, first)]
    for values, factor in orders:
        found = match_squares(tensors, per_row := before_expand(tensors, factor))
        if not found or found.power != (0.5 if node.op_type == "Div" else -0.5):
            continue
        x = uncentred(tensors, values, found.axes) if found.centred else values
        if not x or before_casts(tensors, x) != before_casts(tensors, found.x):
            continue
        sizes = {math.prod(tensors.shape(name) or ()) for name in (x, node.output[0])}
        if len(sizes) > 1 or not is_per_row(tensors, per_row, x, found.axes):
            continue
        scale = found.scale if node.op_type == "Div" else 1 / found.scale
        if math.sqrt(found.floor) * scale <= _TINY_FLOOR and found.offset <= _TINY_OFFSET:
            return found._replace(x=x, scale=scale, power=0.5)
    return None


def vector_length(edit: Edit) -> str | None:
    """Rewrite the root of a sum of squares, such as ReduceL2, so that it does not overflow float16.

    Each row is divided by its largest value before it is squared, and the root is multiplied by
    that value. Returns the new result's name, or None unless the node of `edit` takes such a root.
    """
    if not (found := match_length(edit.tensors, edit.node)):
        return None
    x, axes = edit.cast(found.x, _float_type(edit)), found.axes
    if found.centred:
        x = edit.add("Sub", x, edit.reduce("ReduceMean", x, axes))
    margin = math.sqrt(found.epsilon)
    peak = edit.reduce("ReduceMax", edit.add("Abs", x), axes)
    peak = edit.add("Max", peak, max(FLOAT16_LEAST, margin))
    shares = edit.add("Div", x, peak)
    count = math.prod(edit.shape(x)[axis] for axis in axes)
    op_type, terms = ("ReduceMean", count) if count >= MOST_TERMS else ("ReduceSum", 1)
    total = edit.reduce(op_type, edit.add("Mul", shares, shares), axes)
    if margin:
        share = edit.add("Div", margin / math.sqrt(terms), peak)
        total = edit.add("Add", total, edit.add("Mul", share, share))
    scale = found.scale if found.power > 0 else 1 / found.scale
    y = edit.add("Sqrt", total)
    if scale**2 * terms != 1:
        y = edit.add("Mul", y, scale * math.sqrt(terms))
    y = edit.add("Mul", y, peak)
    if found.floor:
        y = edit.add("Max", y, scale * math.sqrt(found.floor))
    y = y if found.power > 0 else edit.add("Reciprocal", y)
    return edit.reshape(y, edit.shape(edit.node.output[0]))


def match_length(tensors: TensorFacts, node: onnx.NodeProto) -> SumOfSquares | None:
    """Recognise `node` as taking the root of a sum of squares, as in a vector's length.

    One over such a root counts too, as from a Pow of -0.5. Returns the formula of the node's
    output, or None if it is no such node.
    """
    if node.op_type not in ("Sqrt", "Pow", "ReduceL2"):
        return None
    found = match_squares(tensors, node.output[0])
    if not found or abs(found.power) != 0.5:
        return None
    before = None if node.op_type == "ReduceL2" else match_squares(tensors, node.input[0])
    return found if before is None or abs(before.power) == 1 else None


def norm_weight(edit: Edit) -> str | None:
    """Fold a Mul by a constant into the weight of the fused norm before it.

    That is a LayerNormalization or RMSNormalization node. The Mul is replaced by a copy of the norm
    that has the constant as its weight, and the name of its result is returned. It returns None
    unless the norm has a weight of all ones and no bias.
    """
    fused, weight = _fused_and_constant(edit)
    if any(fused.input[2:]) or (edit.value(fused.input[1]) != 1).any():
        return None
    return edit.add(fused.op_type, fused.input[0], weight, **attributes(fused))


def norm_bias(edit: Edit) -> str | None:
    """Fold an Add of a constant into the bias of the LayerNormalization before it.

    The Add is replaced by a copy of the norm that has the constant as its bias, and the name of its
    result is returned. It returns None if the norm has a bias already, or is an RMSNorm.
    """
    fused, bias = _fused_and_constant(edit)
    if fused.op_type != "LayerNormalization" or any(fused.input[2:]):
        return None
    return edit.add(fused.op_type, *fused.input[:2], bias, **attributes(fused))


def residual_after_norm(edit: Edit) -> str | None:
    """Put a Reshape that changes nothing between a LayerNormalization and the Add of a residual.

    Without it, ONNX Runtime recognises BERT's attention there. It then keeps the biases of the four
    MatMuls as separate Adds, to match a fused op that the HTP lacks. The model would have more ops,
    and be slower. The node of `edit` is the Add. Returns the new result's name. It returns None
    unless one input is a LayerNormalization's result with three axes, and neither input is a
    constant.
    """
    inputs = [*edit.node.input]
    for at, name in enumerate(() if any(map(edit.tensors.is_constant, inputs)) else inputs):
        producer = edit.tensors.producer(name)
        if producer and producer.op_type == "LayerNormalization" and len(edit.shape(name)) == 3:
            inputs[at] = edit.add("Reshape", name, integers(edit.shape(name)))
            return edit.same_op(*inputs)
    return None


def norm_over_several_axes(edit: Edit) -> str | None:
    """Flatten the axes that a LayerNormalization or RMSNormalization works on into one.

    The HTP normalises only the last axis. The result is reshaped back, and its name is returned. It
    returns None if the node works on the last axis alone, or if its weights lack the shape of those
    axes.
    """
    x, *weights = filter(None, edit.node.input)
    shape = edit.shape(x)
    axis = edit.attributes.get("axis", -1) % len(shape)
    if axis == len(shape) - 1 or any(edit.shape(one) != shape[axis:] for one in weights):
        return None
    width = math.prod(shape[axis:])
    rows = edit.reshape(x, (math.prod(shape[:axis]), width))
    y = edit.same_op(rows, *(edit.reshape(one, (width,)) for one in weights), axis=-1)
    return edit.reshape(y, shape)


def rms_norm_in_rows(edit: Edit) -> str | None:
    """Reshape the input of an RMSNormalization node to two axes, and its result back again.

    The HTP gives garbage for many shapes that have two long leading axes, as Qwen3's do. Returns
    the new result's name. It returns None unless the node normalises the last axis, and two or more
    of the other axes are longer than 1.
    """
    shape, weight = edit.shape(edit.input()), edit.node.input[1]
    if not _has_rows_on_several_axes(shape) or edit.shape(weight) != shape[-1:]:
        return None
    if edit.attributes.get("axis", -1) % len(shape) != len(shape) - 1:
        return None
    rows = edit.reshape(edit.input(), (math.prod(shape[:-1]), shape[-1]))
    return edit.reshape(edit.same_op(rows, weight, axis=-1), shape)


def _has_rows_on_several_axes(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape[:-1]) > 1


def _fused_and_constant(edit: Edit) -> tuple[onnx.NodeProto, str]:
    """For a Mul or Add of a norm's result and a constant, return the norm and the constant's name.

    The norm must be a single op, such as LayerNormalization, and the constant must have the shape
    and dtype of its weight. Otherwise the rewrite is given up by raising `CannotRewriteError`.
    """
    normalised, constant = sorted(edit.node.input, key=edit.tensors.is_constant)
    fused = known(edit.tensors.producer(before_casts(edit.tensors, normalised)))
    if fused.op_type not in _FUSED or not is_standard(fused) or len(fused.output) > 1:
        raise CannotRewriteError
    kinds = {(edit.shape(name), edit.dtype(name)) for name in (constant, fused.input[1])}
    if not edit.tensors.is_constant(constant) or len(kinds) > 1:
        raise CannotRewriteError
    return fused, constant


def _float_type(edit: Edit) -> np.dtype[np.floating]:
    if (dtype := edit.dtype(edit.node.output[0])) not in (np.float16, np.float32):
        raise CannotRewriteError
    return dtype


def _normalised(edit: Edit, found: SumOfSquares) -> str:
    """Add one LayerNormalization or RMSNorm node in place of a norm written as separate ops.

    Returns the name of its result. `found` is the formula of the norm's divisor. The input is
    transposed and reshaped as needed, since ONNX Runtime's QNN provider normalises only the last of
    at most four axes.
    """
    x, axes = edit.cast(found.x, _float_type(edit)), list(found.axes)
    order = [axis for axis in range(len(edit.shape(x))) if axis not in axes] + axes
    width, moved = math.prod(edit.shape(x)[axis] for axis in axes), order != sorted(order)
    x = edit.add("Transpose", x, perm=order) if moved else x
    shape = edit.shape(x)
    if len(shape) > 4 or len(axes) > 1 or (_has_rows_on_several_axes(shape) and not found.centred):
        x = edit.reshape(x, (math.prod(shape) // width, width))
    op_type = "RMSNormalization" if edit.tensors.opset >= 23 else "SimplifiedLayerNormalization"
    op_type = "LayerNormalization" if found.centred else op_type
    weight = np.full(width, 1 / (found.scale * math.sqrt(width)), edit.dtype(x))
    epsilon = (max(found.epsilon, found.floor) + (found.offset / found.scale) ** 2) / width
    y = edit.reshape(edit.add(op_type, x, weight, axis=-1, epsilon=float(epsilon)), shape)
    y = edit.add("Transpose", y, perm=np.argsort(order).tolist()) if moved else y
    # A constant of a higher rank, such as the epsilon, adds axes of size 1 to the result.
    return edit.reshape(y, edit.shape(edit.node.output[0]))
