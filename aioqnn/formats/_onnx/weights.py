"""Bringing a model's external weights into it."""

from collections.abc import Iterator
from pathlib import Path

from onnx import GraphProto, TensorProto

from .flow import subgraphs


def embed(tensor: TensorProto, folder: Path) -> None:
    """The onnx package's own loader refuses links, which are all that a hub's cache holds."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return
    place = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / place["location"]).open("rb") as file:
        file.seek(int(place.get("offset") or 0))
        tensor.raw_data = file.read(int(place.get("length") or -1))
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for inner in subgraphs(node):
            yield from tensors_in(inner)
