"""Finds which of a model's float inputs may hold an attention mask's huge negative values.

The NPU holds -1e9 and minus infinity as the lowest value that it has. That is harmless only if
every use of the input ends in an op, such as Softmax, that treats all very low values alike.
"""

import numpy as np
from onnx import NodeProto, TensorProto

from ..._model.arrays import Array, Tensors
from ..._model.floats import FLOAT16_MAX
from ..graph.model import ModelGraph
from ..graph.ops import MOVING, QUANTIZE, SHAPE_ONLY, attributes, is_cast_to_float, names_written

#: Ops that give the same result for any value far below zero.
_IGNORING = {
    *("ArgMax", "Equal", "Exp", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"),
    *("Relu", "Sigmoid", "Softmax", "Tanh", QUANTIZE, *SHAPE_ONLY),
}
#: Ops whose result is far below zero where an operand is, or else does not depend on how far.
_PASSING_ON = {
    *("Add", "Clip", "Gather", "GatherElements", "GatherND", "LogSoftmax", "Max", "MaxPool", "Min"),
    *("Pad", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND", "Sum", "Trilu", "Where"),
    *MOVING,
}
#: For each fused attention, by domain and op type, which operand is added to its scores.
_MASK_OPERANDS = {
    ("", "Attention"): 3,
    ("ai.onnx", "Attention"): 3,
    ("com.microsoft", "Attention"): 5,
    ("com.microsoft", "MultiHeadAttention"): 5,
    ("com.microsoft", "GroupQueryAttention"): 10,
}
#: float16's lowest value still hides a score after it is multiplied by this.
_LEAST_SCALE = 0.01


def is_used_as_mask(graph: ModelGraph, name: str, run: Tensors) -> bool:
    """Whether the model `graph` uses its float input `name` only as an attention mask is used.

    That is so if the input is only moved, added and scaled on its way to ops that treat all very
    low values alike, as Softmax does. It is not so if such a value could reach an output, or any
    other op. `run` is one set of the model's inputs by name, from which the CPU computes the
    constants that depend on shapes. Raises `CpuError` if it cannot.
    """
    pending, seen = [name], {name}
    while pending:
        if (tensor := pending.pop()) in graph.outputs:
            return False
        for node in graph.consumers(tensor):
            if _ignores(graph, node, tensor, run):
                continue
            if not _passes_on(graph, node, tensor, run):
                return False
            pending += set(names_written(node)) - seen
            seen.update(node.output)
    return True


def _ignores(graph: ModelGraph, node: NodeProto, tensor: str, run: Tensors) -> bool:
    """Whether `node` gives the same result however far below zero its operand `tensor` is.

    Both belong to the model `graph`. `run` is one set of that model's inputs, by name.
    """
    if (at := _MASK_OPERANDS.get((node.domain, node.op_type))) is not None:
        return [place for place, one in enumerate(node.input) if one == tensor] == [at]
    if node.op_type == "Cast":
        return bool(attributes(node)["to"] == TensorProto.BOOL)
    if node.op_type in ("Clip", "Max"):
        others = node.input[1:2] if node.op_type == "Clip" else node.input
        bounds = [attributes(node).get("min"), *(_constant(graph, one, run) for one in others)]
        return any(one is not None and np.all(one > -FLOAT16_MAX) for one in bounds)
    return node.op_type in _IGNORING


def _passes_on(graph: ModelGraph, node: NodeProto, tensor: str, run: Tensors) -> bool:
    """Whether a very low value in the operand `tensor` stays very low in the result of `node`.

    It is also True where the node may drop that value, as a Max or a multiplication by zero does.
    Both belong to the model `graph`. `run` is one set of that model's inputs, by name.
    """
    if node.op_type == "Cast":
        return is_cast_to_float(node)
    if node.op_type not in ("Sub", "Mul", "Div"):
        return node.op_type in _PASSING_ON
    first, second = node.input
    if node.op_type == "Sub":  # a Softmax that is written out subtracts each row's largest score
        producer = graph.producer(second)
        return tensor != second or bool(producer and producer.op_type == "ReduceMax")
    other = first if tensor == second and node.op_type == "Mul" else second
    if (scale := _constant(graph, other, run)) is None:
        return node.op_type == "Mul" and _is_from_booleans(graph, other, run)
    if node.op_type == "Div":
        return bool(np.all((scale > 0) & (scale <= 1 / _LEAST_SCALE)))
    return bool(np.all((scale == 0) | (scale >= _LEAST_SCALE)))


def _is_from_booleans(graph: ModelGraph, tensor: str, run: Tensors) -> bool:
    """Whether `tensor` of the model `graph` is a cast of booleans, and so holds only 0 and 1.

    `run` is one set of the model's inputs by name, on which the CPU finds the dtype that is cast.
    """
    producer = graph.producer(tensor)
    if not producer or producer.op_type != "Cast":
        return False
    source = producer.input[0]
    return (run if source in run else graph.values([source], run))[source].dtype.kind == "b"


def _constant(graph: ModelGraph, tensor: str, run: Tensors) -> Array | None:
    """The values of `tensor` in the model `graph`, or None if they depend on its inputs' values.

    It is also None if `tensor` is the empty name of an operand that is left out. `run` is one set
    of the model's inputs by name, for a constant that is computed from their shapes.
    """
    if not tensor or tensor in graph.varying:
        return None
    return graph.weight(tensor) if tensor in graph.weights else graph.values([tensor], run)[tensor]
