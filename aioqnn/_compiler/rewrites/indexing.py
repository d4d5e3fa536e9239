"""Rewrites of ops that pick values by index."""

import math

import numpy as np
import onnx

from ..._formats.onnx.names import ADDED
from ..graph.shapes import TensorFacts
from .editor import Edit, integers

INDEXED = ("Gather", "GatherElements", "ScatterElements", "ScatterND")

_MOST_IN_A_TABLE = 1 << 20


def boolean_gather_nd(edit: Edit) -> str | None:
    """Replace a GatherND of booleans, which the HTP refuses, by a Gather or a GatherND of int32.

    PyTorch's default exporter uses one to look up attention masks. With constant indices and no
    `batch_dims`, it becomes a plain Gather. Otherwise the booleans are cast to int32 and back.
    Returns the new result's name, or None for another dtype or if an index for that Gather is out
    of range.
    """
    x, indices = edit.node.input
    if edit.tensors.kind(x) != "b":
        return None
    if (fixed := edit.tensors.value(indices)) is None or edit.attributes.get("batch_dims"):
        return edit.add("Equal", edit.same_op(edit.cast(x, np.int32), indices), 1)
    shape, depth = edit.shape(x), fixed.shape[-1]
    sizes = integers(shape[:depth])
    if ((fixed < -sizes) | (fixed >= sizes)).any():
        return None
    places = np.ravel_multi_index(tuple(np.moveaxis(fixed, -1, 0)), shape[:depth], mode="wrap")
    rows = edit.reshape(x, (math.prod(shape[:depth]), *shape[depth:]))
    return edit.reshape(edit.take(rows, places.ravel(), 0), edit.shape(edit.node.output[0]))


def run_time_indices(edit: Edit) -> str | None:
    """Add a bounds check to a Gather or Scatter op whose indices are computed at run time.

    On the HTP these ops silently skip indices that are negative or out of range. So negative
    indices are first counted from the end. All then pass through a GatherND, which fails the run on
    an index that is out of range. That second step is left out for an axis longer than about a
    million. Returns the new result's name. It returns None if the indices are constant or known to
    be valid, or for a Gather of unquantized floats, which the HTP gets right.
    """
    x, indices, *updates = edit.node.input
    if not has_unchecked_indices(edit.node, edit.tensors):
        return None
    shape = edit.shape(x)
    if edit.node.op_type != "ScatterND":
        checked = _bounds_checked(edit, indices, shape[edit.attributes.get("axis", 0)])
    elif (depth := edit.shape(indices)[-1]) == 1:
        checked = _bounds_checked(edit, indices, shape[0])
    else:
        last = len(edit.shape(indices)) - 1
        columns = [
            _bounds_checked(edit, edit.take(indices, [n], last), shape[n]) for n in range(depth)
        ]
        checked = edit.add("Concat", *columns, axis=last)
    return edit.same_op(x, checked, *updates)


def has_unchecked_indices(node: onnx.NodeProto, tensors: TensorFacts) -> bool:
    """Whether a Gather or Scatter node takes run-time indices that need a bounds check.

    The HTP silently skips an index that is negative or out of range. It is False for constant
    indices, and for those from ArgMax, ArgMin, TopK or a rewrite, which are known to be valid. It
    is also False for the op Gather itself on unquantized floats, which handles any index correctly.
    """
    data = tensors.producer("".join(node.input[:1]))
    quantized = data is not None and data.op_type == "DequantizeLinear"
    if node.op_type == "Gather" and tensors.kind(node.output[0]) in "f?" and not quantized:
        return False  # a Gather of floats is right
    indices = "".join(node.input[1:2])
    producer = tensors.producer(indices)
    ranked = producer is not None and producer.op_type in ("ArgMax", "ArgMin", "TopK")
    return not (ranked or tensors.is_constant(indices) or ADDED in indices)


