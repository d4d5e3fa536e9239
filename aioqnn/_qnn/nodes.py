"""Creates QNN graphs, and adds tensors and nodes to them. Every call here may block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import GraphError
from .abi import CData, ffi
from .config import Config, packed
from .library import Library
from .tensors import NativeTensor, data_type_for, write_tensor

#: The type of a tensor that stands for an optional input or output left out.
NULL = 5

_SCALAR, _TENSOR = 0, 1
_STRING = 0x0608


class Operand:
    """A tensor for a QNN graph that is being built node by node.

    `tensor` is its description, and `data` is its values if it is a constant. The object keeps the
    tensor's C struct alive. Once `create` has made the tensor in QNN, `created` is true and
    ``tensor.id`` is set.
    """

    __slots__ = ("_keep", "_struct", "created", "data", "tensor")

    def __init__(self, tensor: NativeTensor, data: "np.ndarray[Any, Any] | None" = None) -> None:
        self.tensor = tensor
        self.data = data
        self.created = False
        self._struct: CData = None

    def struct(self) -> CData:
        if self._struct is None:
            struct = ffi.new("Qnn_Tensor_t *")
            self._keep = write_tensor(struct, self.tensor)
            if self.data is not None:
                self._keep.append(ffi.from_buffer(self.data))
                struct.v2.clientBuf = self._keep[-1], self.data.nbytes
            self._struct = struct
        return self._struct

    def create(self, library: Library, parent: CData, *, shared: bool = False) -> None:
        """Create the tensor in QNN, in the graph whose handle is `parent`.

        With `shared`, `parent` is a context's handle, and all of that context's graphs may use the
        tensor.
        """
        function = "tensorCreateContextTensor" if shared else "tensorCreateGraphTensor"
        doing = f'create tensor "{self.tensor.name}"'
        library.call(function, parent, self.struct(), doing=doing, error=GraphError)
        self.tensor = replace(self.tensor, id=self._struct.v2.id)
        self.created = True


Parameter = np.generic | str | Operand


class Node(NamedTuple):
    name: str
    package: str
    op_type: str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    params: dict[str, Parameter]

    def __str__(self) -> str:
        return f'node "{self.name}" ({self.op_type})'


def _write_param(struct: CData, name: str, value: Parameter, keep: list[CData]) -> None:
    keep.append(ffi.new("char[]", name.encode()))
    struct.name = keep[-1]
    if isinstance(value, Operand):
        struct.paramType, struct.tensorParam = _TENSOR, value.struct()[0]
        return
    struct.paramType, scalar = _SCALAR, struct.scalarParam
    if isinstance(value, str):
        keep.append(ffi.new("char[]", value.encode()))
        scalar.dataType, scalar.stringValue = _STRING, keep[-1]
    else:
        # Every member of the union starts at its first byte, and every target is little-endian.
        scalar.dataType = data_type_for(value.dtype)
        scalar.uint64Value = int.from_bytes(value.tobytes(), "little")


def _op_config(node: Node) -> tuple[CData, list[CData]]:
    """Convert a node to QNN's struct. Returns it, and the C objects that it needs kept alive."""
    keep = [ffi.new("char[]", one.encode()) for one in (node.name, node.package, node.op_type)]
    fields = list(keep)
    params = ffi.new("Qnn_Param_t[]", len(node.params))
    for struct, (name, value) in zip(params, node.params.items(), strict=True):
        _write_param(struct, name, value, keep)
    inputs = ffi.new("Qnn_Tensor_t[]", [operand.struct()[0] for operand in node.inputs])
    outputs = ffi.new("Qnn_Tensor_t[]", [operand.struct()[0] for operand in node.outputs])
    for array in (params, inputs, outputs):
        fields += len(array), array if len(array) else ffi.NULL
    return ffi.new("Qnn_OpConfig_t *", [1, fields]), [keep, fields]


def validate_node(library: Library, backend: CData, node: Node) -> int:
    """Ask the backend whether it can run a node, and return QNN's status, which is 0 if it can.

    The node need not be in a graph.
    """
    config, _keep = _op_config(node)
    return library.status("backendValidateOpConfig", backend, config[0])


def add_node(library: Library, graph: CData, node: Node) -> int:
    """Add a node to a QNN graph, and return QNN's status, which is 0 for success."""
    config, _keep = _op_config(node)
    return library.status("graphAddNode", graph, config[0])


def create_graph(library: Library, context: CData, name: str, configs: Sequence[Config]) -> CData:
    with packed(configs) as array:
        doing = f'create graph "{name}"'
        return library.create(
            "graphCreate", context, name.encode(), array, doing=doing, error=GraphError
        )
