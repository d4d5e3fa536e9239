"""Whether a part does enough on the backend to pay for its trip there."""

import math
from collections.abc import Iterable, Sequence

from onnx import NodeProto

from ..graph.weights import tensors_in
from .flow import DEQUANTIZE, QUANTIZE, Flow, Unit, gives, reads

# A call to the backend takes tens of microseconds however little it does. One core of the host
# does about this many operations in that time.
_ONE_TRIP = 100_000
# A small model is asked to run on the backend too, so its main parts go there: at most this many.
_MAIN_PARTS = 20

_MOVING = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    *(QUANTIZE, DEQUANTIZE),
}
_MULTIPLYING = ("MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def operations(flow: Flow, units: Iterable[Unit]) -> int:
    return sum(_operations(flow, flow.nodes[at]) for unit in units for at in unit)


def pays(flow: Flow, units: Sequence[Unit], in_model: int) -> bool:
    """It must do more operations than there are values to hand over and back, since the host
    could do one on each while it copies them. And it must outweigh the call, or be a main part.
    """
    inputs, outputs = flow.edges(units)
    work, handed = operations(flow, units), sum(_size(flow, name) for name in inputs + outputs)
    return bool(inputs) and work > handed and work >= min(_ONE_TRIP, in_model / _MAIN_PARTS)


def _size(flow: Flow, name: str) -> int:
    return 0 if (shape := flow.shape(name)) is None else math.prod(shape)


def _operations(flow: Flow, node: NodeProto) -> int:
    """Multiplications for convolutions and matrices, and one for each value for other ops."""
    if node.op_type in _MOVING or not node.input:
        return 0
    taken, given = _size(flow, node.input[0]), max(_size(flow, name) for name in gives(node))
    if any(attribute.HasField("g") for attribute in node.attribute):
        # The sizes inside an If or a Loop are not known, but it multiplies by each of its weights.
        weights = [flow.constants[name] for name in reads(node) if name in flow.constants]
        weights += [one for attribute in node.attribute for one in tensors_in(attribute.g)]
        return max(taken, given, sum(math.prod(one.dims) for one in weights))
    if node.op_type in ("Conv", "ConvInteger", "ConvTranspose"):
        each = math.prod((flow.shape(node.input[1]) or ())[1:])
        return each * (taken if node.op_type == "ConvTranspose" else given)
    if any(kind in node.op_type for kind in _MULTIPLYING):
        flipped = any(one.name == "transA" and one.i for one in node.attribute)
        return given * (flow.shape(node.input[0]) or (1,))[0 if flipped else -1]
    return max(taken, given)
