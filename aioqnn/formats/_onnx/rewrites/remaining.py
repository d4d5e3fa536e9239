"""Finds the nodes that no rewrite mended, and that only rare values show to be wrong."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx

from . import Hazard
from .editor import CannotRewriteError, Edit, known
from .formulas import MOST_TERMS
from .indexing import INDEXED, has_unchecked_indices
from .norms import spelt_out_rms_norm
from .tensors import Tensors, is_standard

# Slice, Clip and the like take such constants too, but there the provider itself cuts them to size.
_COMPUTE_ON_CONSTANTS = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
_REARRANGE = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ON_THE_HOST = 'let it run on the host with fallback="cpu"'


def remaining_hazards(graph: onnx.GraphProto, tensors: Tensors) -> Iterator[Hazard]:
    for node in graph.node:
        # A node whose shapes depend on the data does not run on the backend.
        sized = all(tensors.shape(name) is not None for name in node.output if name)
        runs = sized and is_standard(node) and not all(map(tensors.is_fixed, node.output))
        if runs and (found := _hazard(node, tensors)):
            yield Hazard(node.name, node.op_type, *found)
        elif runs and (square := _square_in_rms_norm(node, tensors)):
            cause = "squares in float16 for an RMSNorm, which any value past 255 overflows"
            remedy = "Leave out rewrite=False, and the RMSNorm becomes one op that does not."
            yield Hazard(square.name, square.op_type, cause, remedy, host_mends=False)


def _square_in_rms_norm(node: onnx.NodeProto, tensors: Tensors) -> onnx.NodeProto | None:
    if node.op_type in ("Div", "Mul") and tensors.dtype(node.output[0]) in (np.float16, np.float32):
        with suppress(CannotRewriteError, IndexError, ValueError):
            return known(spelt_out_rms_norm(Edit(node, tensors, iter(())))).square
    return None


def _hazard(node: onnx.NodeProto, tensors: Tensors) -> tuple[str, str, bool] | None:
    """Its cause, its remedy, and whether the host mends it."""
    if node.op_type in _COMPUTE_ON_CONSTANTS and any(_is_wide(tensors, x) for x in node.input):
        cause = "has a constant that does not fit int32, in which the HTP computes int64"
        # The host would hand as large a result back to the NPU, unless it only compares or bounds.
        mends = node.op_type not in ("Add", "Sub", "Mul", "Where")
        return (
            cause,
            f"Use a smaller one, or {_ON_THE_HOST}." if mends else "Use a smaller one.",
            mends,
        )
    if node.op_type == "Mod" and (dtype := tensors.dtype(node.output[0])) and dtype.itemsize > 1:
        cause = "is computed in float16 on most chips, so it is wrong for values past 2,048"
        return cause, f"For integers, write it as x - x / n * n, or {_ON_THE_HOST}.", True
    if node.op_type == "TopK" and not tensors.read.isdisjoint(node.output[1:]):
        cause = "gives the indices of equal values from last to first, and ONNX from first to last"
        return cause, f"If their order matters, {_ON_THE_HOST}.", True
    if node.op_type in INDEXED and has_unchecked_indices(node, tensors):
        cause = "skips an index that is negative or out of range, with no error"
        return cause, f"Give none such, or {_ON_THE_HOST}.", True
    if node.op_type == "ReduceLogSumExp" and _terms(node, tensors) > MOST_TERMS:
        cause = "sums so many values that float16 overflows if most are near the largest"
        return cause, f"Reduce it in two stages, or {_ON_THE_HOST}.", True
    if node.op_type == "Tan":  # a sample that comes near one is taken for an unstable model
        cause = "is several percent off near its poles in float16"
        return cause, f"Keep its inputs away from them, or {_ON_THE_HOST}.", True
    # Only the differences between its values count, and samples are all near zero.
    if node.op_type in ("Softmax", "LogSoftmax") and _is_wide_input(tensors, node.input[0]):
        cause = "takes an input rounded to float16, which is over 1% off once its values pass 32"
        return cause, f"Subtract their largest before the call, or {_ON_THE_HOST}.", True
    if node.op_type == "IsNaN" and not _is_softmax(tensors, node.input[0]):
        cause = "is also true of infinity, which the HTP does not tell from NaN"
        return cause, f"Look for NaN before the call, or {_ON_THE_HOST}.", True
    return None


def _terms(node: onnx.NodeProto, tensors: Tensors) -> int:
    """How many values a reduction makes each result of."""
    taken, given = (math.prod(tensors.shape(x) or ()) for x in (node.input[0], node.output[0]))
    return taken // max(given, 1)


def _is_wide(tensors: Tensors, name: str) -> bool:
    value = tensors.value(name) if tensors.dtype(name) == np.int64 else None
    return value is not None and bool((value != value.astype(np.int32)).any())


def _is_wide_input(tensors: Tensors, name: str) -> bool:
    """Whether it holds the caller's own values, in more bits than the backend keeps."""
    while (node := tensors.maker(name)) and node.op_type in _REARRANGE:
        name = node.input[0]
    return node is None and tensors.dtype(name) in (np.float32, np.float64)


def _is_softmax(tensors: Tensors, name: str) -> bool:
    """PyTorch's attention looks for NaN in what Softmax gives, which is never infinite."""
    between = ("Cast", "QuantizeLinear", "DequantizeLinear")
    while (node := tensors.maker(name)) and node.op_type in between:
        name = node.input[0]
    return node is not None and node.op_type == "Softmax"
