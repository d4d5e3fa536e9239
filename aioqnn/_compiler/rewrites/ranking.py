"""Rewrites of ops that find the largest or smallest values."""

import math

import numpy as np

from .editor import Edit

_MOST_COMPARISONS = 1 << 18  # past this, putting ties in order would cost more than the TopK


def top_k_ties(edit: Edit) -> list[str] | None:
    """Make TopK give the indices of equal values in ONNX's order, lowest first.

    The HTP gives the highest first. The added nodes recompute the indices: the n-th result with
    some value gets the n-th place in the input that holds that value. Returns the names of the new
    values and indices. It returns None if nothing reads the indices, if the TopK is unsorted or
    from before opset 11, or if the input is so large that this would cost more than the TopK.
    """
    x, shape, found = edit.input(), edit.shape(edit.input()), edit.shape(edit.node.output[0])
    axis = edit.attributes.get("axis", -1) % len(shape)
    k, size, inner = found[axis], shape[axis], math.prod(shape[axis + 1 :])
    if edit.node.output[1] not in edit.tensors.read or k * math.prod(shape) > _MOST_COMPARISONS:
        return None
    if edit.tensors.opset < 11 or not edit.attributes.get("sorted", 1):
        return None
    values, places = edit.add_several(2, "TopK", *edit.node.input, **edit.attributes)
    outer = math.prod(shape[:axis])
    each = edit.reshape(values, (outer, k, 1, inner))
    repeats = edit.add("Equal", each, edit.reshape(values, (outer, 1, k, inner)))
    repeats = edit.add("Mul", edit.cast(repeats, np.int32), np.tri(k, dtype=np.int32)[..., None])
    holds = edit.add("Equal", each, edit.reshape(x, (outer, 1, size, inner)))
    seen = edit.add("CumSum", edit.cast(holds, np.int32), np.array(2, np.int32))
    too_few = edit.add("Less", seen, edit.reduce("ReduceSum", repeats, [2]))
    place = edit.reshape(edit.reduce("ReduceSum", edit.cast(too_few, np.int32), [2]), found)
    # NaN equals nothing, and on the HTP nor does infinity. Those keep the place that TopK gave.
    place = edit.add("Where", edit.add("Less", place, size), place, edit.cast(places, np.int32))
    return [values, edit.cast(place, np.int64)]


def last_extreme(edit: Edit) -> str | None:
    """Replace an ArgMax or ArgMin that has `select_last_index`, which the HTP refuses.

    A plain one runs on the reversed input, and its index is then counted from the other end.
    Returns the new result's name, or None if the node lacks that attribute.
    """
    if not edit.attributes.get("select_last_index"):
        return None
    axis = edit.attributes.get("axis", 0)
    size = edit.shape(edit.input())[axis]
    reversed_ = edit.take(edit.input(), np.arange(size)[::-1], axis)
    return edit.add("Sub", size - 1, edit.same_op(reversed_, select_last_index=None))


def hardmax(edit: Edit) -> str | None:
    """Replace Hardmax, which the HTP refuses, by a comparison of each index with an ArgMax.

    Returns the new result's name, or None before opset 13 or if the input is not float32.
    """
    x = edit.input()
    if edit.tensors.opset < 13 or edit.dtype(x) != np.float32:
        return None
    shape = edit.shape(x)
    axis = edit.attributes.get("axis", -1) % len(shape)
    places = np.arange(shape[axis], dtype=np.int64).reshape(-1, *[1] * len(shape[axis + 1 :]))
    return edit.cast(edit.add("Equal", edit.add("ArgMax", x, axis=axis), places), edit.dtype(x))
