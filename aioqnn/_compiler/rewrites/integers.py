"""Rewrites of integer arithmetic and casts."""

import numpy as np

from .editor import Edit

_WIDE = (np.int32, np.int64)


def bytes_to_float(edit: Edit) -> str | None:
    """Replace a Cast from uint8 to float32 by two, which go by way of int32.

    Where the HTP computes in float16, it treats the uint8 as bool, so an image comes out all ones.
    Versions 2.47 and 2.51 of Qualcomm's SDK, QAIRT, both do so with no error. Returns the new
    result's name, or None for any other Cast.
    """
    if edit.dtype(edit.input()) != np.uint8 or edit.dtype(edit.node.output[0]) != np.float32:
        return None
    return edit.cast(edit.cast(edit.input(), np.int32), np.float32)


def integer_to_bool(edit: Edit) -> str | None:
    """Replace a Cast from int32 or int64 to bool by a comparison with 0.

    The HTP casts negative numbers to False. Returns the new result's name, or None for any other
    Cast.
    """
    x = edit.input()
    if edit.dtype(x) not in _WIDE or edit.dtype(edit.node.output[0]) != np.bool_:
        return None
    return edit.add("Not", edit.add("Equal", x, 0))


def bool_to_int64(edit: Edit) -> str | None:
    """Replace a Cast from bool to int64 by a Where, if its result is an output of the model.

    The HTP refuses the Cast there. Returns the new result's name, or None for any other Cast.
    """
    x, y = edit.input(), edit.node.output[0]
    if edit.dtype(x) != np.bool_ or edit.dtype(y) != np.int64 or y not in edit.tensors.outputs:
        return None
    return edit.add("Where", x, np.array(1, np.int64), np.array(0, np.int64))


def truncation(edit: Edit) -> str | None:
    """Replace a Cast from float to int32 or int64 and back by ops that round toward zero.

    The compiler would drop such a pair of casts, so that the value wrongly kept its fraction. The
    node of `edit` is the second Cast. Returns the new result's name, or None for any other Cast or
    if the first float is not float16 or float32.
    """
    producer, dtype = edit.tensors.producer(edit.input()), edit.dtype(edit.node.output[0])
    if not producer or producer.op_type not in ("Cast", "CastLike") or dtype.kind != "f":
        return None
    x = producer.input[0]
    if edit.dtype(edit.input()) not in _WIDE or edit.dtype(x) not in (np.float16, np.float32):
        return None
    whole = edit.add("Where", edit.add("Less", x, 0), edit.add("Ceil", x), edit.add("Floor", x))
    return edit.cast(whole, dtype)


def divide_toward_zero(edit: Edit) -> str | None:
    """Make integer division by a constant power of two round toward zero, as ONNX specifies.

    The HTP rounds it down, which is off by one for negative numbers. Returns the new result's name.
    It returns None unless the Div is of int32 or int64, and some value of the divisor is 2, 4, 8 or
    a higher power of two. If the divisor's values are not known, the rewrite is given up by raising
    `CannotRewriteError`.
    """
    x, by = edit.node.input
    if edit.dtype(x) not in _WIDE:
        return None
    divisor = edit.value(by)
    is_power = (divisor > 1) & (divisor & (divisor - 1) == 0)
    if not is_power.any():
        return None
    # Nothing is negated here, since the most negative integer has no opposite.
    quotient = edit.add("Div", x, by)
    rest = edit.add("Sub", x, edit.add("Mul", quotient, by))
    is_low = edit.add("And", edit.add("Less", x, 0), edit.add("Greater", rest, 0))
    raised = edit.add("Add", quotient, is_power.astype(divisor.dtype))
    return edit.add("Where", is_low, raised, quotient)


def remainder(edit: Edit) -> str | None:
    """Compute a Mod of int32 or int64 as ``x - x / n * n``, with the sign that ONNX specifies.

    The HTP computes Mod in float16, which is wrong past 2,048. Returns the new result's name, or
    None for other dtypes.
    """
    x, by = edit.node.input
    if edit.dtype(x) not in _WIDE:
        return None
    # The most negative integer has no opposite, and dividing it by -1 ends a process on the CPU.
    # So the divisor's size is kept as a negative number, and 1 stands in for -1.
    size = edit.add("Min", by, edit.add("Sub", 0, by))
    rest, divisor = x, edit.add("Where", edit.add("Equal", size, -1), 1, size)
    for _ in range(2):  # Div is a little off past 2**24, and the second round corrects that
        rest = edit.add("Sub", rest, edit.add("Mul", edit.add("Div", rest, divisor), divisor))
    above = edit.add("Where", edit.add("Less", rest, 0), edit.add("Sub", rest, size), rest)
    below = edit.add("Where", edit.add("Greater", rest, 0), edit.add("Add", rest, size), rest)
    is_negative = edit.add("Less", x if edit.attributes.get("fmod") else by, 0)
    return edit.add("Where", is_negative, below, above)


def integer_sign(edit: Edit) -> str | None:
    """Replace Neg of integers by a subtraction from 0, and Sign by a clamp to -1..1.

    The HTP refuses both ops for integers. Returns the new result's name, or None unless the input
    is int32 or int64.
    """
    x = edit.input()
    if edit.dtype(x) not in _WIDE:
        return None
    if edit.node.op_type == "Neg":
        return edit.add("Sub", 0, x)
    return edit.add("Max", edit.add("Min", x, 1), -1)


def narrow_comparison(edit: Edit) -> str | None:
    """Cast the uint8 or int16 inputs of a comparison, such as Equal or Less, to int32.

    The HTP refuses to compare them directly. It also refuses to cast int8 and uint16, so those
    cannot be mended this way. Returns the new result's name, or None for other dtypes.
    """
    if edit.dtype(edit.input()) not in (np.uint8, np.int16):
        return None
    return edit.same_op(*(edit.cast(x, np.int32) for x in edit.node.input))
