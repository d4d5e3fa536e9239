"""Finds and reads the weights that a model keeps in external files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from ..._model.arrays import Array
from ..._model.source import Source
from .ops import nested_graphs


def locate(model: ModelProto, source: Source) -> Path:
    """Return the folder to read a model's external weights from, and edit `model` to match it.

    `source` is the model's file. ONNX Runtime refuses a symbolic link that leaves the weights'
    folder, and Hugging Face's cache holds only such links. So each weight's location is changed to
    lead to the real file, and nothing is copied.
    """
    locations = [
        entry
        for tensor in _tensors_of(model)
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    ]
    if not locations:
        return source.path.parent if source.path else Path()
    folder, names = source.real_files({entry.value for entry in locations}, "weights")
    for entry in locations:
        entry.value = names[entry.value]
    return folder


def to_array(tensor: TensorProto, folder: Path) -> Array:
    """Read an ONNX tensor's values as an array, and leave the `TensorProto` unchanged.

    `folder` holds the file with its data, if that is external.
    """
    copy = TensorProto()
    copy.CopyFrom(tensor)  # onnx moves external data into the tensor that it reads
    return numpy_helper.to_array(copy, str(folder))


def embed(tensor: TensorProto, folder: Path) -> None:
    """Read an external tensor's data from its file in `folder`, and store it in the tensor itself.

    A tensor that already holds its data is left alone.
    """
    if tensor.data_location != TensorProto.EXTERNAL:
        return
    place = {entry.key: entry.value for entry in tensor.external_data}
    with (folder / place["location"]).open("rb") as file:
        file.seek(int(place.get("offset") or 0))
        tensor.raw_data = file.read(int(place.get("length") or -1))
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    yield from tensors_in(model.graph)
    for function in model.functions:
        yield from _held_by(function.node)


def tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    """Yield every tensor that a graph stores, including those in its nodes and nested graphs."""
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _held_by(graph.node)


def _held_by(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        for inner in nested_graphs(node):
            yield from tensors_in(inner)
