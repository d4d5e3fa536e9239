"""Points a model's external weights at the real files, where their paths pass through links.

ONNX Runtime refuses a link that leaves the model's folder, and a hub's cache holds only such links.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from ..._model.source import Source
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
    "entry": {},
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
    if any(name != real for name, real in paths.items()):
        part = b"".join(_relocated(Message(memoryview(part), (0, len(part))), "model", paths))
    return Source.of(part), folder


def _relocated(message: Message, kind: str, paths: Mapping[str, str]) -> list[Piece]:
    if kind == "entry" and message.text(1) == "location":
        return field(1, b"location") + field(2, paths[message.text(2)].encode())
    pieces = message.without(_LEADS_TO[kind])
    for number, inner_kind in _LEADS_TO[kind].items():
        for inner in message.messages(number):
            pieces += field(number, *_relocated(inner, inner_kind, paths))
    return pieces
