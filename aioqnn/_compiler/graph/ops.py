"""Facts about one ONNX node: its attributes, the tensors that it reads, and its work."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

QUANTIZE, DEQUANTIZE = QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
#: Ops that read only the shape of their input, and none of its values.
SHAPE_ONLY = ("Shape", "Size")
#: Ops that only move values, so that an index is still an index after them.
MOVING = {
    *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
#: An op whose type starts with one of these may give random results.
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
#: A node that a rewrite added has this as its doc string, followed by the replaced node's op type.
REWRITTEN_FROM = "aioqnn rewrote this from "

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
_RECURRENT = ("LSTM", "GRU", "RNN")
_MATRIX_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Attention", *_RECURRENT)


def attributes(node: NodeProto) -> dict[str, Any]:
    """The node's attributes by name, with text as `str` and tensors as arrays."""
    found = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    for name, value in found.items():
        if isinstance(value, bytes):
            found[name] = value.decode(errors="replace")
        elif isinstance(value, TensorProto):
            found[name] = numpy_helper.to_array(value)
    return found


def is_standard(node: NodeProto) -> bool:
    """Whether ONNX itself defines the node's op, rather than a vendor."""
    return node.domain in ("", "ai.onnx")


def is_cast_to_float(node: NodeProto) -> bool:
    """Whether the node is a Cast to a float type of 16 bits or more."""
    return node.op_type == "Cast" and attributes(node)["to"] in _FLOATS


def users_op_type(node: NodeProto) -> str:
    """The op type to show the user for a node.

    For a node that a rewrite added, it is the op type of the node that was replaced.
    """
    is_rewritten = node.doc_string.startswith(REWRITTEN_FROM)
    return str(node.doc_string.removeprefix(REWRITTEN_FROM) if is_rewritten else node.op_type)


def nested_graphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs inside a control-flow node, such as the branches of an If."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def names_read(node: NodeProto) -> list[str]:
    """The tensors that a node reads: its inputs, and those that its nested graphs capture."""
    names = dict.fromkeys(node.input)
    for graph in nested_graphs(node):
        own = {one.name for one in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in names_read(inner)]
        used += [one.name for one in graph.output]
        names.update((name, None) for name in used if name not in own)
    return [name for name in names if name]


def names_written(node: NodeProto) -> list[str]:
    """The node's outputs, without the optional ones that are left out."""
    return [name for name in node.output if name]


def is_product(node: NodeProto) -> bool:
    """Whether the node is a convolution, a matrix product, an attention or a recurrent op.

    These do most of a model's work.
    """
    is_convolution = node.op_type in ("Conv", "ConvInteger", "ConvTranspose")
    return len(node.input) > 1 and (
        is_convolution or any(kind in node.op_type for kind in _MATRIX_PRODUCTS)
    )


def multiplications(node: NodeProto, shape: Callable[[str], Sequence[int]], size: int) -> int:
    """Count the multiplications in one run of a convolution, a matrix product or a recurrent node.

    `size` is the number of values in the node's output. `shape` returns the shape of a tensor,
    given its name. For a recurrent node, the count is an estimate.
    """
    first, second = shape(node.input[0]), shape(node.input[1])
    if node.op_type.startswith("Conv"):
        positions = math.prod(first) if node.op_type == "ConvTranspose" else size
        return positions * math.prod(second[1:])
    if node.op_type in _RECURRENT:  # the hidden state costs about as much again as the input
        return math.prod(first[:-1]) * math.prod(second) * 2
    return size * (first or (1,))[0 if attributes(node).get("transA") else -1]
