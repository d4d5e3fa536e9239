"""A graph as its user sees it, and how that maps onto what QNN holds."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..._qnn.system import BinaryInfo, GraphInfo
from ..._qnn.tensors import NativeTensor
from ..._words import quoted
from ...errors import ModelError, UnsupportedError
from ...tensor import Quantization, TensorInfo

if TYPE_CHECKING:
    from .._onnx.reader import Value

#: For each QNN node, as profiles name it: the name that people know it by, and its op type.
Ops: TypeAlias = Mapping[str, tuple[str, str | None]]

_GENERATED = "QNNExecutionProvider_"


class Port(NamedTuple):
    """An input or output. ``native`` is QNN's name for it, or None if the graph ignores it."""

    info: TensorInfo
    native: str | None
    refuses_nan: bool = False  # it is given as floats, which the graph itself quantizes


class GraphInterface(NamedTuple):
    name: str
    native_name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ops: Ops


class Link(NamedTuple):
    """The QNN tensor behind an ONNX input or output, and the Quantize or Dequantize between."""

    native: str
    quantization: Quantization | None = None


def native_interfaces(info: BinaryInfo, ops: Mapping[str, Ops]) -> tuple[GraphInterface, ...]:
    """The graphs as the binary describes them."""
    return tuple(
        GraphInterface(
            graph.name,
            graph.name,
            tuple(Port(tensor.info(), tensor.name) for tensor in graph.inputs),
            tuple(Port(tensor.info(), tensor.name) for tensor in graph.outputs),
            ops.get(graph.name, {}),
        )
        for graph in info.graphs
    )


def named(graphs: Sequence[GraphInterface], name: str) -> tuple[GraphInterface, ...]:
    """Call a lone graph after its model if its own name is none, or ONNX Runtime's path hash."""
    if len(graphs) == 1 and (not graphs[0].name or graphs[0].name.startswith(_GENERATED)):
        return (graphs[0]._replace(name=name),)
    return tuple(graphs)


def refusing_nan(graph: GraphInterface, names: Collection[str]) -> GraphInterface:
    inputs = (port._replace(refuses_nan=port.info.name in names) for port in graph.inputs)
    return graph._replace(inputs=tuple(inputs))


def onnx_interface(
    label: str,
    graph: GraphInfo,
    inputs: Sequence[tuple["Value", Link | None]],
    outputs: Sequence[tuple["Value", Link | None]],
    ops: Ops,
) -> GraphInterface:
    """The graph with an ONNX model's names, order, shapes and dtypes."""
    if fixed := [value.name for value, link in outputs if link is None]:
        raise ModelError(
            f"{label} has outputs that its QNN graph does not compute, because they are constants "
            f"or inputs passed straight through: {quoted(fixed)}. Export it without them."
        )
    fed = {link.native for _, link in inputs if link}
    if starved := [tensor.name for tensor in graph.inputs if tensor.name not in fed]:
        raise _mismatch(label, f"the binary needs inputs that the model lacks: {quoted(starved)}")

    def ports(
        pairs: Sequence[tuple["Value", Link | None]], tensors: Sequence[NativeTensor]
    ) -> tuple[Port, ...]:
        by_name = {tensor.name: tensor for tensor in tensors}
        return tuple(_port(label, value, link, by_name) for value, link in pairs)

    return GraphInterface(
        "", graph.name, ports(inputs, graph.inputs), ports(outputs, graph.outputs), ops
    )


def _port(
    label: str, value: "Value", link: Link | None, tensors: Mapping[str, NativeTensor]
) -> Port:
    if value.dtype is None:
        raise UnsupportedError(
            f'"{value.name}" of {label} is not a tensor of a type that NumPy can hold. '
            "Export the model with plain numeric tensors as its inputs and outputs."
        )
    declared = value.shape or ()
    sizes = tuple(size if isinstance(size, int) else 1 for size in declared)
    if link is None:
        return Port(TensorInfo(value.name, sizes, value.dtype, value.dtype), None)
    if (tensor := tensors.get(link.native)) is None:
        raise _mismatch(label, f'the binary has {quoted(list(tensors))} but no "{link.native}"')
    # QNN has no scalars, and knows the sizes that ONNX leaves open.
    if value.shape is None or sizes != declared:
        sizes = tensor.shape
    elif math.prod(sizes) != math.prod(tensor.shape):
        raise _mismatch(label, f'"{value.name}" is {sizes}, and {tensor.shape} in the binary')
    storage, quantization = tensor.storage_dtype, link.quantization or tensor.quantization
    if (value.dtype.kind == "f" and not quantization) != (storage.kind == "f"):
        raise _mismatch(label, f'"{value.name}" is {value.dtype}, and {storage} in the binary')
    return Port(TensorInfo(value.name, sizes, value.dtype, storage, quantization), tensor.name)


def _mismatch(label: str, detail: str) -> ModelError:
    return ModelError(
        f"{label} does not match its context binary: {detail}. "
        "Use the binary that was made with this model, or compile the model again."
    )
