"""Runs a graph once on zeros, to learn whether it crashes. For child processes."""

from collections.abc import Sequence

from .abi import CData, ffi
from .library import Library
from .system import GraphInfo
from .tensors import NativeTensor, write_tensor


def run_on_zeros(library: Library, graph: CData, info: GraphInfo) -> None:
    """The statuses are dropped: a sound graph may refuse zeros, and a second finalize."""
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
