"""Turning what a user gives into what the device reads, and back.

QNN checks none of this: a short buffer crashes it, and a wrong dtype gives wrong results.
"""

import math
from typing import Any

import numpy as np

from .._model.arrays import Array
from ..errors import InputError
from ..tensor import TensorInfo

_KINDS = {"b": "booleans", "i": "integers", "u": "integers", "f": "floats"}


def is_borrowable(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether the device can use an array's memory: it is contiguous, aligned and of `dtype`."""
    flags = array.flags
    return array.dtype == dtype and flags.c_contiguous and flags.aligned


def is_quantized(info: TensorInfo) -> bool:
    """Whether a tensor is stored as quantized codes, while users give and get real values."""
    return info.quantization is not None and info.dtype.kind == "f"


def is_converted(info: TensorInfo) -> bool:
    """Whether the device stores a tensor in another form than users see, such as quantized."""
    return is_quantized(info) or info.dtype != info.storage_dtype


def may_wrap(storage: np.dtype[Any], narrow: bool) -> bool:
    """Whether the backend could overflow on values that the dtype `storage` holds.

    That is so if `storage` is a 64-bit integer and `narrow` is true. `narrow` says that the backend
    computes such integers in 32 bits.
    """
    return narrow and storage.kind in "iu" and storage.itemsize == 8


def as_array(value: object, info: TensorInfo, where: str) -> Array:
    """Turn what a caller gave for an input into an array of numbers, without a copy if it is one.

    `value` may be an array, another framework's tensor or nested lists. Anything else, or an array
    with masked values, raises `InputError`. The shape and dtype are not checked against `info`,
    which describes the input. `where` is how an error names it, such as 'input "x" of detector'.
    """
    if isinstance(value, np.ndarray):
        # Only numpy.ma's arrays have a mask; naming their class would import that package.
        if np.any(getattr(value, "mask", False)):
            raise InputError(f"{where} has masked values. Choose what they are with .filled().")
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__") or hasattr(value, "__array__"):
        array = _from_framework(value, where)
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise InputError(f"{where} is not an array: {error} Give a NumPy array.") from None
        if array.dtype.kind in "iu" and info.dtype.kind == "f" and not is_quantized(info):
            array = array.astype(np.float64)  # a list such as [1, 2] may stand for floats
    if array.dtype.kind not in _KINDS:
        got = f"{type(value).__name__} of {array.dtype}" if array.ndim else type(value).__name__
        raise InputError(
            f"{where} needs {_KINDS[info.dtype.kind]} and got {got}. "
            f"Give a NumPy array of {info.dtype}."
        )
    return array


def _from_framework(value: Any, where: str) -> Array:
    reasons = []
    for protocol, convert in (("__dlpack__", np.from_dlpack), ("__array__", np.asarray)):
        try:
            if hasattr(value, protocol):
                return convert(value)
        except Exception as error:  # each framework has errors of its own
            reasons.append(str(error).rstrip(".") or type(error).__name__)
    raise InputError(
        f"{where} is a {type(value).__name__} that NumPy cannot read: {reasons[0]}. It must be on "
        "the CPU, without gradients and of a dtype that NumPy has: try .detach().cpu().float()."
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def shape_error(where: str, name: str, wanted: tuple[int, ...], got: tuple[int, ...]) -> InputError:
    """The error for an input of the wrong shape, with a NumPy expression that may mend it.

    `where` is how the error names the input, such as 'input "x" of detector'. `name` is the input's
    own name, which the expression uses as a variable.
    """
    name = name if name.isidentifier() else "array"
    hint = "A compiled model's shapes are fixed: resize or pad the array, or load with other dims=."
    batched = (1, *got) if len(got) == len(wanted) - 1 else got
    source = f"{name}[None]" if batched != got else name
    if batched == wanted:
        hint = f"It lacks the batch axis: try {source}."
    elif got == (1, *wanted):
        hint = f"It has an extra leading axis: try {name}[0]."
    elif _squeezed(got) == _squeezed(wanted):
        hint = f"It differs only in axes of size 1: try {name}.reshape({wanted})."
    elif got == (math.prod(wanted),):
        hint = f"It is flat: try {name}.reshape({wanted})."
    elif len(batched) == len(wanted) >= 3:
        last, first = len(wanted) - 1, int(len(wanted) > 3 or wanted[0] == batched[0])
        keep = range(first)
        for layout, axes in (
            ("channels-last", (*keep, last, *range(first, last))),
            ("channels-first", (*keep, *range(first + 1, last + 1), first)),
        ):
            if tuple(batched[axis] for axis in axes) == wanted:
                hint = f"It looks {layout}: try {source}.transpose{axes}."
                break
    return InputError(f"{where} needs shape {wanted} and got {got}.\n{hint}")


def to_storage(array: Array, info: TensorInfo, where: str, *, raw: bool, narrow: bool) -> Array:
    """Check an input's values, and convert them to the contiguous array that the device reads.

    `info` describes the input, and `where` is how an error names it. Real values for a quantized
    input are quantized, unless `raw` says that `array` already holds the integer codes. An array
    that needs no change is returned itself.

    It raises `InputError` for the wrong kind of values, such as floats for integers, and for values
    that the device's dtype cannot hold. Real values beyond a quantized input's range saturate
    instead, and only NaN is refused. `narrow` says that the backend computes 64-bit integers in 32
    bits, so that values that need more are refused too. The shape is not checked.
    """
    storage = info.storage_dtype
    wanted = storage if raw else info.dtype
    if _KINDS[array.dtype.kind] != _KINDS[wanted.kind]:
        raise _kind_error(array, info, wanted, where)
    if is_quantized(info) and not raw:
        return _quantize(array, info, where)
    if storage.kind in "iu":
        for limit in {wanted, storage} if wanted.kind in "iu" else {storage}:
            _check_integers(array, limit, where, narrow=narrow)
    if is_borrowable(array, storage):
        return array
    try:
        with np.errstate(over="raise"):
            return np.array(array, dtype=storage, order="C")
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise InputError(
            f"{where} holds a value of size {largest:g}, and {storage} ends at "
            f"{np.finfo(storage).max:g}. Scale or clip the values."
        ) from None


def _kind_error(array: Array, info: TensorInfo, wanted: np.dtype[Any], where: str) -> InputError:
    if is_quantized(info) and wanted.kind == "f":
        return InputError(
            f"{where} is quantized, so {array.dtype} values could be real values or stored codes. "
            f"Give real values as {wanted}, or pass raw=True for {info.storage_dtype} codes."
        )
    remedy = f"Convert them with .astype(np.{wanted}) if that is what the model expects."
    if is_quantized(info):
        remedy = "With raw=True it takes stored codes; leave that out to give real values."
    return InputError(f"{where} needs {_KINDS[wanted.kind]} and got {array.dtype}. {remedy}")


def _check_integers(array: Array, dtype: np.dtype[Any], where: str, *, narrow: bool) -> None:
    computed = np.dtype(f"{dtype.kind}4") if narrow and dtype.itemsize == 8 else dtype
    if not array.size or np.can_cast(array.dtype, computed):
        return
    limits = np.iinfo(computed)
    for value in (int(array.min()), int(array.max())):
        if not limits.min <= value <= limits.max:
            held = "is" if computed == dtype else "is computed by this backend as"
            raise InputError(
                f"{where} holds {value}, but it {held} {computed}, which runs from {limits.min} "
                f"to {limits.max}. Bring the values into that range."
            )


def _parameters(info: TensorInfo) -> tuple[Array, Array]:
    """A quantized tensor's scale and zero point, as arrays that broadcast against the tensor.

    They are float32, or float64 if float32 cannot hold every code exactly.
    """
    assert info.quantization is not None
    exact = np.float32 if info.storage_dtype.itemsize < 4 else np.float64
    shape = [1] * len(info.shape)
    if info.quantization.axis is not None:
        shape[info.quantization.axis] = -1
    scale, zero_point = info.quantization.scale, info.quantization.zero_point
    return np.array(scale, exact).reshape(shape), np.array(zero_point, exact).reshape(shape)


def has_nan(array: Array) -> bool:
    return bool(array.size) and math.isnan(array.min())


def nan_error(where: str) -> InputError:
    return InputError(
        f"{where} holds NaN, which a quantized tensor has no code for. "
        "Replace it, for example with np.nan_to_num."
    )


def check_no_nan(array: Array, where: str) -> None:
    if has_nan(array):
        raise nan_error(where)


def _quantize(array: Array, info: TensorInfo, where: str) -> Array:
    """Quantize the real values in `array` to the integer codes of the tensor `info`.

    As in ONNX, halves round to even, and values out of range saturate. NaN raises `InputError`,
    which names the tensor as `where`.
    """
    scale, zero_point = _parameters(info)
    codes = np.empty(array.shape, scale.dtype)
    with np.errstate(all="ignore"):
        np.divide(array, scale, out=codes, dtype=scale.dtype)
    check_no_nan(codes, where)
    np.rint(codes, out=codes)
    codes += zero_point
    limits = np.iinfo(info.storage_dtype)
    np.clip(codes, limits.min, limits.max, out=codes)
    return codes.astype(info.storage_dtype)


def from_storage(codes: Array, info: TensorInfo) -> Array:
    """Convert an array that the device wrote to the real values that the caller gets.

    `info` describes the tensor. One that is not quantized is only cast to the dtype that users see,
    and `codes` itself is returned if it has that dtype already.
    """
    if not is_quantized(info):
        return codes.astype(info.dtype, copy=False)
    scale, zero_point = _parameters(info)
    values = codes.astype(scale.dtype)
    values -= zero_point
    values *= scale
    return values.astype(info.dtype, copy=False)
