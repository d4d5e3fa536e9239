"""Reads from a model's graph how each of its outputs is to be judged."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import onnx

from ..._model.agreement import OutputRule
from ..graph.anatomy import QUANTIZING, Anatomy, Extent

RANDOM_OPS = {
    *("Bernoulli", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
#: The least change of an input can change their output by any amount.
DISCONTINUOUS = {
    *("ArgMax", "ArgMin", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax"),
    *("Less", "LessOrEqual", "Mod", "NonMaxSuppression", "NonZero", "Round", "Shrink", "Sign"),
    *("ThresholdedRelu", "TopK"),
}

_KEEP_SHAPE = {*QUANTIZING, "Cast", "Identity"}
# What these give is some of what they take, or its mean.
_SELECTING = {
    *(*_KEEP_SHAPE, "Flatten", "Gather", "GatherElements", "ReduceMax", "ReduceMean", "Reshape"),
    *("Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def output_rules(anatomy: Anatomy, extents: Mapping[str, Extent]) -> dict[str, OutputRule]:
    random = _downstream(
        anatomy, (name for n in anatomy.nodes if n.op_type in RANDOM_OPS for name in n.output)
    )
    decided = _downstream(anatomy, decisions(anatomy, extents))
    rules = {}
    for name in anatomy.outputs:
        axis, sections = _sections(anatomy, name, extents)
        sizes = [size for _, size in sections]
        step, zero_point = _quantization(anatomy, name)
        rules[name] = OutputRule(
            "random" if name in random else "decided" if name in decided else "value",
            tuple(_is_probability(anatomy, one) for one, _ in sections),
            axis,
            tuple(accumulate(sizes[:-1])),
            step,
            zero_point,
        )
    return rules


def decisions(anatomy: Anatomy, extents: Mapping[str, Extent]) -> dict[str, list[str]]:
    """The tensors that rounding can tip, each with the float tensors that it is decided from."""
    found = {}
    for node in (node for node in anatomy.nodes if node.op_type in DISCONTINUOUS):
        floats = [name for name in node.input if name in extents and extents[name].is_float]
        for name in node.output[1:] if node.op_type == "TopK" else node.output:
            keeps_floats = node.op_type == "Cast" and name in extents and extents[name].is_float
            if floats and not keeps_floats:
                found[name] = floats
    return found


def _downstream(anatomy: Anatomy, tensors: Iterable[str]) -> set[str]:
    found = set(pending := list(tensors))
    while pending:
        made = {name for node in anatomy.readers(pending.pop()) for name in node.output if name}
        pending += made - found
        found |= made
    return found


def _sections(
    anatomy: Anatomy, name: str, extents: Mapping[str, Extent]
) -> tuple[int, Sequence[tuple[str, int]]]:
    """The axis along which a Concat made this tensor, and its inputs with their lengths on it."""
    whole, order = (0, [(name, 0)]), list(range(len(extents[name].shape) if name in extents else 0))
    while order and (node := anatomy.writer(name)):
        if node.op_type == "Concat" and all(one in extents for one in node.input):
            axis = _attribute(node, "axis", 0) % len(order)
            return order.index(axis), [(one, extents[one].shape[axis]) for one in node.input]
        if node.op_type == "Transpose":
            perm = next((list(one.ints) for one in node.attribute), sorted(order, reverse=True))
            order = [perm[axis] for axis in order]
        elif node.op_type not in _KEEP_SHAPE:
            break
        name = node.input[0]
    return whole


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((int(one.i) for one in node.attribute if one.name == name), default)


def _is_probability(anatomy: Anatomy, name: str) -> bool:
    while (node := anatomy.writer(name)) and node.op_type in _SELECTING:
        name = node.input[0]
    return node is not None and node.op_type in ("Sigmoid", "Softmax")


def _quantization(anatomy: Anatomy, name: str) -> tuple[float, int]:
    """The step between an output's values, and its zero point if they are codes."""
    if (zero_point := anatomy.zero_point(name)) is not None:
        return 1.0, zero_point
    node = anatomy.writer(name)
    if node and node.op_type == "DequantizeLinear" and node.input[1] in anatomy.weights:
        return float(anatomy.weight(node.input[1]).max(initial=0)), 0
    return 0.0, 0