def _bounds_checked(edit: Edit, indices: str, size: int) -> str:
    """Add nodes that check the tensor `indices` against an axis of length `size`.

    Returns the name of the checked indices. Negative indices are counted from the end. An index
    that is out of range fails the run, unless the axis is longer than about a million.
    """
    negative = edit.add("Less", indices, 0)
    indices = edit.add("Where", negative, edit.add("Add", indices, size), indices)
    if size > _MOST_IN_A_TABLE:
        return indices
    # GatherND counts negative ones from the end among a few indices, and fails on them among many.
    indices = edit.add("Where", edit.add("Less", indices, 0), size, indices)
    shape = edit.shape(indices)
    column = edit.reshape(edit.cast(indices, np.int64), (math.prod(shape), 1))
    found = edit.add("GatherND", np.arange(size, dtype=np.int32), column)
    return edit.cast(edit.reshape(found, shape), edit.dtype(indices))


def one_hot(edit: Edit) -> str | None:
    """Replace OneHot by comparisons of its indices with each class's number.

    The HTP's own op ignores negative indices, and refuses float ones. Returns the new result's
    name, or None before opset 11 or for values that are not float32, int32 or int64.
    """
    indices, depth, (off, on) = edit.input(), edit.value(edit.input(1)), edit.value(edit.input(2))
    shape, result = edit.shape(indices), edit.shape(edit.node.output[0])
    if edit.tensors.opset < 11 or off.dtype not in (np.float32, np.int32, np.int64):
        return None
    if edit.dtype(indices) != np.int64:
        indices = edit.cast(indices, np.int32)
    axis, count = edit.attributes.get("axis", -1) % len(result), int(depth.item())
    indices = edit.reshape(indices, (*shape[:axis], 1, *shape[axis:]))
    classes = np.arange(count, dtype=edit.dtype(indices)).reshape(-1, *[1] * len(shape[axis:]))
    hits = (edit.add("Equal", indices, one) for one in (classes, classes - count))
    return edit.add("Where", edit.add("Or", *hits), np.array(on), np.array(off))


def pad_by_gather(edit: Edit) -> str | None:
    """Replace a Pad in "wrap" mode, or of floats in "edge" mode, by a Gather along each axis.

    The HTP refuses the first, and gives garbage for the second. Returns the new result's name. It
    returns None for any other Pad, or if negative padding cuts a whole axis away.
    """
    x, mode = edit.input(), edit.attributes.get("mode")
    if mode != "wrap" and (mode != "edge" or edit.tensors.kind(x) != "f"):
        return None
    shape, pads = edit.shape(x), edit.setting("pads", 1)
    axes = edit.setting("axes", 3, range(len(shape)))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        kept = np.arange(shape[axis])[max(-before, 0) : shape[axis] + min(after, 0)]
        if not kept.size:
            return None
        x = edit.take(x, np.pad(kept, (max(before, 0), max(after, 0)), mode), axis)
    return x


def space_to_depth_order(edit: Edit) -> str | None:
    """Reorder the channels after a SpaceToDepth, since the HTP ignores its "CRD" mode.

    Returns the new result's name, or None for a node in any other mode.
    """
    if edit.attributes.get("mode") != "CRD":
        return None
    y = edit.same_op(edit.input(), mode=None)
    order = np.arange(edit.shape(y)[1]).reshape(-1, edit.shape(edit.input())[1]).T
    return edit.take(y, order.ravel(), 1)


def triangle(edit: Edit) -> str | None:
    """Replace Trilu, which the HTP refuses, by a Where with a constant triangular mask.

    Returns the new result's name, or None unless the input is float32, int32 or int64.
    """
    x, diagonal = edit.input(), np.ravel(edit.setting("k", 1, 0))[0]
    if edit.dtype(x) not in (np.float32, np.int32, np.int64):
        return None
    cut = np.triu if edit.attributes.get("upper", 1) else np.tril
    return edit.add("Where", cut(np.ones(edit.shape(x)[-2:], bool), diagonal), x, 0)
