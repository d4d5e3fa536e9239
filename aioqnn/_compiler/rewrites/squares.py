"""Recognises a sum of squares and the scalar arithmetic after it, however a model writes them.

Every norm has such a sum: a variance, a mean square or a vector's length. Matching reads the model
as it was written, so rewriting one of these nodes does not hide the pattern from a later node.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from ..graph.ops import attributes, is_standard
from ..graph.shapes import Shape, TensorFacts

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_MOST_STEPS = 12  # between a sum and the last node that works on it


class SumOfSquares(NamedTuple):
    """Describes a tensor whose value is ``scale * max(sum + epsilon, floor) ** power + offset``.

    Here `sum` adds the squares of the tensor `x` over `axes`. If `centred` is set, the mean of `x`
    is subtracted before squaring. `nodes` are those that compute it, starting with the one that
    squares. The variance or the vector length inside a norm has this form.
    """

    x: str
    axes: tuple[int, ...]
    centred: bool
    nodes: tuple[NodeProto, ...]
    scale: float = 1
    epsilon: float = 0
    floor: float = 0
    power: float = 1
    offset: float = 0


def match_squares(tensors: TensorFacts, name: str, steps: int = _MOST_STEPS) -> SumOfSquares | None:
    """Recognise the tensor `name` as a sum of squares followed by scalar arithmetic, as in a norm.

    Returns the formula that it follows, or None if it is no such tensor. The search goes back
    through at most `steps` nodes.
    """
    node = tensors.original_producer(name)
    if not node or not is_standard(node) or not node.input or not steps:
        return None
    found = _sum(tensors, node) or _variance(tensors, node)
    if not found:
        varying = [one for one in node.input if one and not tensors.is_constant(one)]
        before = match_squares(tensors, varying[0], steps - 1) if len(varying) == 1 else None
        found = before and _after(tensors, node, varying[0], before)
    return found and found._replace(nodes=(*found.nodes, node))


def is_per_row(tensors: TensorFacts, name: str, x: str, axes: Sequence[int]) -> bool:
    """Whether the tensor `name` has the shape of the tensor `x` reduced over `axes`, with keepdims.

    Leading axes of length 1 are ignored, since they do not change how it broadcasts against `x`.
    """
    shape, whole = tensors.shape(name), tensors.shape(x)
    if shape is None or whole is None:
        return False
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(whole))
    return _without_leading_ones(shape) == _without_leading_ones(kept)


def uncentred(tensors: TensorFacts, name: str, axes: Sequence[int]) -> str | None:
    """The name of `x` if the tensor `name` is ``x - mean(x)`` over `axes`, or else None."""
    node = _producer_if(tensors, name, "Sub")
    if not node or tensors.shape(node.input[0]) != tensors.shape(name):
        return None
    x, mean = node.input[0], before_expand(tensors, node.input[1])
    return x if is_per_row(tensors, mean, x, axes) and _is_mean(tensors, mean, x, axes) else None


def before_casts(tensors: TensorFacts, name: str) -> str:
    """Follow the tensor `name` back through casts that change no value, and name their source."""
    while (node := tensors.original_producer(name)) and _keeps_values(tensors, node):
        name = node.input[0]
    return name


def _producer_if(tensors: TensorFacts, name: str, *op_types: str) -> NodeProto | None:
    """The node that computes the tensor `name` if it has one of `op_types`, and otherwise None.

    Casts that change no value are looked through.
    """
    node = tensors.original_producer(before_casts(tensors, name))
    return node if node and node.op_type in op_types and is_standard(node) else None


def before_expand(tensors: TensorFacts, name: str) -> str:
    """If an Expand computes the tensor `name`, the name of its input, and otherwise `name`."""
    node = _producer_if(tensors, name, "Expand")
    return node.input[0] if node else name


def _sum(tensors: TensorFacts, node: NodeProto) -> SumOfSquares | None:
    """Recognise `node` as a reduction that sums or averages the squares of a tensor.

    Returns a description of that sum, or None if the node is something else.
    """
    if not (axes := _reduced_axes(tensors, node)):
        return None
    x: str | None = node.input[0]
    nodes: tuple[NodeProto, ...] = ()
    if node.op_type not in ("ReduceL2", "ReduceSumSquare"):
        x = _squared_tensor(tensors, node.input[0])
        square = _producer_if(tensors, node.input[0], "Pow", "Mul")
        nodes = (square,) if square else ()
    shape, squared = tensors.shape(x or ""), tensors.shape(node.input[0])
    if not x or shape is None or squared is None or 0 in shape:
        return None
    # An exponent of a higher rank puts axes of size 1 in front.
    axes = tuple(axis for one in axes if (axis := one - len(squared) + len(shape)) >= 0)
    if not axes or tensors.kind(x) != "f":
        return None
    is_mean = node.op_type in ("ReduceMean", "GlobalAveragePool")
    scale = 1 / math.prod(shape[axis] for axis in axes) if is_mean else 1
    raw, power = uncentred(tensors, x, axes), 0.5 if node.op_type == "ReduceL2" else 1
    return SumOfSquares(raw or x, axes, raw is not None, nodes, scale, power=power)


def _variance(tensors: TensorFacts, node: NodeProto) -> SumOfSquares | None:
    """Recognise `node` as the Sub of a variance written as ``mean(x * x) - mean(x) ** 2``.

    Returns that variance described as a sum of squares, or None if the node is something else.
    """
    if node.op_type != "Sub" or not (mean := _squared_tensor(tensors, node.input[1])):
        return None
    found = match_squares(tensors, node.input[0], 3)
    if not found or found.centred or found.power != 1 or found.epsilon or found.floor:
        return None
    if not math.isclose(found.scale * _count(tensors, found.x, found.axes), 1, rel_tol=1e-6):
        return None
    shapes = (_without_leading_ones(tensors.shape(name) or ()) for name in node.input)
    if len(set(shapes)) > 1 or not _is_mean(tensors, mean, found.x, found.axes):
        return None
    square = _producer_if(tensors, node.input[1], "Pow", "Mul")
    return found._replace(centred=True, nodes=(*found.nodes, *filter(None, [square])))


def _after(
    tensors: TensorFacts, node: NodeProto, x: str, found: SumOfSquares
) -> SumOfSquares | None:
    """Describe the output of `node`, which does scalar arithmetic on a sum of squares.

    The tensor `x` is the node's one input that is not constant, and `found` is the formula of `x`.
    Returns that formula with the node's operation applied, or None if `SumOfSquares` cannot express
    the result.
    """
    op_type, is_first = node.op_type, node.input[0] == x
    if _keeps_values(tensors, node) or op_type in (*_RESHAPES, "Relu"):
        return found
    if found.offset and op_type != "Add":
        return None
    if op_type in ("Sqrt", "Reciprocal"):
        return _raised(found, 0.5 if op_type == "Sqrt" else -1)
    number = _operand(tensors, node, x)
    if number is None or not math.isfinite(number):
        return None
    if op_type == "Pow" and is_first and number in (0.5, -0.5, -1):
        return _raised(found, number)
    if op_type in ("Mul", "Div") and number > 0:
        found = _raised(found, -1) if op_type == "Div" and not is_first else found
        factor = 1 / number if op_type == "Div" and is_first else number
        return found._replace(scale=found.scale * factor)
    if number < 0 or found.power not in (1, 0.5):
        return None
    if op_type in ("Max", "Clip"):
        return found._replace(floor=max(found.floor, (number / found.scale) ** (1 / found.power)))
    if op_type == "Add" and found.power == 1:
        more = number / found.scale
        floor = found.floor and found.floor + more
        return found._replace(epsilon=found.epsilon + more, floor=floor)
    return found._replace(offset=found.offset + number) if op_type == "Add" else None


def _raised(found: SumOfSquares, power: float) -> SumOfSquares:
    return found._replace(scale=found.scale**power, power=found.power * power)


def _operand(tensors: TensorFacts, node: NodeProto, x: str) -> float | None:
    """The scalar constant that `node` combines with its input tensor `x`, or else None.

    For a Clip with no upper bound, that is its lower bound.
    """
    if node.op_type == "Clip":
        given = attributes(node)
        low, high = (
            _number(tensors, name) if name else given.get(key, default)
            for key, default, name in zip(
                ("min", "max"), (None, math.inf), [*node.input[1:], "", ""], strict=False
            )
        )
        return low if high is not None and high > 1e38 and node.input[0] == x else None
    others = [name for name in node.input if name != x]
    return _number(tensors, others[0]) if len(others) == 1 else None


def _is_mean(tensors: TensorFacts, name: str, x: str, axes: Sequence[int]) -> bool:
    """Whether the tensor `name` holds the means of the tensor `x` over `axes`, in any shape."""
    factor = 1.0
    while node := _producer_if(tensors, name, *_RESHAPES, "Div", "Mul"):
        name = node.input[0]
        if node.op_type not in _RESHAPES:
            if not (number := _number(tensors, node.input[1])):
                return False
            factor *= number if node.op_type == "Mul" else 1 / number
    node = _producer_if(tensors, name, "ReduceMean", "ReduceSum", "GlobalAveragePool")
    if not node or before_casts(tensors, node.input[0]) != before_casts(tensors, x):
        return False
    factor *= _count(tensors, x, axes) if node.op_type == "ReduceSum" else 1
    return _reduced_axes(tensors, node) == tuple(axes) and math.isclose(factor, 1, rel_tol=1e-6)


def _reduced_axes(tensors: TensorFacts, node: NodeProto) -> tuple[int, ...]:
    """The axes that a node sums or averages over. Empty for other nodes, or if unknown."""
    rank = len(tensors.shape(node.input[0]) or ())
    if node.op_type == "GlobalAveragePool":
        return tuple(range(2, rank))
    if node.op_type not in ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2") or not rank:
        return ()
    given = attributes(node)
    axes = given.get("axes")
    if any(node.input[1:]):
        if (value := tensors.value(node.input[1])) is None:
            return ()
        axes = value.ravel().tolist()
    if not axes and given.get("noop_with_empty_axes"):
        return ()
    return tuple(sorted({axis % rank for axis in axes or range(rank)}))


def _squared_tensor(tensors: TensorFacts, name: str) -> str | None:
    """The name of the tensor whose square is the tensor `name`, or None if it is no square."""
    if not (node := _producer_if(tensors, name, "Pow", "Mul")) or len(node.input) != 2:
        return None
    x, other = node.input
    if node.op_type == "Pow" and _number(tensors, other) != 2:
        return None
    if node.op_type == "Mul" and before_casts(tensors, x) != before_casts(tensors, other):
        return None
    size = _producer_if(tensors, x, "Abs")
    return str(size.input[0] if size else x)


def _keeps_values(tensors: TensorFacts, node: NodeProto) -> bool:
    if node.op_type not in ("Cast", "CastLike", "Identity") or not node.input:
        return False
    before, after = tensors.dtype(node.input[0]), tensors.dtype(node.output[0])
    if before is None or after is None:
        return False
    return before.kind == after.kind and bool(np.can_cast(before, after))


def _number(tensors: TensorFacts, name: str) -> float | None:
    value = tensors.value(name)
    return float(value.item()) if value is not None and value.size == 1 else None


def _count(tensors: TensorFacts, x: str, axes: Sequence[int]) -> int:
    return math.prod(size for axis, size in enumerate(tensors.shape(x) or ()) if axis in axes)


def _without_leading_ones(shape: Shape) -> Shape:
    return shape[next((n for n, size in enumerate(shape) if size != 1), len(shape)) :]
