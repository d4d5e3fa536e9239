"""Runs QNN graphs directly, with no queue, to try them out while a model is compiled or checked.

The backend may print or crash here, so only a child process calls these functions.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import ExecutionError, QnnError
from . import handles
from .abi import CData, ffi
from .library import Library
from .system import GraphInfo
from .tensors import NativeTensor, write_tensor

_ERRORS = 1


def printing_log(library: Library) -> CData:
    """Create a log handle with no callback, so that the backend prints its errors."""
    return handles.create_log(library, ffi.NULL, _ERRORS)


def run_on_zeros(library: Library, graph: CData, info: GraphInfo) -> None:
    """Finalize a graph and run it once on zeros, to find out whether that crashes the process.

    `info` describes its inputs and outputs. QNN's errors are ignored, since a sound graph may
    refuse zeros, or a second finalize.
    """
    library.status("graphFinalize", graph, ffi.NULL, ffi.NULL)
    buffers = [
        [bytearray(tensor.nbytes) for tensor in side] for side in (info.inputs, info.outputs)
    ]
    with suppress(QnnError):
        _execute(library, graph, info, *buffers)


def run_on_arrays(
    library: Library, graph: CData, info: GraphInfo, inputs: Mapping[str, np.ndarray[Any, Any]]
) -> dict[str, np.ndarray[Any, Any]]:
    """Run the finalized QNN `graph` once on `inputs`, and return its outputs.

    `info` describes the graph's tensors. Inputs and outputs are keyed by QNN's names, and have the
    types that the device stores, so nothing is quantized or dequantized.
    """
    given = [
        np.require(inputs[one.name], one.storage_dtype, "C").reshape(one.shape)
        for one in info.inputs
    ]
    outputs = {one.name: np.zeros(one.shape, one.storage_dtype) for one in info.outputs}
    _execute(library, graph, info, given, [*outputs.values()])
    return outputs


def _execute(
    library: Library, graph: CData, info: GraphInfo, inputs: Sequence[Any], outputs: Sequence[Any]
) -> None:
    keep: list[CData] = []

    def structs(tensors: Sequence[NativeTensor], buffers: Sequence[Any]) -> tuple[CData, int]:
        array = ffi.new("Qnn_Tensor_t[]", len(tensors))
        for struct, tensor, buffer in zip(array, tensors, buffers, strict=True):
            keep.extend((*write_tensor(struct, tensor), ffi.from_buffer(buffer)))
            struct.v2.clientBuf = keep[-1], tensor.nbytes
        return array, len(tensors)

    arguments = *structs(info.inputs, inputs), *structs(info.outputs, outputs), ffi.NULL, ffi.NULL
    library.call("graphExecute", graph, *arguments, doing="run it", error=ExecutionError)
