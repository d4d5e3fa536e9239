"""Matches an ONNX model's inputs and outputs to the tensors of its QNN graph."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._model.interface import GraphInterface, Ops, Port
from ..._qnn.system import GraphInfo
from ..._qnn.tensors import NativeTensor
from ..._words import quoted
from ...errors import ModelError, UnsupportedError
from ...tensor import Quantization, TensorInfo
from .reader import Value


class Link(NamedTuple):
    """Says which tensor of a QNN graph holds the data of an ONNX model's input or output.

    `native` is that tensor's name. If a Quantize or Dequantize node lies between the two,
    `quantization` has its scale and zero point.
    """

    native: str
    quantization: Quantization | None = None


def onnx_interface(
    label: str,
    graph: GraphInfo,
    inputs: Sequence[tuple[Value, Link | None]],
    outputs: Sequence[tuple[Value, Link | None]],
    ops: Ops,
) -> GraphInterface:
    """Describe a QNN `graph` with the names, order, shapes and dtypes of its ONNX model.

    `inputs` and `outputs` pair each of the model's with a link to its QNN tensor, or with None if
    it has none. That is allowed only for an input, which the graph then ignores. `ops` maps each
    QNN node to its ONNX name and op type, for profiles. The result's `name` is left empty.

    If the model and the graph do not match, this raises `ModelError`, in which `label` names the
    model.
    """
    if fixed := [value.name for value, link in outputs if link is None]:
        raise ModelError(
            f"{label} has outputs that its QNN graph does not compute, because they are constants "
            f"or inputs passed straight through: {quoted(fixed)}. Export it without them."
        )
    fed = {link.native for _, link in inputs if link}
    if starved := [tensor.name for tensor in graph.inputs if tensor.name not in fed]:
        raise _mismatch(label, f"the binary needs inputs that the model lacks: {quoted(starved)}")

    def ports(
        pairs: Sequence[tuple[Value, Link | None]], tensors: Sequence[NativeTensor]
    ) -> tuple[Port, ...]:
        by_name = {tensor.name: tensor for tensor in tensors}
        return tuple(_port(label, value, link, by_name) for value, link in pairs)

    return GraphInterface(
        "", graph.name, ports(inputs, graph.inputs), ports(outputs, graph.outputs), ops
    )


def dtype_of(label: str, value: Value) -> np.dtype[Any]:
    """The dtype of `value`, an input or output of the model that errors call `label`.

    It raises `UnsupportedError` if `value` is not a numeric tensor.
    """
    if value.dtype is None:
        raise UnsupportedError(
            f'"{value.name}" of {label} is not a tensor of a type that NumPy can hold. '
            "Export the model with plain numeric tensors as its inputs and outputs."
        )
    return value.dtype


def _port(label: str, value: Value, link: Link | None, tensors: Mapping[str, NativeTensor]) -> Port:
    """Describe an ONNX model's input or output, `value`, together with the QNN tensor behind it.

    `link` names that tensor among the graph's `tensors`, or is None if the graph does not use the
    input. If the two do not match, this raises `ModelError`, in which `label` names the model.
    """
    if link and link.native not in tensors:
        raise _mismatch(label, f'the binary has {quoted(list(tensors))} but no "{link.native}"')
    dtype = dtype_of(label, value)
    declared = value.shape or ()
    sizes = tuple(size if isinstance(size, int) else 1 for size in declared)
    if link is None:
        return Port(TensorInfo(value.name, sizes, dtype, dtype), None)
    tensor = tensors[link.native]
    # QNN has no scalars, and knows the sizes that ONNX leaves open.
    if value.shape is None or sizes != declared:
        sizes = tensor.shape
    elif math.prod(sizes) != math.prod(tensor.shape):
        raise _mismatch(label, f'"{value.name}" is {sizes}, and {tensor.shape} in the binary')
    storage, quantization = tensor.storage_dtype, link.quantization or tensor.quantization
    if (dtype.kind == "f" and not quantization) != (storage.kind == "f"):
        raise _mismatch(label, f'"{value.name}" is {dtype}, and {storage} in the binary')
    return Port(TensorInfo(value.name, sizes, dtype, storage, quantization), tensor.name)


def _mismatch(label: str, detail: str) -> ModelError:
    return ModelError(
        f"{label} does not match its context binary: {detail}. "
        "Use the binary that was made with this model, or compile the model again."
    )
