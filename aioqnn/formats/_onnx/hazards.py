"""ONNX nodes that compile for the HTP and then give wrong results with no error."""

from collections.abc import Iterable
from typing import NamedTuple

from .._model.interface import Ops
from .reader import OnnxModel

# Slice, Clip and the like take such constants too, but there the provider itself cuts them to size.
_COMPUTE_ON_CONSTANTS = {
    *("Add", "Sub", "Mul", "Div", "Min", "Max", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}


class Hazard(NamedTuple):
    node: str
    text: str


def hazards_in(model: OnnxModel) -> list[Hazard]:
    found, wide = [], model.past_int32()
    for node in model.nodes:
        if node.op_type == "Mod":
            text = "is computed in float16 on most chips, so it is wrong for values past 2,048"
            remedy = "For integers, write it as x - x / n * n"
        elif node.op_type in _COMPUTE_ON_CONSTANTS and not wide.isdisjoint(node.inputs):
            text = "has a constant that does not fit int32, in which the HTP computes int64"
            remedy = "Use a smaller one"
        else:
            continue
        found.append(Hazard(node.name, f"{node} {text}. {remedy}, or move it out of the model."))
    return found


def compiled_in(hazards: Iterable[Hazard], ops: Ops) -> list[Hazard]:
    """Without the nodes that the compiler worked out beforehand, as it does those on shapes."""
    names = {name for name, _ in ops.values()}
    return [hazard for hazard in hazards if not hazard.node or not names or hazard.node in names]
