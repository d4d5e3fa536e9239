"""Writes the few ONNX messages that an EPContext model has, so that no `onnx` is needed.

Each function gives a message as pieces, which need not be joined: a binary is never copied.
The numbers are those of the fields in ONNX's onnx.proto.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .reader import DTYPES
from .wire import Piece, field

Pieces: TypeAlias = list[Piece]
#: An attribute's value. A list holds the pieces of some bytes, and None leaves it out.
Attribute: TypeAlias = int | str | Pieces | None

_TYPES = {name: number for number, name in DTYPES.items()}
_INT, _STRING = 2, 3


def repeated(number: int, messages: Iterable[Pieces]) -> Pieces:
    return [piece for message in messages for piece in field(number, *message)]


def _texts(number: int, *texts: str) -> Pieces:
    return repeated(number, ([text.encode()] for text in texts))


def value_info(
    name: str, dtype: np.dtype[Any] | None, shape: Sequence[int | None] | None
) -> Pieces:
    """Encode a tensor's ValueInfoProto, as pieces of bytes.

    A shape or an axis's length that is None is not declared. If `dtype` is None, only the name is
    written, and `shape` is ignored.
    """
    if dtype is None:
        return _texts(1, name)
    tensor = field(1, _TYPES[dtype.name])
    if shape is not None:
        dims = ([] if size is None else field(1, int(size)) for size in shape)
        tensor += field(2, *repeated(1, dims))
    return [*_texts(1, name), *field(2, *field(1, *tensor))]


def tensor(name: str, array: np.ndarray[Any, Any]) -> Pieces:
    dims = [piece for size in array.shape for piece in field(1, size)]
    data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return [*dims, *field(2, _TYPES[array.dtype.name]), *_texts(8, name), *field(9, data)]


def attributes(values: Mapping[str, Attribute]) -> Pieces:
    """Encode attributes by name, as pieces of bytes to append to an encoded ONNX node.

    A value is an int, a string, or a list of pieces of bytes. One that is None is left out.
    """

    def attribute(name: str, value: int | str | Pieces) -> Pieces:
        if isinstance(value, int):
            return [*_texts(1, name), *field(3, value), *field(20, _INT)]
        data = [value.encode()] if isinstance(value, str) else value
        return [*_texts(1, name), *field(4, *data), *field(20, _STRING)]

    return repeated(5, (attribute(name, one) for name, one in values.items() if one is not None))


def node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], name: str = "", domain: str = ""
) -> Pieces:
    """Encode an ONNX node as pieces of bytes. Append the result of `attributes` to give it some."""
    names = *_texts(3, name), *_texts(4, op_type), *_texts(7, domain)
    return [*_texts(1, *inputs), *_texts(2, *outputs), *names]


def graph(
    name: str,
    *,
    nodes: Iterable[Pieces],
    constants: Iterable[Pieces],
    inputs: Iterable[Pieces],
    outputs: Iterable[Pieces],
    inner: Iterable[Pieces],
) -> Pieces:
    fields = {1: nodes, 5: constants, 11: inputs, 12: outputs, 13: inner}
    return [*_texts(2, name), *(p for at, each in fields.items() for p in repeated(at, each))]


def model(its_graph: Pieces, ir_version: int, opsets: Mapping[str, int]) -> Pieces:
    """Encode an ONNX model as pieces of bytes, around the graph that is encoded in `its_graph`.

    `opsets` maps each domain to its version. Append the result of `metadata` to add metadata.
    """
    imports = repeated(8, ([*_texts(1, name), *field(2, one)] for name, one in opsets.items()))
    return [*field(1, ir_version), *_texts(2, "aioqnn"), *field(7, *its_graph), *imports]


def metadata(entries: Mapping[str, str]) -> Pieces:
    """Encode entries of metadata, as pieces of bytes to append to an encoded ONNX model."""
    return repeated(14, ([*_texts(1, key), *_texts(2, text)] for key, text in entries.items()))
