"""Reads from a model's graph how each of its outputs is to be judged."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from ..._model.agreement import OutputRule
from ..graph.model import ModelGraph
from ..graph.ops import QUANTIZING, attributes
from .layers import TensorStats, zero_point_of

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


def output_rules(graph: ModelGraph, stats: Mapping[str, TensorStats]) -> dict[str, OutputRule]:
    random = graph.downstream(
        name for n in graph.nodes if n.op_type in RANDOM_OPS for name in n.output
    )
    decided = graph.downstream(decisions(graph, stats))
    rules = {}
    for name in graph.outputs:
        axis, sections = _sections(graph, name, stats)
        sizes = [size for _, size in sections]
        step, zero_point = _quantization(graph, name)
        rules[name] = OutputRule(
            "random" if name in random else "decided" if name in decided else "value",
            tuple(_is_probability(graph, one) for one, _ in sections),
            axis,
            tuple(accumulate(sizes[:-1])),
            step,
            zero_point,
        )
    return rules


def decisions(graph: ModelGraph, stats: Mapping[str, TensorStats]) -> dict[str, list[str]]:
    """The tensors that rounding can tip, each with the float tensors that it is decided from."""
    found = {}
    for node in (node for node in graph.nodes if node.op_type in DISCONTINUOUS):
        floats = [name for name in node.input if name in stats and stats[name].is_float]
        for name in node.output[1:] if node.op_type == "TopK" else node.output:
            keeps_floats = node.op_type == "Cast" and name in stats and stats[name].is_float
            if floats and not keeps_floats:
                found[name] = floats
    return found


def _sections(
    graph: ModelGraph, name: str, stats: Mapping[str, TensorStats]
) -> tuple[int, Sequence[tuple[str, int]]]:
    """The axis along which a Concat made this tensor, and its inputs with their lengths on it."""
    whole, order = (0, [(name, 0)]), list(range(len(stats[name].shape) if name in stats else 0))
    while order and (node := graph.producer(name)):
        if node.op_type == "Concat" and all(one in stats for one in node.input):
            axis = attributes(node).get("axis", 0) % len(order)
            return order.index(axis), [(one, stats[one].shape[axis]) for one in node.input]
        if node.op_type == "Transpose":
            perm = next((list(one.ints) for one in node.attribute), sorted(order, reverse=True))
            order = [perm[axis] for axis in order]
        elif node.op_type not in _KEEP_SHAPE:
            break
        name = node.input[0]
    return whole


def _is_probability(graph: ModelGraph, name: str) -> bool:
    while (node := graph.producer(name)) and node.op_type in _SELECTING:
        name = node.input[0]
    return node is not None and node.op_type in ("Sigmoid", "Softmax")


def _quantization(graph: ModelGraph, name: str) -> tuple[float, int]:
    """The step between an output's values, and its zero point if they are codes."""
    if (zero_point := zero_point_of(graph, name)) is not None:
        return 1.0, zero_point
    node = graph.producer(name)
    if node and node.op_type == "DequantizeLinear" and node.input[1] in graph.weights:
        return float(graph.weight(node.input[1]).max(initial=0)), 0
    return 0.0, 0
