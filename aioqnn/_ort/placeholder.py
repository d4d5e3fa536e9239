"""An ONNX model with the inputs and outputs of a compiled one, and nothing that can run.

ONNX Runtime's CPU cannot load a compiled model, and a session needs a native one: to describe
itself, to refuse a wrong feed in its own words, and for libraries that reach inside it.
The field numbers are those of onnx.proto.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from .._formats.onnx.reader import DTYPES, reading
from .._formats.onnx.wire import Piece, field
from .._model.source import Source
from ..errors import ModelError
from ..tensor import TensorInfo

_NUMBERS = {name: number for number, name in DTYPES.items()}
_METADATA = (2, 3, 4, 6, 14)  # the producer and its version, the domain, the text and the entries


def placeholder_for(
    source: str | bytes, inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]
) -> bytes:
    graph = [piece for info in inputs.values() for piece in field(11, *_declaration(info))]
    for at, info in enumerate(outputs.values()):
        # No values cannot be reshaped to one. The Abs hides that from shape inference.
        empty, ones, shape = (f"placeholder {at} {part}" for part in ("empty", "ones", "shape"))
        rank = len(info.shape)
        graph += _initializer(empty, info.dtype.name, 0, b"")
        graph += _initializer(ones, "int64", rank, (1).to_bytes(8, "little") * rank)
        graph += _node("Abs", [ones], shape) + _node("Reshape", [empty, shape], info.name)
        graph += field(12, *_declaration(info))
    name, metadata = _metadata(source)
    model = [*field(1, 8), *field(8, *field(2, 14)), *field(7, *field(2, name), *graph)]
    return b"".join(model) + metadata


def _metadata(given: str | bytes) -> tuple[bytes, bytes]:
    """The name of the graph, and the fields that `get_modelmeta` shows."""
    # A folder, an archive or a bare binary has none.
    with suppress(ModelError), Source.of(given).open() as view, reading(view, "") as model:
        whole = model.message
        pieces = field(5, max(whole.integer(5), 0))
        for number in _METADATA:
            for start, end in whole.spans(number):
                pieces += field(number, bytes(view[start:end]))
        return model.graph.text(2).encode() or b"main", b"".join(pieces)
    return b"main", b""


def _declaration(info: TensorInfo) -> list[Piece]:
    sizes = ([] if size is None else field(1, size) for size in info.shape)
    shape = [piece for size in sizes for piece in field(1, *size)]
    tensor = [*field(1, _NUMBERS[info.dtype.name]), *field(2, *shape)]
    return [*field(1, info.name.encode()), *field(2, *field(1, *tensor))]


def _initializer(name: str, dtype: str, size: int, data: bytes) -> list[Piece]:
    described = [*field(1, size), *field(2, _NUMBERS[dtype]), *field(8, name.encode())]
    return field(5, *described, *field(9, data))


def _node(op_type: str, inputs: Iterable[str], output: str) -> list[Piece]:
    read = [piece for name in inputs for piece in field(1, name.encode())]
    return field(1, *read, *field(2, output.encode()), *field(4, op_type.encode()))
