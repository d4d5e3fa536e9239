"""Checks the shapes, data and parameters that a user gives for a composed graph.

It converts them to QNN's tensors and parameters.
"""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._qnn.nodes import NULL, Node, Operand, Parameter
from .._qnn.packages import BUILT_IN
from .._qnn.tensors import FIXED_POINT_TYPES, PLAIN_TYPES, STATIC, NativeTensor, data_type_for
from ..errors import GraphError, UnsupportedError
from ..tensor import Quantization

Shape = int | Iterable[int]

_LARGEST = 2**32 - 1  # QNN counts a buffer's bytes in 32 bits

# Nearly all of QNN's integer parameters are unsigned. These are signed even when positive.
_SIGNED = {("Gather", "axis"), ("StridedSlice", "ranges")}
# The axis parameter of these ops refers to the output, which has one more axis than the input.
_ADD_AN_AXIS = {"ExpandDims", "OneHot", "Pack"}


def check_name(what: str, name: object) -> str:
    try:
        if isinstance(name, str) and name.encode() and "\0" not in name:
            return name
    except UnicodeEncodeError:
        pass
    raise GraphError(f"{name!r} cannot name {what}. Give non-empty text with no NUL in it.")


def _shape(what: str, shape: object) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else (shape,)
    for size in sizes:
        if size is None or isinstance(size, str) or (isinstance(size, Integral) and size == -1):
            raise UnsupportedError(
                f"{what} has a dynamic dimension in its shape {shape!r}. aioqnn refuses these: "
                "the HTP backend has none, and the CPU backend gives wrong results with them. "
                "Fix each size, and compose one graph for each shape that you need."
            )
        if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
            raise GraphError(
                f"{what} has shape {shape!r}. Each size must be a whole number from 1."
            )
    return tuple(map(int, sizes)) or (1,)  # the HTP cannot prepare a tensor of rank 0


def _data_type(what: str, dtype: DTypeLike, *, quantized: bool) -> tuple[np.dtype[Any], int]:
    try:
        known = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        known = None
    if known is not None and (number := data_type_for(known, quantized=quantized)) is not None:
        return known.newbyteorder("="), number
    names = ", ".join((FIXED_POINT_TYPES if quantized else PLAIN_TYPES).values())
    kind = "is quantized, so it stores integer codes" if quantized else "needs a type that QNN has"
    raise GraphError(f"{what} {kind}: one of {names}, not {dtype if known is None else known}.")


def _quantization(
    what: str, given: object, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Quantization:
    if not isinstance(given, Quantization):
        raise GraphError(f"{what} needs an aioqnn.Quantization as quantization, not {given!r}.")
    axis, expected = given.axis, tuple[int, ...]()
    if axis is not None:
        if not isinstance(axis, Integral) or not -len(shape) <= axis < len(shape):
            raise GraphError(f"{what} has shape {shape}, so it has no axis {axis!r} to quantize.")
        axis = int(axis) % len(shape)
        expected = (shape[axis],)
    scale, zero_point = np.asarray(given.scale), np.asarray(given.zero_point)
    if scale.shape != expected or zero_point.shape != expected:
        need = f"{expected[0]} of each, for axis {axis}" if expected else "one of each, or an axis"
        raise GraphError(
            f"{what} has {scale.size} scales and {zero_point.size} zero points. It needs {need}."
        )
    with np.errstate(over="ignore"):
        stored = scale.astype(np.float32) if scale.dtype.kind in "fiu" else np.float32(0)
    if not np.all(np.isfinite(stored) & (stored > 0)):
        raise GraphError(f"{what} has scale {given.scale}. It must be above 0 and fit float32.")
    # QNN stores minus the zero point, as an int32.
    low, high = max(np.iinfo(dtype).min, 1 - 2**31), min(np.iinfo(dtype).max, 2**31)
    if zero_point.dtype.kind not in "iu" or zero_point.min() < low or zero_point.max() > high:
        raise GraphError(
            f"{what} has zero point {given.zero_point}. "
            f"For {dtype} it must be a whole number from {low} to {high}."
        )
    return Quantization(stored.tolist(), given.zero_point, axis)


def declared(
    name: str, kind: int, shape: object, dtype: DTypeLike, quantization: Quantization | None
) -> Operand:
    """Check and describe for QNN a tensor that the user declares without data, such as an input.

    `kind` is one of QNN's tensor types, such as ``APP_WRITE`` for an input. Raises `GraphError` for
    a name, shape, dtype or quantization that QNN cannot take, and `UnsupportedError` for a dynamic
    dimension. A scalar gets the shape ``(1,)``.
    """
    what = f'tensor "{check_name("a tensor", name)}"'
    sizes = _shape(what, shape)
    storage, data_type = _data_type(what, dtype, quantized=quantization is not None)
    if (size := math.prod(sizes) * storage.itemsize) > _LARGEST:
        raise GraphError(f"{what} takes {size:,} bytes, and QNN's limit is 4 GiB. Split it.")
    if quantization is not None:
        quantization = _quantization(what, quantization, sizes, storage)
    return Operand(NativeTensor(0, name, kind, data_type, sizes, quantization))


def _array(what: str, value: object, integers: type[np.integer[Any]]) -> np.ndarray[Any, Any]:
    """Convert a constant's or a parameter's `value` to an array, of a type that QNN takes.

    Python's floats and float64 become float32. Python's integers become the type `integers`, or
    int32 if any is negative. Any other NumPy array keeps its dtype. `what` names the value in the
    `GraphError` that is raised if it does not fit.
    """
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise GraphError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind == "f" and array.dtype.itemsize > 4:
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32)
        if np.any(np.isinf(narrow) & np.isfinite(array)):
            raise GraphError(f"{what} holds a value too large for float32.")
        return narrow
    if array.dtype.kind in "iu" and not hasattr(value, "dtype"):
        target = np.int32 if array.min() < 0 else integers
        if not fits(array, target):
            raise GraphError(f"{what} holds a value that does not fit {np.dtype(target)}.")
        return array.astype(target)
    return array


