"""Edits where a model keeps its external weights: in the real files, or in the model itself.

ONNX Runtime refuses a link that leaves the model's folder, and a hub's cache holds only such links.
"""

from collections.abc import Callable, Collection
from pathlib import Path

from ..._model.source import Source
from .reader import EXTERNAL, OnnxModel, reading
from .wire import Message, Piece, field

# The fields of each message in onnx.proto that can lead to a tensor, and the message in each.
_LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}


def with_real_weights(
    part: bytes, whole: Source, files: Collection[str]
) -> tuple[Source, Path | None]:
    """Return `part` as ONNX Runtime can load it, and the folder of its external weights, if any.

    `part` is a model that was cut out of `whole`, which keeps its weights in `files`.
    """
    if not (files and whole.path):
        return Source.of(part), None
    folder, paths = whole.real_files(files, "weights")

    def relocated(entry: Message) -> list[Piece]:
        if entry.text(1) != "location":
            return [entry.whole()]
        return field(1, b"location") + field(2, paths[entry.text(2)].encode())

    if any(name != real for name, real in paths.items()):
        part = _edited(part, "entry", relocated)
    return Source.of(part), folder


def with_embedded_weights(source: Source) -> bytes:
    """The model in `source`, with its external weights read into it."""

    def embedded(tensor: Message) -> list[Piece]:
        if tensor.integer(14) != EXTERNAL:
            return [tensor.whole()]
        place = {entry.text(1): entry.text(2) for entry in tensor.messages(13)}
        file, start = source.beside(place["location"], "weights"), int(place.get("offset") or 0)
        data = file.part(start, int(place.get("length") or file.size - start))
        return [*tensor.without((9, 13, 14)), *field(9, *data.chunks())]

    model = b"".join(source.chunks())
    with reading(memoryview(model), source.label) as read:
        return _edited(model, "tensor", embedded) if read.weight_files() else model


def with_weights_in_place(model: OnnxModel, file_name: str, larger_than: int) -> bytes:
    """A model without its large initializers, which become external data in its own file."""

    def referring(tensor: Message) -> list[Piece]:
        start, end = (tensor.spans(9) or [(0, 0)])[-1]
        if end - start <= larger_than:
            return [tensor.whole()]
        pieces = tensor.without((9, 13, 14)) + field(14, EXTERNAL)
        for key, value in {"location": file_name, "offset": start, "length": end - start}.items():
            pieces += field(13, *field(1, key.encode()), *field(2, str(value).encode()))
        return pieces

    graph = model.graph.without((5,))
    for tensor in model.graph.messages(5):
        graph += field(5, *referring(tensor))
    return b"".join(model.message.without((7,)) + field(7, *graph))


def _edited(model: bytes, wanted: str, edit: Callable[[Message], list[Piece]]) -> bytes:
    """A model in which each message of the `wanted` kind is replaced by what `edit` gives."""

    def walk(message: Message, kind: str) -> list[Piece]:
        if kind == wanted:
            return edit(message)
        pieces = message.without(_LEADS_TO[kind])
        for number, inner_kind in _LEADS_TO[kind].items():
            for inner in message.messages(number):
                pieces += field(number, *walk(inner, inner_kind))
        return pieces

    return b"".join(walk(Message(memoryview(model), (0, len(model))), "model"))
