"""Rewrites that replace one op by a formula of simpler ops."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..._model.floats import FLOAT16_MAX
from ..graph.shapes import TensorFacts
from .editor import CannotRewriteError, Edit, known

_MOST_FACTORS = 16
MOST_TERMS = int(FLOAT16_MAX)  # how many values of up to 1 float16 can sum
_SOFTPLUS_IS_OFF = 3  # the formula is more accurate than the op only this close to zero
# The polynomial P, highest power first, for which tanh(x * P(x * x)) is nearest to erf(x). It is a
# minimax fit up to `_ERF_IS_ONE`, and is within 6e-8, which is float32's own rounding.
_ERF = (
    *(1.58963253e-7, -5.98574058e-6, 8.97128725e-5, -6.25720274e-4),
    *(-1.84382951e-4, 0.102765481, 1.12837971),
)
_ERF_IS_ONE = 4


def softplus(edit: Edit) -> str:
    """Replace Softplus, alone or inside a Mish, by ``log(1 + exp(x))`` for inputs near zero.

    The HTP's own op is up to 8% off there. A Where chooses the formula for values between -3 and 3,
    and the op for all others. Returns the new result's name.
    """
    x = _float_input(edit)
    power = edit.add("Exp", edit.add("Min", x, _SOFTPLUS_IS_OFF))
    near = edit.add("Less", edit.add("Abs", x), _SOFTPLUS_IS_OFF)
    y = edit.add("Where", near, edit.add("Log", edit.add("Add", power, 1)), edit.add("Softplus", x))
    return edit.add("Mul", x, edit.add("Tanh", y)) if edit.node.op_type == "Mish" else y


def exact_gelu(edit: Edit) -> str | None:
    """Replace a float32 Gelu or Erf node by a formula that is accurate to float32's own rounding.

    This rewrite is for QNN's CPU backend, whose own Gelu is an approximation that is up to 4.7e-4
    off. Erf is included since exporters write Gelu with it. Returns the new result's name, or None
    for another dtype or a Gelu that asks for the tanh approximation.
    """
    x = edit.input()
    if edit.dtype(x) != np.float32 or edit.attributes.get("approximate") == "tanh":
        return None
    if edit.node.op_type == "Erf":
        return _erf(edit, x)
    gate = edit.add("Add", _erf(edit, edit.add("Mul", x, math.sqrt(0.5))), 1)
    return edit.add("Mul", edit.add("Mul", x, 0.5), gate)


def _erf(edit: Edit, x: str) -> str:
    square = edit.add("Min", edit.add("Mul", x, x), _ERF_IS_ONE**2)
    total = edit.add("Mul", square, _ERF[0])
    for coefficient in _ERF[1:-1]:
        total = edit.add("Mul", edit.add("Add", total, coefficient), square)
    return edit.add("Tanh", edit.add("Mul", edit.add("Add", total, _ERF[-1]), x))


def power(edit: Edit) -> str | None:
    """Rewrite a Pow so that its base is never negative zero, for which the HTP gives garbage.

    Tiny negative values become -0 in float16. A constant whole power from 1 to 16 is replaced by
    multiplications, and so is one from -1 to -16, after a Reciprocal. For other powers, zeros in
    the base lose their sign. Returns the new result's name. It returns None if the base is a
    constant or is known not to be -0, or for a cube, which the HTP gets right.
    """
    x, exponent = _float_input(edit), edit.input(1)
    if not may_raise_minus_zero(edit.tensors, edit.node):
        return None
    value = edit.tensors.value(exponent)
    number = float(value.item()) if value is not None and value.size == 1 else math.nan
    if not number.is_integer() or not 1 <= abs(number) <= _MOST_FACTORS:
        unsigned = edit.add("Where", edit.add("Less", x, 0), x, edit.add("Abs", x))
        return edit.add("Pow", unsigned, exponent)
    y = factor = x if number > 0 else edit.add("Reciprocal", x)
    for digit in f"{int(abs(number)):b}"[1:]:
        y = edit.add("Mul", y, y)
        y = edit.add("Mul", y, factor) if digit == "1" else y
    return edit.reshape(y, edit.shape(edit.node.output[0]))


def may_raise_minus_zero(tensors: TensorFacts, node: onnx.NodeProto) -> bool:
    """Whether the Pow `node` may get negative zero as its base, for which the HTP gives garbage.

    It is False for a constant base, and for one from Abs, Exp, Sigmoid or DequantizeLinear, which
    never give -0. It is also False for a cube, as in GELU's approximation, which the HTP gets
    right.
    """
    base, exponent = node.input
    producer, value = tensors.producer(base), tensors.value(exponent)
    if tensors.is_constant(base) or (value is not None and (value == 3).all()):
        return False
    return producer is None or producer.op_type not in ("Abs", "DequantizeLinear", "Exp", "Sigmoid")


def log_softmax_of_one(edit: Edit) -> str | None:
    """Replace a LogSoftmax over an axis of length 1 by ``x - x``, which gives zeros.

    Zero is the right answer there, and the HTP gives something else. Returns the new result's name,
    or None for a LogSoftmax over several values.
    """
    x, early = _float_input(edit), edit.tensors.opset < 13
    sizes = edit.shape(x)[edit.attributes.get("axis", 1 if early else -1) :]
    return edit.add("Sub", x, x) if math.prod(sizes if early else sizes[:1]) == 1 else None


def softsign(edit: Edit) -> str:
    """Replace Softsign, which the HTP refuses, by ``x / (1 + abs(x))``."""
    x = _float_input(edit)
    return edit.add("Div", x, edit.add("Add", edit.add("Abs", x), 1))


def sum_of_sizes(edit: Edit) -> str | None:
    """Replace ReduceL1 and ReduceSumSquare, which the HTP refuses, by a ReduceSum.

    That sums the absolute values or the squares. Returns the new result's name, or None if the node
    reduces no axis.
    """
    x, given = _float_input(edit), edit.attributes
    axes, rank = edit.setting("axes", 1), len(edit.shape(x))
    if not axes and given.get("noop_with_empty_axes"):
        return None
    sizes = edit.add("Abs", x) if edit.node.op_type == "ReduceL1" else edit.add("Mul", x, x)
    axes = axes or list(range(rank))
    return edit.reduce("ReduceSum", sizes, axes, given.get("keepdims", 1)) if axes else None


def long_log_sum_exp(edit: Edit) -> str | None:
    """Split a large ReduceLogSumExp over several axes into one reduction for each axis.

    A single sum of over 65,504 terms can overflow float16. Returns the new result's name. It
    returns None if the sum has no more terms than that, or if fewer than two of its axes are longer
    than 1.
    """
    x, shape = _float_input(edit), edit.shape(edit.input())
    axes = edit.setting("axes", 1)
    if not axes and edit.attributes.get("noop_with_empty_axes"):
        return None
    axes = [axis for axis in axes or range(len(shape)) if shape[axis] > 1]
    if len(axes) < 2 or math.prod(shape[axis] for axis in axes) <= MOST_TERMS:
        return None
    for axis in axes:
        x = edit.reduce("ReduceLogSumExp", x, [axis])
    return edit.reshape(x, edit.shape(edit.node.output[0]))


def attention_window(edit: Edit) -> list[str] | None:
    """Replace an Attention node that has a sliding window, since the HTP ignores the window.

    The simpler nodes that ONNX defines the op with take its place. Returns the names of the new
    outputs, or None if the node has no window.
    """
    sizes = (edit.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    return by_definition(edit) if max(sizes) >= 0 else None


def by_definition(edit: Edit) -> list[str]:
    """Replace an op that the HTP refuses, such as Celu, by the nodes that ONNX defines it with.

    Returns the names of the new outputs. The rewrite is given up unless the first input is a float,
    and the op has a function body with no control flow.
    """
    _float_input(edit)
    function, given = _definition(edit), {one.name: one for one in edit.node.attribute}
    defaults = onnx.defs.get_schema(edit.node.op_type, edit.tensors.opset).attributes
    names = {"": ""} | {name: edit.input(n) for n, name in enumerate(function.input)}
    for inner in function.node:
        if any(one.type == onnx.AttributeProto.GRAPH for one in inner.attribute):
            raise CannotRewriteError
        names |= {name: edit.new_name() for name in inner.output if name}
        inputs, outputs = ([names[name] for name in side] for side in (inner.input, inner.output))
        node = helper.make_node(inner.op_type, inputs, outputs, outputs[0])
        for one in inner.attribute:
            name = one.ref_attr_name
            value = given.get(name, defaults[name].default_value) if name else one
            if value.type:
                node.attribute.append(value)
                node.attribute[-1].name = one.name
        edit.append(node)
    return [names.get(name, "") for name in function.output]


def _definition(edit: Edit) -> onnx.FunctionProto:
    """ONNX's function body for the op of the node in `edit`, which defines it by simpler ops.

    It is the latest version that the model's opset allows. If there is none, the rewrite is given
    up by raising `CannotRewriteError`.
    """
    opset = edit.tensors.opset
    schema: Any = onnx.defs.get_schema(edit.node.op_type, opset)  # its stubs lack what follows
    dependent = schema.has_context_dependent_function
    versions = schema.function_opset_versions
    versions = schema.context_dependent_function_opset_versions if dependent else versions
    version = known(max((one for one in versions if one <= opset), default=None))
    if dependent:
        types = [edit.tensors.type(name).SerializeToString() for name in edit.node.input]
        node = edit.node.SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(version, node, types)
    else:
        body = schema.get_function_with_opset_version(version)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    return function


def _float_input(edit: Edit) -> str:
    """The name of the first input of the node that is being rewritten.

    Unless that input is float16 or float32, the rewrite is given up by raising
    `CannotRewriteError`.
    """
    if edit.dtype(edit.input()) not in (np.float16, np.float32):
        raise CannotRewriteError
    return edit.input()