def fits(array: np.ndarray[Any, Any], dtype: type[np.integer[Any]]) -> bool:
    return np.iinfo(dtype).min <= int(array.min()) and int(array.max()) <= np.iinfo(dtype).max


def constant(name: str, value: ArrayLike, quantization: Quantization | None = None) -> Operand:
    """Make a static QNN tensor called `name`, which holds a copy of `value`.

    With `quantization`, the values are the quantized integer codes. The tensor takes its shape from
    the data, so QNN cannot read past the data's end.
    """
    array = _array(f'constant "{name}"', value, np.int32)
    operand = declared(name, STATIC, array.shape, array.dtype, quantization)
    # A copy, since the caller may reuse the array before the graph is finalized.
    operand.data = np.array(array, operand.tensor.storage_dtype, order="C", ndmin=1)
    return operand


def absent(name: str) -> Operand:
    """Make a placeholder tensor for an op's optional input or output that is left out.

    QNN wants even that to have a `name` of its own.
    """
    return declared(name, NULL, 1, np.float32, None)  # the CPU backend wants a type regardless


def _as_qnn_means_it(node: Node, name: str, value: object) -> object:
    """Adapt `value`, the parameter `name` of `node`, to what QNN's built-in ops accept.

    They take neither int64 nor a negative axis. In the value that is returned, int64 has become
    Python's integers, and so has an "axis" or "axes" of any signed type. A negative axis has become
    the same axis counted from the front. Anything else is returned as it is.
    """
    is_axis = name in ("axis", "axes")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "i":
        value = value.tolist() if is_axis or value.dtype == np.int64 else value
    ranked = node.outputs if node.op_type in _ADD_AN_AXIS else node.inputs
    if not is_axis or not ranked:
        return value
    rank = len(ranked[0].tensor.shape)

    def counted(axis: object) -> object:
        return int(axis) + rank if isinstance(axis, Integral) and -rank <= int(axis) < 0 else axis

    return [*map(counted, value)] if isinstance(value, list | tuple) else counted(value)


def parameter(node: Node, name: str, value: object, tensor_name: str) -> Parameter:
    what = f'parameter "{check_name(f"a parameter of {node}", name)}" of {node}'
    if isinstance(value, str):
        return value and check_name(f"the value of {what}", value)
    if node.package == BUILT_IN:
        value = _as_qnn_means_it(node, name, value)
    array = _array(what, value, np.int32 if (node.op_type, name) in _SIGNED else np.uint32)
    if data_type_for(array.dtype) is None or not array.size:
        raise GraphError(
            f"{what} must be a number, a string or an array of numbers, not {value!r}."
        )
    return constant(tensor_name, array) if array.ndim else array.dtype.type(array)
