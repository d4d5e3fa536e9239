"""Finds the Quantize and Dequantize nodes at an EPContext model's inputs and outputs.

aioqnn does those conversions itself as it copies a call's arrays, so they need no host part.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...tensor import Quantization
from .interface import Link
from .reader import Node, OnnxModel, Value
from .wire import DamagedError


class Boundary(NamedTuple):
    """An EPContext model without the Quantize and Dequantize nodes at its inputs and outputs.

    `inputs` and `outputs` pair each of the model's with a `Link`, which names the tensor on the
    inner side of those nodes, and has their scale and zero point. Where no node was taken out, the
    link names the input or output itself, with no quantization. An input that nothing reads has
    None for its link. `nodes` are the nodes that remain to be run, without Constant nodes.

    `aliases` maps each inner tensor that lies behind a Dequantize and Quantize pair to the name of
    its input or output. In Qualcomm AI Hub's models the context binary uses that name, and the
    EPContext node uses the inner one.
    """

    inputs: list[tuple[Value, Link | None]]
    outputs: list[tuple[Value, Link]]
    nodes: list[Node]
    aliases: dict[str, str]


def boundary_of(model: OnnxModel) -> Boundary:
    """Separate the Quantize and Dequantize nodes at an EPContext model's ends from its other nodes.

    Only those that lead straight to or from an EPContext node, with a constant scale and zero
    point, are taken out. The result has the inner tensor and the quantization of each input and
    output, and the nodes that remain to be run. An invalid scale or zero point raises
    `DamagedError`.
    """
    nodes = [node for node in model.nodes if node.op_type != "Constant"]
    writers = {name: node for node in nodes for name in node.outputs}
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for name in node.reads():
            readers[name].append(node)
    public = {value.name for value in model.outputs}
    given = set(public)  # a tensor may stand behind only one output
    folded: set[int] = set()
    aliases = {}

    def only_reader(name: str, op_type: str) -> Node | None:
        match readers[name]:
            case [node] if node.op_type == op_type and node.inputs[:1] == (name,) and node.outputs:
                return None if name in public else node
        return None

    def writer(name: str, op_type: str) -> Node | None:
        node = writers.get(name)
        return node if node and node.op_type == op_type and node.inputs else None

    def fold(value: Value, edge: str, *between: Node) -> Link | None:
        """Absorb the conversion nodes `between` an input or output and the tensor `edge`.

        They are Quantize and Dequantize nodes, whose work aioqnn does itself.

        Returns a link from `value`, that input or output, to `edge`, with the nodes' quantization.
        Returns None, and leaves the nodes in the model, unless they all have the same constant
        quantization.
        """
        first, *others = (_quantization(model, node, value) for node in between)
        if first is None or any(other != first for other in others):
            return None
        folded.update(map(id, between))
        if others:
            aliases[edge] = value.name
        return Link(edge, first)

    def entering(value: Value) -> Link | None:
        before = only_reader(value.name, "DequantizeLinear")
        last = only_reader(before.outputs[0] if before else value.name, "QuantizeLinear")
        edge = last.outputs[0] if last else ""
        if last and any(node.op_type == "EPContext" for node in readers[edge]):
            return fold(value, edge, *filter(None, (before, last))) or Link(value.name)
        return Link(value.name) if readers[value.name] or value.name in public else None

    def leaving(value: Value) -> Link:
        after = writer(value.name, "QuantizeLinear")
        real = after.inputs[0] if after else value.name
        first = writer(real, "DequantizeLinear")
        if not first or readers[value.name] or (after and not only_reader(real, "QuantizeLinear")):
            return Link(value.name)
        edge = first.inputs[0]
        if edge in given or edge not in writers or writers[edge].op_type != "EPContext":
            return Link(value.name)
        given.add(edge)
        return fold(value, edge, *filter(None, (first, after))) or Link(value.name)

    inputs = [(value, entering(value)) for value in model.inputs]
    outputs = [(value, leaving(value)) for value in model.outputs]
    return Boundary(inputs, outputs, [node for node in nodes if id(node) not in folded], aliases)


def _quantization(model: OnnxModel, node: Node, value: Value) -> Quantization | None:
    """Read the scale and zero point of a Quantize or Dequantize `node` of `model`.

    `value` is the model's input or output that the node converts, whose shape must match any scales
    that are given per axis. Returns None unless the scale and zero point are constants, either for
    the whole tensor or along one axis. It raises `DamagedError` if they are invalid.
    """
    _, scale_name, zero_name, *_ = *node.inputs, "", ""
    scale = model.constant(scale_name)
    zero = model.constant(zero_name) if zero_name else np.zeros((), np.uint8)
    if scale is None or zero is None or scale.ndim > 1:
        return None
    usable = scale.dtype.kind == "f" and np.all(np.isfinite(scale) & (scale > 0))
    if not usable or zero.dtype.kind not in "iu" or zero.size not in (1, scale.size):
        raise DamagedError(f"{node} has no valid scale and zero point")
    if scale.size == 1:
        return Quantization(scale.item(), zero.item())
    attribute, shape = node.attributes().get("axis"), value.shape or ()
    axis = attribute.integer(3) if attribute else 1
    if not -len(shape) <= axis < len(shape) or shape[axis] != scale.size:
        raise DamagedError(f"the scales of {node} do not match its axis")
    zeros = np.broadcast_to(zero.ravel(), scale.shape)
    return Quantization(tuple(scale.tolist()), tuple(zeros.tolist()), axis % len(shape))
