"""Finds hazards: nodes that no rewrite mends, and that are wrong only on rare values."""

import math
from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, NodeProto

from ..graph.ops import is_standard, names_read
from ..graph.shapes import TensorFacts
from . import ON_THE_HOST, Hazard
from .formulas import MOST_TERMS
from .indexing import INDEXED, has_unchecked_indices
from .norm_hazards import norm_and_power_hazards
from .precision_hazards import angles_from_integers, comparisons_with_infinity, large_offsets

# Slice, Clip and the like take such constants too, but there the provider itself cuts them to size.
_COMPUTE_ON_CONSTANTS = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
_REARRANGE = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def remaining_hazards(graph: GraphProto, tensors: TensorFacts) -> Iterator[Hazard]:
    """Yield every hazard in a graph, after the rewrites have been applied.

    `tensors` has what is known of each tensor, and must already have learned the graph's nodes.
    """
    yield from angles_from_integers(graph, tensors)
    yield from comparisons_with_infinity(graph, tensors)
    yield from large_offsets(graph, tensors)
    running = [node for node in graph.node if _runs_on_the_backend(node, tensors)]
    yield from norm_and_power_hazards(running, tensors)
    for node in running:
        if node.op_type in _COMPUTE_ON_CONSTANTS and any(_is_wide(tensors, x) for x in node.input):
            cause = "has a constant that does not fit int32, in which the HTP computes int64"
            remedy = f"Use a smaller one, or {ON_THE_HOST}."
            yield Hazard(node.name, cause, remedy, _wide_result_users(graph, node, tensors))
        elif found := _hazard(node, tensors):
            before = _rearranging(tensors, node.input[0])[1] if "Softmax" in node.op_type else ()
            yield Hazard(node.name, *found, before)


def _runs_on_the_backend(node: NodeProto, tensors: TensorFacts) -> bool:
    """Whether the backend would run a node.

    It would if the op is one of ONNX's own, and its outputs have fixed shapes and are not
    constants.
    """
    sized = all(tensors.shape(name) is not None for name in node.output if name)
    return sized and is_standard(node) and not all(map(tensors.is_constant, node.output))


def _wide_result_users(graph: GraphProto, node: NodeProto, tensors: TensorFacts) -> tuple[str, ...]:
    """Name the later nodes that must move to the host with `node`, whose constant overflows int32.

    They are the nodes that its results flow into, directly or not, since those results may not fit
    int32 either. The flow ends at a boolean result, and at a Gather that takes them as indices.
    There are none if the constant cannot make the result large, as in a Min with a huge bound.
    """
    values = [value for name in node.input if (value := tensors.value(name)) is not None]
    is_bound = (node.op_type == "Min" and all((one >= -(2**31)).all() for one in values)) or (
        node.op_type == "Max" and all((one < 2**31).all() for one in values)
    )
    if is_bound or (node.op_type == "Div" and not _is_wide(tensors, node.input[0])):
        return ()
    wide, takers = {name for name in node.output if tensors.kind(name) != "b"}, []
    for later in graph.node:
        if wide.isdisjoint(names_read(later)) or all(map(tensors.is_constant, later.output)):
            continue
        takers.append(later.name)
        if not later.op_type.startswith("Gather") or later.input[0] in wide:
            wide.update(name for name in later.output if tensors.kind(name) != "b")
    return tuple(takers)


def _hazard(node: NodeProto, tensors: TensorFacts) -> tuple[str, str] | None:
    """The cause and the remedy to tell the user if `node` is a hazard by itself, or else None.

    It goes by the node's op type and by what `tensors` knows of its inputs. A Tan is such a hazard,
    and so is a Mod that the HTP computes in float16.
    """
    dtype = tensors.dtype(node.output[0])
    if node.op_type == "Mod" and dtype is not None and dtype.itemsize > 1 and dtype != np.float16:
        cause = "is computed in float16 on most chips, so it is wrong for values past 2,048"
        return cause, f"For integers, write it as x - x / n * n, or {ON_THE_HOST}."
    if node.op_type == "TopK" and not tensors.read.isdisjoint(node.output[1:]):
        cause = "gives the indices of equal values from last to first, and ONNX from first to last"
        return cause, f"If their order matters, {ON_THE_HOST}."
    if node.op_type in INDEXED and has_unchecked_indices(node, tensors):
        cause = "skips an index that is negative or out of range, with no error"
        return cause, f"Give none such, or {ON_THE_HOST}."
    if node.op_type == "ReduceLogSumExp" and _terms(node, tensors) > MOST_TERMS:
        cause = "sums so many values that float16 overflows if most are near the largest"
        return cause, f"Reduce it in two stages, or {ON_THE_HOST}."
    if node.op_type == "Tan":  # the check would take a sample near a pole for an unstable model
        cause = "is several percent off near its poles in float16"
        return cause, f"Keep its inputs away from them, or {ON_THE_HOST}."
    # A Softmax depends only on differences, so real inputs may be large where samples are not.
    if node.op_type in ("Softmax", "LogSoftmax") and _is_wide_input(tensors, node.input[0]):
        cause = "takes an input rounded to float16, which is over 1% off once its values pass 32"
        return cause, f"Subtract their largest before the call, or {ON_THE_HOST}."
    if node.op_type == "IsNaN" and not _is_softmax(tensors, node.input[0]):
        cause = "is also true of infinity, which the HTP does not tell from NaN"
        return cause, f"Look for NaN before the call, or {ON_THE_HOST}."
    return None


def _terms(node: NodeProto, tensors: TensorFacts) -> int:
    """How many input values go into each result of a reduction."""
    taken, given = (math.prod(tensors.shape(x) or ()) for x in (node.input[0], node.output[0]))
    return taken // max(given, 1)


def _is_wide(tensors: TensorFacts, name: str) -> bool:
    """Whether a tensor is an int64 constant that does not fit int32."""
    value = tensors.value(name) if tensors.dtype(name) == np.int64 else None
    return value is not None and bool((value != value.astype(np.int32)).any())


def _is_wide_input(tensors: TensorFacts, name: str) -> bool:
    """Whether the tensor `name` is a float32 or float64 input of the model.

    Such an input that was only reshaped or transposed counts too.
    """
    name, _ = _rearranging(tensors, name)
    return tensors.producer(name) is None and tensors.dtype(name) in (np.float32, np.float64)


def _rearranging(tensors: TensorFacts, name: str) -> tuple[str, tuple[str, ...]]:
    """Follow the tensor `name` back through reshapes and transposes.

    Returns the name of the tensor that they start from, and the names of those nodes.
    """
    nodes = []
    while (node := tensors.producer(name)) and node.op_type in _REARRANGE:
        nodes.append(node.name)
        name = node.input[0]
    return name, tuple(nodes)


def _is_softmax(tensors: TensorFacts, name: str) -> bool:
    """Whether the tensor `name` comes from a Softmax, perhaps through casts or quantization.

    PyTorch's attention applies IsNaN there. The HTP's IsNaN is also true of infinity, but a Softmax
    is never infinite, so that one is no hazard.
    """
    between = ("Cast", "QuantizeLinear", "DequantizeLinear")
    while (node := tensors.producer(name)) and node.op_type in between:
        name = node.input[0]
    return node is not None and node.op_type == "Softmax"
