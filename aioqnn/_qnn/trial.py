"""Calls that only a child process makes: it may print, and it may crash."""

from collections.abc import Sequence

from . import handles
from .abi import CData, ffi
from .library import Library
from .system import GraphInfo
from .tensors import NativeTensor, write_tensor

_ERRORS = 1


def printing_log(library: Library) -> CData:
    """A log with no callback, so that the backend prints its errors."""
    return handles.create_log(library, ffi.NULL, _ERRORS)


def run_on_zeros(library: Library, graph: CData, info: GraphInfo) -> None:
    """Learn whether a graph crashes.

    The statuses are dropped: a sound graph may refuse zeros, and a second finalize.
    """
    keep: list[CData] = []

    def structs(tensors: Sequence[NativeTensor]) -> tuple[CData, int]:
        array = ffi.new("Qnn_Tensor_t[]", len(tensors))
        for struct, tensor in zip(array, tensors, strict=True):
            keep.extend((*write_tensor(struct, tensor), ffi.new("char[]", tensor.nbytes)))
            struct.v2.clientBuf = keep[-1], tensor.nbytes
        return array, len(tensors)

    library.status("graphFinalize", graph, ffi.NULL, ffi.NULL)
    inputs, outputs = structs(info.inputs), structs(info.outputs)
    library.status("graphExecute", graph, *inputs, *outputs, ffi.NULL, ffi.NULL)
