"""Finds the tensors that overflow or underflow float16, from their values on the CPU.

Comparing outputs is not enough. The emulator holds values up to 131,008, twice what a device does,
and the next input may be a little larger or smaller than those of the check.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..._model.arrays import Tensors
from ..._model.floats import FLOAT16_LEAST
from ..graph.cpu import CpuModel
from ..graph.model import ModelGraph, replace_items
from ..graph.ops import SHAPE_ONLY
from . import compare
from .causes import NEARLY_TOO_LARGE, Fault, fault, in_digits
from .layers import TensorStats, is_quantized

#: Half of float16's range, so that an input twice as large as the check's still fits.
LARGEST = compare.FLOAT16_MAX / 2

# Only a mask is as far from zero as these.
_MASK_BELOW, _MASK_ABOVE = -1e8, 1e30
# Ops that give the same result for any value far below zero.
_IGNORE_LOW_VALUES = {
    *("ArgMax", "Clip", "Equal", "Exp", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("Attention", "MaxPool", "ReduceMax", "Relu", "Sigmoid", "Softmax"),
}
# These may stand between a norm's Sqrt and the division by it.
_BEFORE_DIVISION = {
    *("Add", "Cast", "Clip", "Expand", "Identity", "Max", "Mul", "Reshape", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}
_SQUARING = ("Pow", "ReduceL2", "ReduceSumSquare")
_SUFFIX = "/aioqnn/"


def measure(graph: ModelGraph, runs: Sequence[Tensors]) -> list[dict[str, TensorStats]]:
    """Run a model on the CPU, and measure its inputs and the tensors computed from them.

    `runs` has a set of inputs for each run. Returns, for each run, every such tensor's least and
    largest value and its shape, by name. Sequences, the tensors inside an If or a Loop, and the
    results of nodes that no output needs are left out. Each tensor is reduced as soon as it is
    computed, so they are never all in memory. Raises `CpuError` if the CPU cannot run the model.
    """
    model = graph.model(graph.subgraph(graph.outputs), runs[0], {})
    nodes = list(model.graph.node)
    has_lists = any("Sequence" in node.op_type or "Optional" in node.op_type for node in nodes)
    unsure = ("Identity", "If", "Loop") if has_lists else ()
    not_tensors = ("Sequence", "SplitToSequence", "Optional", "ZipMap", *unsure)
    names = list(runs[0])
    ordered = [added for name in names for added in _stats_nodes(name)]
    for node in nodes:
        made = [name for name in node.output if name in graph.varying]
        made = [] if node.op_type.startswith(not_tensors) else made
        ordered += [node, *(added for name in made for added in _stats_nodes(name))]
        names += made
    replace_items(model.graph.node, ordered)
    model.graph.initializer.append(
        numpy_helper.from_array(np.array([-1], np.int64), f"{_SUFFIX}flat")
    )
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.int64), f"{_SUFFIX}none"))
    fields = ("low", "high", "shape", "type")
    outputs = (onnx.ValueInfoProto(name=name + _SUFFIX + one) for name in names for one in fields)
    model.graph.output.extend(outputs)
    cpu = CpuModel(model, graph.folder)

    def stats_of(results: Tensors, name: str) -> TensorStats:
        low, high, shape = (results[name + _SUFFIX + field] for field in fields[:3])
        empty = results.get(f"{name}{_SUFFIX}type")
        is_float = empty is not None and empty.dtype.kind == "f"
        return TensorStats(float(low), float(high), tuple(shape.tolist()), is_float)

    return [{name: stats_of(results, name) for name in names} for results in map(cpu.run, runs)]


def _stats_nodes(name: str) -> list[onnx.NodeProto]:
    """Make ONNX nodes that output the minimum, the maximum and the shape of the tensor `name`.

    They also output an empty array of its dtype, which shows what that dtype is.
    """
    ours = name + _SUFFIX
    return [
        helper.make_node("Shape", [name], [f"{ours}shape"]),
        helper.make_node("Reshape", [name, f"{_SUFFIX}flat"], [f"{ours}row"]),
        helper.make_node("Gather", [f"{ours}row", f"{_SUFFIX}none"], [f"{ours}type"]),
        helper.make_node("Cast", [f"{ours}row"], [f"{ours}real"], to=onnx.TensorProto.FLOAT),
        helper.make_node("ReduceMin", [f"{ours}real"], [f"{ours}low"], keepdims=0),
        helper.make_node("ReduceMax", [f"{ours}real"], [f"{ours}high"], keepdims=0),
    ]


def overflows(
    graph: ModelGraph,
    runs: Sequence[Mapping[str, TensorStats]],
    held: Callable[[], Collection[str]],
) -> Iterator[Fault]:
    """Yield a fault for each group of connected tensors that are too large for float16.

    Values within a factor of two of its limit count as too large, apart from an attention mask's
    huge ones. `runs` has each tensor's range, for each run on the CPU. The node that computes a
    group's first tensor is blamed, or one that reads it if it is an input of the model. Calling
    `held` gives the names of the tensors that the backend stores, which excludes those inside a
    fused op. Only those, and the model's inputs, can start a group, and only if they are not
    quantized.
    """
    sizes: dict[str, float] = {}
    for run in runs:
        for name, size in _sizes(graph, run).items():
            sizes[name] = max(size, sizes.get(name, 0))
    large = [name for name in runs[0] if sizes.get(name, 0) > LARGEST]
    large = [name for name in large if not is_quantized(graph, name)]
    kept, explained = {*graph.inputs, *(held() if large else ())}, set[str]()
    for first in large:
        if first in explained or first not in kept:
            continue
        group, pending, nodes = {first}, [first], {}
        while pending:
            for node in _adjacent_nodes(graph, pending.pop()):
                nodes[node.name] = node
                near = {
                    n for n in (*node.input, *node.output) if sizes.get(n, 0) > NEARLY_TOO_LARGE
                }
                pending += near - group
                group |= near
        explained |= group
        if nodes:
            producer = graph.producer(first)
            what = "gives a tensor that" if producer else f'takes "{first}", which'
            close = "too near to where" if sizes[first] <= compare.FLOAT16_MAX else "and"
            cause = f"{what} reaches {in_digits(sizes[first])}, {close} float16 ends at 65,504"
            blamed = producer or _adjacent_nodes(graph, first)[0]
            yield fault(blamed, "range", cause, [*nodes.values()], "scale those values down")


def _sizes(graph: ModelGraph, run: Mapping[str, TensorStats]) -> dict[str, float]:
    """The largest magnitude of each float tensor, by name, given the tensors' ranges in one `run`.

    The huge values that an attention mask puts in a tensor do not count.
    """
    masks, sizes = set[str](), {}
    for name, (low, high, _, is_float) in reversed([*run.items()]):
        if not is_float:
            continue
        consumers = [node for node in graph.consumers(name) if node.op_type not in SHAPE_ONLY]
        is_ignored = name not in graph.outputs and all(
            node.op_type in _IGNORE_LOW_VALUES or node.output[0] in masks for node in consumers
        )
        if low < -NEARLY_TOO_LARGE and (low < _MASK_BELOW or is_ignored):
            masks.add(name)
        below, above = 0.0 if name in masks else -low, 0.0 if high > _MASK_ABOVE else high
        sizes[name] = max((one for one in (below, above) if math.isfinite(one)), default=0.0)
    return sizes


def _adjacent_nodes(graph: ModelGraph, name: str) -> list[onnx.NodeProto]:
    """The node that computes the tensor `name`, and the nodes that read its values.

    A node that reads only its shape is left out.
    """
    nodes = [graph.producer(name), *graph.consumers(name)]
    return [node for node in nodes if node and node.op_type not in SHAPE_ONLY]


def underflows(graph: ModelGraph, runs: Sequence[Mapping[str, TensorStats]]) -> Iterator[Fault]:
    """Yield a fault for each Log or Sqrt whose input has values too small for float16.

    That is so if the input's least value in some run is zero, or positive and under 6.1e-05. Each
    fault lists that node, and those that compute the tiny values, to move to the host. `runs` has
    each tensor's range, for each run on the CPU. A quantized input is passed over, and so is a Sqrt
    whose result is only used as a divisor, as in a norm.
    """

    def lows(name: str) -> list[float]:
        is_real = name in runs[0] and runs[0][name].is_float and not is_quantized(graph, name)
        return [run[name].low for run in runs] if is_real else []

    def is_tiny(name: str) -> bool:
        return any(0 <= low < FLOAT16_LEAST for low in lows(name))

    for node in graph.nodes:
        magnifies = node.op_type == "Log" or (
            node.op_type == "Sqrt" and not _only_divides(graph, node.output[0])
        )
        if not magnifies or not is_tiny(node.input[0]):
            continue
        # What comes after a squaring is never negative, and so the walk back ends there.
        nodes, pending = {node.name: node}, [node.input[0]]
        while pending:
            if (producer := graph.producer(pending.pop())) and producer.name not in nodes:
                nodes[producer.name] = producer
                if not _squares(producer):
                    pending += [n for n in producer.input if is_tiny(n) and min(lows(n)) >= 0]
        least = min(low for low in lows(node.input[0]) if low >= 0)
        cause = (
            f"takes values as small as {least:.2g}, "
            f"and float16 loses those below {FLOAT16_LEAST:.2g}"
        )
        yield fault(node, "range", cause, [*nodes.values()], "add 1e-4 or more to its input")


def _squares(node: onnx.NodeProto) -> bool:
    return node.op_type in _SQUARING or (node.op_type == "Mul" and len(set(node.input)) == 1)


def _only_divides(graph: ModelGraph, name: str) -> bool:
    """Whether the tensor `name` is only ever used as a divisor, as the root in a norm is.

    It may first be reshaped, cast, clipped, or combined with constants. It is also True for a
    tensor whose values no node reads.
    """
    for node in graph.consumers(name):
        if node.op_type in _BEFORE_DIVISION and graph.varying.intersection(node.input) == {name}:
            if not _only_divides(graph, node.output[0]):
                return False
        elif node.op_type not in ("Reciprocal", *SHAPE_ONLY) and (
            node.op_type != "Div" or node.input[0] == name
        ):
            return False
    return True
