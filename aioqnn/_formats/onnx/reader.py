"""Reads an ONNX file's nodes, inputs, outputs and metadata, without copying its weights.

The numbers in the code are those of the fields in ONNX's onnx.proto.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..._words import DOWNLOAD_AGAIN
from ...errors import ModelError
from .wire import DamagedError, LimitError, Message, Span

MAX_NODES = 200_000

EXTERNAL = 1
_WITH_GRAPHS = ("If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling")
_REARRANGING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# Some exporters write these for every open dimension, so they do not mean that two are equal.
_NO_NAMES = ("", "?", "-1", "None")
DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}


class Value(NamedTuple):
    """The `name`, `dtype` and `shape` that an ONNX file declares for a tensor, such as an input.

    The dtype is None unless the value is declared as a tensor of numbers that NumPy can hold. An
    axis of the shape is a length, the name of an open dimension, or None if it has neither. The
    shape is None if the file does not give the rank.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None


class Node(NamedTuple):
    """One node of an ONNX graph: its name, op type, inputs and outputs, and its place in the file.

    `inputs` and `outputs` are names of tensors. `owner` is the protobuf message of the graph or
    function that holds the node. `span` has the node's start and end offsets in the file, and
    `attribute_spans` those of each attribute.

    Its attributes are parsed on demand, so that a large graph creates few objects. Many would start
    a full garbage collection, which stops every thread.
    """

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    owner: Message
    span: Span
    attribute_spans: tuple[Span, ...]

    def whole(self) -> memoryview:
        """The node's encoded bytes."""
        return self.owner.view[self.span[0] : self.span[1]]

    def reads(self) -> Iterator[str]:
        """Yield the name of each tensor that the node reads, or that its subgraphs use."""
        yield from filter(None, self.inputs)
        if self.op_type in _WITH_GRAPHS:
            for graph in (one for each in self.attribute_messages() for one in each.messages(6)):
                yield from (output.text(1) for output in graph.messages(12))
                yield from (name for node in _nodes(graph, 1) for name in node.reads())

    def attribute_messages(self) -> Iterator[Message]:
        return (Message(self.owner.view, span, self.owner) for span in self.attribute_spans)

    def attributes(self) -> dict[str, Message]:
        return {attribute.text(1): attribute for attribute in self.attribute_messages()}

    def __str__(self) -> str:
        if self.name:
            return f'{self.op_type} "{self.name}"'
        return f'{self.op_type} (unnamed, gives "{"".join(self.outputs[:1])}")'


class OnnxModel:
    """An ONNX model that is parsed from `view`, the file's bytes, without copying its weights.

    It has the main graph's `nodes`, `initializers`, `outputs` and `inputs`. An input that has an
    initializer is left out of `inputs`. `message` and `graph` are the protobuf messages of the
    model and of that graph. It refers to the memoryview, so use it only while the view is open.

    A damaged file raises `DamagedError`, and one past the reader's limits raises `LimitError`.
    """

    def __init__(self, view: memoryview) -> None:
        self.message = Message(view, (0, len(view)))
        graph = self.message.message(7)
        # The opsets follow the graph, so a file cut short between fields lacks them.
        if graph is None or not self.message.spans(8):
            raise DamagedError("it has no graph" if graph is None else "it names no opset")
        if len(graph.spans(1)) > MAX_NODES:
            raise LimitError(f"{MAX_NODES:,} nodes")
        self.graph = graph
        self.nodes = list(_nodes(graph, 1))
        self.initializers = {tensor.text(8): tensor for tensor in graph.messages(5)}
        constants = (node for node in self.nodes if node.op_type == "Constant")
        self._constants = {name: node for node in constants for name in node.outputs}
        declared = [_value(value) for value in graph.messages(11)]
        self.inputs = [value for value in declared if value.name not in self.initializers]
        self.outputs = [_value(value) for value in graph.messages(12)]
        #: From IR 4 on, a weight that is also an input is not a constant.
        self.has_default_inputs = len(declared) > len(self.inputs) and self.message.integer(1) >= 4

    def inner_values(self) -> list[Value]:
        """The graph's intermediate tensors whose types and shapes the file declares, if any."""
        return [_value(value) for value in self.graph.messages(13)]

    def not_numeric(self) -> list[Value]:
        """The inputs and outputs that are declared as anything but tensors of NumPy's numbers.

        Strings, sequences, maps and bfloat16 are examples. One with no declared type is left out.
        """
        declared = (*self.graph.messages(11), *self.graph.messages(12))
        typed = {info.text(1) for info in declared if _has_type(info)}
        sides = *self.inputs, *self.outputs
        return [value for value in sides if value.dtype is None and value.name in typed]

    def quantized_inputs(self) -> set[str]:
        """The names of the inputs that a QuantizeLinear reads, directly or after a rearranging.

        A rearranging is any run of Flatten, Identity, Reshape, Squeeze, Transpose and Unsqueeze
        nodes.
        """
        origins = {value.name: value.name for value in self.inputs}
        found = set()
        for node in self.nodes:
            if (origin := origins.get("".join(node.inputs[:1]))) is None:
                continue
            if node.op_type == "QuantizeLinear":
                found.add(origin)
            elif node.op_type in _REARRANGING:
                origins.update(dict.fromkeys(node.outputs, origin))
        return found

    def function_nodes(self) -> list[Node]:
        """The nodes of the functions that the file defines."""
        return [node for function in self.message.messages(25) for node in _nodes(function, 7)]

    def metadata(self, key: str, most: int) -> str:
        """The value of a key in the model's metadata, or "" if it is absent.

        A value of more than `most` bytes raises `LimitError`.
        """
        entries = (entry for entry in self.message.messages(14) if entry.text(1) == key)
        return next((entry.text(2, most) for entry in entries), "")

    def _held(self, name: str) -> Message | None:
        """The TensorProto of the initializer or Constant node that gives `name`, or None."""
        tensor = self.initializers.get(name)
        if tensor is None and name in self._constants:
            value = self._constants[name].attributes().get("value")
            tensor = value.message(5) if value else None
        return tensor

    def constant(self, name: str) -> np.ndarray[Any, Any] | None:
        """The value of the constant tensor `name`, such as a scale or a zero point.

        It is meant for small tensors of floats, or of integers of up to 32 bits. Returns None if
        `name` is not a constant, if NumPy lacks its type, or if its data is in another file. It
        raises `DamagedError` if the data does not match the shape.
        """
        tensor = self._held(name)
        kind = DTYPES.get(tensor.integer(2)) if tensor else None
        if tensor is None or kind is None or tensor.integer(14) == EXTERNAL:
            return None
        dtype, shape = np.dtype(kind), tensor.integers(1)
        data = tensor.data(9) or tensor.data(4)
        if not data:  # small types, and the bits of float16, are kept one to an int32
            data = np.array(tensor.integers(5), np.int64).astype(f"u{dtype.itemsize}").tobytes()
        if (
            len(shape) > 8
            or min(shape, default=1) < 1
            or math.prod(shape) * dtype.itemsize != len(data)
        ):
            raise DamagedError(f'the size of "{name}" does not match its shape')
        return np.frombuffer(data, dtype).reshape(shape)

    def weight_files(self) -> dict[str, int]:
        """Map the name of each file of external weights to the fewest bytes it must have."""
        held = _tensors((*self.nodes, *self.function_nodes()))
        files: dict[str, int] = {}
        for tensor in chain(self.initializers.values(), _sparse_parts(self.graph, 15), held):
            if tensor.integer(14) == EXTERNAL:
                entries = {entry.text(1): entry.text(2) for entry in tensor.messages(13)}
                try:
                    end = int(entries.get("offset") or 0) + int(entries.get("length") or 0)
                except ValueError:
                    raise DamagedError(f'"{tensor.text(8)}" has no valid place') from None
                name = entries.get("location", "")
                files[name] = max(files.get(name, 0), end)
        return files


