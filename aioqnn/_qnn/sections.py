"""Applies a QNN binary section: new weights for a loaded graph, such as a LoRA adapter."""

from ..errors import ModelError
from .abi import CData, ffi
from .library import Library

_UPDATABLE = 1
_RAW = 0


def apply(
    library: Library, context: CData, graph: CData, section: bytes | memoryview, name: str
) -> None:
    """Update a loaded graph's weights from a binary `section`, such as a LoRA adapter. It blocks.

    A failure leaves the graph unchanged, and raises `ModelError`, in which `name` names the graph.
    """
    with ffi.from_buffer(section) as data:
        buffer = ffi.new("QnnContext_Buffer_t *", [1, [_RAW, [data, len(data)]]])
        arguments = context, graph, _UPDATABLE, buffer, ffi.NULL, ffi.NULL
        doing = f'apply the section to graph "{name}"'
        library.call("contextApplyBinarySection", *arguments, doing=doing, error=ModelError)
