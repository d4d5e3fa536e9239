"""Rewrites of Resize and GridSample."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..._model.arrays import Array
from ..graph.cpu import CpuError, CpuModel
from .editor import CannotRewriteError, Edit, integers

_SOUND_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_MOST_WEIGHTS = 1 << 22  # in the matrix for one axis


def resize_by_axis(edit: Edit) -> str | None:
    """Replace a Resize by a Gather or a MatMul along each axis.

    The Gather is for "nearest" mode, and the MatMul has the interpolation weights that the CPU
    uses. The HTP's Resize is wrong for most ways of rounding to the nearest pixel, and when the
    scale times the size is not a whole number. Returns the new result's name. It returns None for a
    Resize that the HTP gets right, and for one that cannot be replaced, as when it crops or its
    weights would be too large.
    """
    x, given = edit.input(), edit.attributes
    transform = given.get("coordinate_transformation_mode", "half_pixel")
    if edit.tensors.opset < 11 or transform == "tf_crop_and_resize" or edit.tensors.kind(x) != "f":
        return None
    shape, changes = edit.shape(x), _changes(edit)
    if not changes or _is_right_on_htp(given, transform, shape, changes):
        return None
    for axis, (size, scale) in changes.items():
        if given.get("mode", "nearest") == "nearest":
            places = np.arange(shape[axis], dtype=np.float32)[None]
            x = edit.take(x, _resized(edit, places, size, scale)[0], axis)
        elif shape[axis] * max(size, shape[axis]) <= _MOST_WEIGHTS:
            weights = _resized(edit, np.eye(shape[axis], dtype=np.float32), size, scale)
            x = _matmul_along(edit, x, weights.astype(edit.dtype(x)), axis)
        else:
            return None
    return x


def grid_sample_nearest(edit: Edit) -> str | None:
    """Make a GridSample in "nearest" mode round correctly at points halfway between two pixels.

    The HTP picks the wrong one of the two, so such a grid point is first moved onto the right one.
    Points that cannot be exactly halfway stay as they are, since float16 would move some of them to
    the wrong pixel. Returns the new result's name, or None for another mode or an image with a side
    of one pixel.
    """
    x, grid = edit.node.input
    sizes = np.array(edit.shape(x)[:1:-1], edit.dtype(grid))
    if edit.attributes.get("mode") != "nearest" or sizes.min() < 2:
        return None
    middle = (sizes - 1) / 2
    reach = middle if edit.attributes.get("align_corners") else sizes / 2
    pixels = edit.add("Round", edit.add("Add", edit.add("Mul", grid, reach), middle))
    moved = edit.add("Div", edit.add("Sub", pixels, middle), reach)
    # A float can be halfway only at a multiple of one over this power of two, where all is exact.
    across = integers(2 * reach)
    steps = edit.add("Mul", grid, (across & -across).astype(sizes.dtype))
    is_whole = edit.add("Equal", edit.add("Floor", steps), steps)
    return edit.same_op(x, edit.add("Where", is_whole, moved, grid))


def _changes(edit: Edit) -> dict[int, tuple[int, float | None]]:
    """Map each axis that a Resize node changes to its new length and its scale factor.

    The scale is None if the node gives the new lengths directly.
    """
    shape = edit.shape(edit.input())
    axes = [axis % len(shape) for axis in edit.attributes.get("axes", range(len(shape)))]
    old = np.array([shape[axis] for axis in axes], np.float32)
    policy = edit.attributes.get("keep_aspect_ratio_policy", "stretch")
    if edit.input(3) and policy == "stretch":
        wanted = zip(axes, edit.value(edit.input(3)).tolist(), strict=True)
        return {axis: (size, None) for axis, size in wanted if size != shape[axis]}
    if edit.input(3):
        ratios = edit.value(edit.input(3)).astype(np.float32) / old
        scales = np.full_like(old, ratios.min() if policy == "not_larger" else ratios.max())
        sizes = np.floor(old * scales + 0.5)
    else:
        scales = edit.value(edit.input(2))
        sizes = np.floor(old * scales)
    found = zip(axes, sizes.tolist(), scales.tolist(), strict=True)
    return {axis: (int(size), scale) for axis, size, scale in found if scale != 1}


def _is_right_on_htp(
    given: dict[str, Any],
    transform: str,
    shape: tuple[int, ...],
    changes: dict[int, tuple[int, float | None]],
) -> bool:
    """Whether the HTP is known to compute a Resize correctly, so that it needs no rewrite.

    `given` has the node's attributes, `transform` is its `coordinate_transformation_mode`, and
    `shape` is its input's. `changes` maps each resized axis to its new length and its scale.
    """
    whole = all(scale is None or shape[n] * scale == size for n, (size, scale) in changes.items())
    if not whole or transform not in _SOUND_TRANSFORMS or min(changes) < 2 or len(shape) != 4:
        return False
    if given.get("antialias") or given.get("exclude_outside"):
        return False
    if given.get("mode", "nearest") != "nearest":
        several = all(size > 1 for size, _ in changes.values())
        return several and given.get("cubic_coeff_a", -0.75) == -0.75
    rounding = given.get("nearest_mode", "round_prefer_floor")
    repeats = all(size % shape[axis] == 0 for axis, (size, _) in changes.items())
    if transform == "asymmetric":
        return rounding == "floor" and repeats
    return "half_pixel" in transform and rounding.startswith("round") and repeats


def _resized(edit: Edit, rows: Array, size: int, scale: float | None) -> Array:
    """Resize each row of the 2-D array `rows` to the length `size` on the CPU, and return them.

    It uses the attributes of the Resize node that is being rewritten, so the result shows which
    inputs that node picks or how it weights them. `scale` is the node's scale factor for that axis,
    or None if the node gives lengths. The rewrite is given up if the CPU fails, or if `size` is the
    rows' own length.
    """
    if size == rows.shape[1] or size < 1:  # the CPU would just copy rows of an unchanged size
        raise CannotRewriteError
    given = edit.attributes | {"axes": None, "keep_aspect_ratio_policy": None}
    constants: dict[str, Array] = {"none": np.zeros(0, np.float32)}
    constants["by"] = np.array([1, scale], np.float32) if scale else integers([len(rows), size])
    inputs = ["x", "none", "by"] if scale else ["x", "none", "none", "by"]
    graph = helper.make_graph(
        [helper.make_node("Resize", inputs, ["y"], **given)],
        "resize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, rows.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", min(edit.tensors.opset, 19))]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    try:
        result = CpuModel(model).run({"x": rows})["y"]
    except CpuError:  # the compiler will report the same error
        raise CannotRewriteError from None
    if result.shape[1] != size:
        raise CannotRewriteError
    return result


def _matmul_along(edit: Edit, x: str, weights: Array, axis: int) -> str:
    """Multiply one axis of the tensor `x` by the matrix `weights`, and return the result's name."""
    shape = edit.shape(x)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if inner > 1:
        x = edit.add("Transpose", edit.reshape(x, (outer, shape[axis], inner)), perm=[0, 2, 1])
    y = edit.add("MatMul", edit.reshape(x, (outer, inner, shape[axis])), weights)
    if inner > 1:
        y = edit.add("Transpose", y, perm=[0, 2, 1])
    return edit.reshape(y, (*shape[:axis], weights.shape[1], *shape[axis + 1 :]))
