"""Converts descriptions of tensors between QNN's C structs and plain Python values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..tensor import Quantization, TensorInfo
from .abi import CData, ffi, text

APP_WRITE, APP_READ, APP_READWRITE, NATIVE, STATIC = range(5)

_UNDEFINED = 0x7FFFFFFF
_DEFINED = 1
_SCALE_OFFSET, _AXIS_SCALE_OFFSET, _BW_SCALE_OFFSET, _BW_AXIS_SCALE_OFFSET = range(4)

#: QNN's data types that NumPy can hold.
PLAIN_TYPES = {
    0x0008: "int8",
    0x0016: "int16",
    0x0032: "int32",
    0x0064: "int64",
    0x0108: "uint8",
    0x0116: "uint16",
    0x0132: "uint32",
    0x0164: "uint64",
    0x0216: "float16",
    0x0232: "float32",
    0x0264: "float64",
    0x0508: "bool",
}
FIXED_POINT_TYPES = {
    0x0308: "int8",
    0x0316: "int16",
    0x0332: "int32",
    0x0408: "uint8",
    0x0416: "uint16",
    0x0432: "uint32",
}
_OTHER_TYPES = {0x0226: "bfloat16", 0x0304: "int4", 0x0404: "uint4", 0x0608: "string"}


@dataclass(frozen=True)
class NativeTensor:
    """A tensor's description in QNN's terms, without its data.

    It has QNN's `id` and `name` for the tensor, its `shape`, and its `quantization` if it has one.
    `type` is QNN's number for its role, such as input, output or constant. `data_type` is the
    number for the type of its elements, and `data_format` for their layout in memory. `dynamic`
    says whether any of its dimensions may change between calls.
    """

    id: int
    name: str
    type: int
    data_type: int
    shape: tuple[int, ...]
    quantization: Quantization | None = None
    dynamic: bool = False
    data_format: int = 0

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        name = PLAIN_TYPES.get(self.data_type) or FIXED_POINT_TYPES.get(self.data_type)
        if name is None:
            kind = _OTHER_TYPES.get(self.data_type, f"QNN data type {self.data_type:#06x}")
            raise UnsupportedError(
                f'tensor "{self.name}" holds {kind}, which NumPy cannot. Export the model with '
                "8-, 16- or 32-bit numbers as its inputs and outputs."
            )
        return np.dtype(name)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.storage_dtype.itemsize

    def info(self) -> TensorInfo:
        storage = self.storage_dtype
        dtype = np.dtype(np.float32) if self.quantization else storage
        return TensorInfo(self.name, self.shape, dtype, storage, self.quantization)


def data_type_for(dtype: np.dtype[Any], *, quantized: bool = False) -> int | None:
    """QNN's number for the data type that matches a NumPy dtype, or None if there is none.

    With `quantized`, it is the fixed-point type that is stored as that integer dtype.
    """
    types = FIXED_POINT_TYPES if quantized else PLAIN_TYPES
    return next((number for number, name in types.items() if name == dtype.name), None)


def type_name(data_type: int) -> str | None:
    """The name of QNN's `data_type`, such as "float16" or "int4", or None if it is unknown."""
    return (PLAIN_TYPES | FIXED_POINT_TYPES | _OTHER_TYPES).get(data_type)


def _read_quantization(params: CData) -> Quantization | None:
    """Copy a tensor's quantization from QNN's struct `params`.

    Returns None if it has no scales, or if they are neither one for the tensor nor one for each
    index of an axis.
    """
    encoding = params.quantizationEncoding
    if params.encodingDefinition != _DEFINED:
        return None
    if encoding in (_SCALE_OFFSET, _BW_SCALE_OFFSET):
        one = params.bwScaleOffsetEncoding if encoding else params.scaleOffsetEncoding
        return Quantization(one.scale, -one.offset) if one.scale else None
    if encoding == _AXIS_SCALE_OFFSET:
        many = params.axisScaleOffsetEncoding
        pairs = many.scaleOffset[0 : many.numScaleOffsets] if many.scaleOffset else []
        scales, offsets = [pair.scale for pair in pairs], [pair.offset for pair in pairs]
    elif encoding == _BW_AXIS_SCALE_OFFSET:
        many = params.bwAxisScaleOffsetEncoding
        scales = list(many.scales[0 : many.numElements]) if many.scales else []
        offsets = list(many.offsets[0 : len(scales)]) if many.offsets else [0] * len(scales)
    else:
        return None  # block encodings are for weights; such a tensor is given as its codes
    if not scales:
        return None
    return Quantization(tuple(scales), tuple(-offset for offset in offsets), many.axis)


def read_tensor(struct: CData) -> NativeTensor:
    """Copy a tensor's description from a ``Qnn_Tensor_t`` of version 1 or 2 to Python values."""
    if struct.version not in (1, 2):
        raise UnsupportedError(
            f"QNN described a tensor in version {struct.version} of its format, and aioqnn reads "
            "versions 1 and 2. Upgrade aioqnn."
        )
    tensor = struct.v2
    flags = tensor.isDynamicDimensions if struct.version == 2 else None
    fixed_point = tensor.dataType in FIXED_POINT_TYPES
    return NativeTensor(
        id=tensor.id,
        name=text(tensor.name),
        type=tensor.type,
        data_type=tensor.dataType,
        shape=tuple(tensor.dimensions[0 : tensor.rank]) if tensor.rank else (),
        quantization=_read_quantization(tensor.quantizeParams) if fixed_point else None,
        dynamic=bool(flags) and any(tensor.isDynamicDimensions[0 : tensor.rank]),
        data_format=tensor.dataFormat,
    )


def read_tensors(structs: CData, count: int) -> tuple[NativeTensor, ...]:
    return tuple(read_tensor(structs[index]) for index in range(count if structs else 0))


def write_tensor(struct: CData, tensor: NativeTensor) -> list[CData]:
    """Write the description of `tensor` into a zeroed ``Qnn_Tensor_t``, leaving its data unset.

    Returns the C objects that the struct points to, which the caller must keep alive as long as it.
    """
    keep = [ffi.new("char[]", tensor.name.encode()), ffi.new("uint32_t[]", tensor.shape or 1)]
    struct.version = 1
    target = struct.v2
    target.id, target.type, target.dataType = tensor.id, tensor.type, tensor.data_type
    target.name, target.dimensions = keep
    target.rank, target.dataFormat = len(tensor.shape), tensor.data_format
    params, quantization = target.quantizeParams, tensor.quantization
    if quantization is None:
        params.encodingDefinition = params.quantizationEncoding = _UNDEFINED
        return keep
    scales, zero_points = np.ravel(quantization.scale), np.ravel(quantization.zero_point)
    pairs = list(zip(scales.tolist(), (-zero_points).tolist(), strict=True))
    params.encodingDefinition = _DEFINED
    if quantization.axis is None:
        params.quantizationEncoding, params.scaleOffsetEncoding = _SCALE_OFFSET, pairs[0]
    else:
        keep.append(ffi.new("Qnn_ScaleOffset_t[]", pairs))
        params.quantizationEncoding = _AXIS_SCALE_OFFSET
        params.axisScaleOffsetEncoding = (quantization.axis, len(pairs), keep[-1])
    return keep
