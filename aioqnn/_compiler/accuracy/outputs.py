"""Works out from a model's graph how each of its outputs should be compared with the CPU's."""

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
#: Ops whose output can change by any amount after the smallest change in an input.
DISCONTINUOUS = {
    *("ArgMax", "ArgMin", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax"),
    *("Less", "LessOrEqual", "Mod", "NonMaxSuppression", "NonZero", "Round", "Shrink", "Sign"),
    *("ThresholdedRelu", "TopK"),
}

_KEEP_SHAPE = {*QUANTIZING, "Cast", "Identity"}
# Ops whose output is a selection or a mean of their input's values.
_SELECTING = {
    *(*_KEEP_SHAPE, "Flatten", "Gather", "GatherElements", "ReduceMax", "ReduceMean", "Reshape"),
    *("Resize", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def output_rules(graph: ModelGraph, stats: Mapping[str, TensorStats]) -> dict[str, OutputRule]:
    """Work out the rule for comparing each of a model's outputs with the CPU's, by name.

    A rule says whether the output is random, depends on an op such as ArgMax, holds probabilities
    or is quantized. `stats` has the shape and kind of each tensor in one run on the CPU.
    """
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
    """Find the results of ops like ArgMax, which a tiny rounding error can change completely.

    The others include comparisons, rounding, a Cast to a type that is no float, and the indices of
    a TopK. Returns the name of each result, mapped to the names of its node's float inputs. A node
    with no such input is left out. `stats`, from one run on the CPU, says which tensors are floats.
    """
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
    """Find the tensors that a Concat joined into the output `name`.

    Each can then be compared on its own scale. Returns the output's axis along which they lie, and
    each tensor's name with its length along that axis. `stats` has the tensors' shapes. With no
    such Concat, the output itself is the only entry, and the axis and the length are 0.
    """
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
    """Whether the values of the tensor `name` come from a Sigmoid or a Softmax in `graph`.

    They may have been reshaped, selected, averaged or quantized since.
    """
    while (node := graph.producer(name)) and node.op_type in _SELECTING:
        name = node.input[0]
    return node is not None and node.op_type in ("Sigmoid", "Softmax")


def _quantization(graph: ModelGraph, name: str) -> tuple[float, int]:
    """Return the quantization step and the zero point of the model's output `name`.

    An output of quantized integers has a step of 1 and its own zero point. A dequantized output has
    its scale as the step, and a zero point of 0. For any other output, both are 0.
    """
    if (zero_point := zero_point_of(graph, name)) is not None:
        return 1.0, zero_point
    node = graph.producer(name)
    if node and node.op_type == "DequantizeLinear" and node.input[1] in graph.weights:
        return float(graph.weight(node.input[1]).max(initial=0)), 0
    return 0.0, 0