@contextmanager
def reading(view: memoryview, label: str) -> Iterator[OnnxModel]:
    """Parse the ONNX file in `view`, and give the model for the length of the block.

    Parts of it are parsed only when they are used. So damage that is found at any time in the block
    becomes a `ModelError`, in which `label` names the file.
    """
    try:
        yield OnnxModel(view)
    except DamagedError as error:
        if not any(view[-16:]):
            cause = "ends in zeros, as an unfinished download leaves a file"
        else:
            cause = f"is truncated or damaged: {error}"
        raise ModelError(f"{label} starts like ONNX but {cause}. {DOWNLOAD_AGAIN}") from None
    except LimitError as error:
        raise ModelError(
            f"{label} has more than {error}, which is aioqnn's limit for an ONNX file. "
            "Split the model, or compile it with Qualcomm's tools and load the context binary."
        ) from None


def _nodes(owner: Message, number: int) -> Iterator[Node]:
    for node in owner.messages(number):
        inputs, outputs = tuple(node.texts(1)), tuple(node.texts(2))
        yield Node(
            node.text(3), node.text(4), inputs, outputs, owner, node.span, tuple(node.spans(5))
        )


def _value(info: Message) -> Value:
    kind = info.message(2)
    tensor = kind.message(1) if kind else None
    if tensor is None:
        return Value(info.text(1), None, None)
    name, shape = DTYPES.get(tensor.integer(1)), tensor.message(2)
    dims = tuple(_dimension(dim) for dim in shape.messages(1)) if shape else None
    return Value(info.text(1), np.dtype(name) if name else None, dims)


def _has_type(info: Message) -> bool:
    """Whether a ValueInfoProto declares its type. If it does not, ONNX Runtime infers the type."""
    if (kind := info.message(2)) is None:
        return False
    tensor = kind.message(1)
    return bool(tensor.integer(1) if tensor else kind.whole())


def _dimension(dim: Message) -> int | str | None:
    size = dim.integer(1, -1)
    if size >= 0:
        return size
    return None if (name := dim.text(2)) in _NO_NAMES else name


def _sparse_parts(owner: Message, number: int) -> Iterator[Message]:
    for sparse in owner.messages(number):
        yield from (*sparse.messages(1), *sparse.messages(2))


def _tensors(nodes: Iterable[Node]) -> Iterator[Message]:
    """Yield each TensorProto in the attributes of these nodes, and in their subgraphs."""
    for attribute in (attribute for node in nodes for attribute in node.attribute_messages()):
        yield from (*attribute.messages(5), *attribute.messages(10), *_sparse_parts(attribute, 22))
        for graph in (*attribute.messages(6), *attribute.messages(11)):
            yield from (*graph.messages(5), *_sparse_parts(graph, 15))
            yield from _tensors(_nodes(graph, 1))
