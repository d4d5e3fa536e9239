"""Limits attention masks to a range that quantized integers can hold.

A mask adds -3.4e38 or -10,000 to the scores that a Softmax should ignore. A scale that covers such
values leaves no precision for the scores themselves, and -100 masks just as well.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from ..._model.arrays import Tensors
from ..._model.floats import MINUS_INFINITY

#: The mask magnitudes to try, in order. Scores that are far apart need the larger one.
DEPTHS = 100.0, 1000.0

_HUGE = 1e4
_MASKED = ("Softmax", "LogSoftmax", "Attention")
_MAKE_SCORES = ("MatMul", "Gemm", "Conv", "Einsum", *_MASKED)


def limit_masks(graph: onnx.GraphProto, depth: float) -> bool:
    """Edit `graph` so that its attention masks can be quantized, and return whether it changed.

    The masks are the float initializers that feed a Softmax, LogSoftmax or Attention with no matrix
    product or convolution in between, except a Clip's bounds. Each that has values of 10,000 or
    more in magnitude is replaced there by a copy, in which those values are `depth` with the same
    sign. Other nodes keep the original.
    """
    constants = {one.name: one for one in graph.initializer}
    limited: dict[str, str] = {}
    for node in _before_softmax(graph):
        for at, name in enumerate(node.input):
            if name in constants and name not in limited:
                values = numpy_helper.to_array(constants[name])
                if values.dtype.kind != "f" or not (huge := np.abs(values) >= _HUGE).any():
                    continue
                # A copy is edited, since another node may need the original value.
                limited[name] = f"{name}_limited"
                values = np.where(huge, np.copysign(depth, values), values).astype(values.dtype)
                graph.initializer.append(numpy_helper.from_array(values, limited[name]))
            node.input[at] = limited.get(name, name)
    return bool(limited)


def with_limited_inputs(calls: Sequence[Tensors], depth: float) -> list[Tensors]:
    """Copy the calibration inputs `calls`, with every float below -1e30 set to `-depth`.

    Such values are taken for an attention mask's minus infinity. The quantized range then ends at
    `-depth`, and at run time more negative values saturate there.
    """
    return [
        {
            name: np.where(one < MINUS_INFINITY, one.dtype.type(-depth), one)
            if one.dtype.kind == "f"
            else one
            for name, one in call.items()
        }
        for call in calls
    ]


def _before_softmax(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield each Softmax, LogSoftmax or Attention node, and the nodes that feed it, last first.

    The walk back stops before a matrix product or convolution, such as the one that computes the
    scores. It passes through a Clip without yielding it.
    """
    wanted: set[str] = set()
    for node in reversed(graph.node):
        is_on_the_way = node.op_type not in _MAKE_SCORES and not wanted.isdisjoint(node.output)
        if is_on_the_way or node.op_type in _MASKED:
            wanted.update(node.input)
            if node.op_type != "Clip":  # a huge bound there means no bound, and must stay
                yield node
