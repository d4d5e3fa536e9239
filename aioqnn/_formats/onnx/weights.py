"""Edits where an ONNX model says its weights are: inside the model, or in external files.

External files are named by their real paths. ONNX Runtime refuses a symbolic link that leaves the
model's folder, and Hugging Face's cache holds only such links.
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
    """Make a host part's ONNX model name its external weights by paths without symbolic links.

    ONNX Runtime would refuse such links. `part` is the encoded model, which was cut out of the
    model `whole`, and `files` names the weight files as `whole` does. Returns the edited part, and
    the folder that its paths start from. If `whole` has no external weights on disk, the part is
    unchanged and the folder is None.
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
    """Encode the ONNX model in `source` as one file, with any external weights copied into it."""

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
    """Encode a copy of a model that refers to its large weights instead of holding them.

    Each initializer of the main graph whose `raw_data` has more than `larger_than` bytes becomes
    external data, which points at where those bytes lie in the original file, `file_name`. So the
    copy is cheap to parse. All other tensors are copied as they are, including those in nested
    graphs and Constant nodes.
    """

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
    """Encode an ONNX model again, after `edit` has replaced each message of the kind `wanted`.

    `wanted` is "tensor" for each TensorProto, or "entry" for each key and value of a tensor's
    external data. `edit` returns the new message as pieces of bytes.
    """

    def walk(message: Message, kind: str) -> list[Piece]:
        if kind == wanted:
            return edit(message)
        pieces = message.without(_LEADS_TO[kind])
        for number, inner_kind in _LEADS_TO[kind].items():
            for inner in message.messages(number):
                pieces += field(number, *walk(inner, inner_kind))
        return pieces

    return b"".join(walk(Message(memoryview(model), (0, len(model))), "model"))
