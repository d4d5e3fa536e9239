"""Rewrites of pooling.

The HTP is right when every window lies wholly inside the input, so other pools are rewritten into
that form.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..._model.arrays import Array
from .editor import Edit


class Axis(NamedTuple):
    """How a pooling op's windows lie along one axis of its input.

    `size` is the axis's length, and `before` and `after` are its padding. `kernel`, `stride` and
    `dilation` are the op's values for this axis, and `ceil` is its `ceil_mode`.
    """

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil: bool

    @property
    def span(self) -> int:
        """How many input cells one window reaches across, including the gaps of its dilation."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def steps(self) -> float:
        """How many strides of a pool fit in the padded axis after its first window.

        It has a fraction if cells are left over, and is negative if even one window does not fit.
        """
        return (self.size + self.before + self.after - self.span) / self.stride

    def cells(self) -> Array:
        """The input indices that each pooling window covers on this axis, one row a window.

        An index outside the input lies in the padding. No window starts past the input's end.
        """
        count = 1 + (math.ceil if self.ceil else math.floor)(self.steps)
        starts = np.arange(count) * self.stride - self.before
        return starts[starts < self.size, None] + np.arange(self.kernel) * self.dilation

    def inside(self) -> Array:
        """Which cells of each pooling window lie in the input, and not in the padding.

        It is a boolean array with one row for each window.
        """
        return (self.cells() >= 0) & (self.cells() < self.size)

    def is_plain(self) -> bool:
        """Whether this axis of a pool has no dilation, and its windows are counted correctly.

        With `ceil_mode`, ONNX Runtime's QNN provider can count a last window that starts past the
        input's end.
        """
        miscounted = self.ceil and len(self.cells()) != 1 + math.ceil(self.steps)
        return self.dilation == 1 and not miscounted


def pool_padding(edit: Edit) -> str | None:
    """Pad the input of an AveragePool or LpPool explicitly, and pool it with no padding.

    The HTP is wrong, or crashes, with uneven or large padding or a window that overhangs the input.
    Averages are then scaled to leave out the zeros that should not count. Returns the new result's
    name, or None for a pool that the HTP gets right or that cannot be rewritten.
    """
    axes, x = _axes(edit), edit.input()
    if not axes or edit.attributes.get("p", 2) != 2 or _is_right_on_htp(edit, axes):
        return None
    whole = []
    for number, axis in enumerate(axes, 2):
        cells = axis.cells() + axis.before
        x = edit.pad(x, number, axis.before, max(0, cells.max() + 1 - axis.before - axis.size))
        if axis.dilation > 1:
            x = edit.take(x, cells.ravel(), number)
        whole.append((axis.kernel, axis.kernel if axis.dilation > 1 else axis.stride))
    y = _pooled(edit, x, whole)
    if edit.node.op_type == "LpPool":
        return y
    if edit.attributes.get("count_include_pad"):
        counted = [axis.cells() < axis.size + axis.after for axis in axes]
    else:
        counted = [axis.inside() for axis in axes]
    factor = reduce(np.multiply.outer, (1 / one.mean(axis=1) for one in counted))
    return y if (factor == 1).all() else edit.add("Mul", y, factor.astype(edit.dtype(y)))


def max_pool_windows(edit: Edit) -> str | None:
    """Rewrite a MaxPool as a Gather that lays its windows side by side, followed by plain MaxPools.

    The HTP refuses a MaxPool that is 3-D or dilated, and with `ceil_mode` it can count one window
    too many. Returns the new result's name. It returns None for any other MaxPool, and for one that
    cannot be rewritten, as when its input is not of floats.
    """
    axes, x = _axes(edit), edit.input()
    if not axes or (len(axes) < 3 and all(axis.is_plain() for axis in axes)):
        return None
    whole = []
    for number, axis in enumerate(axes, 2):
        cells, inside = axis.cells(), axis.inside()
        if inside.all() and axis.dilation == 1:
            whole.append((axis.kernel, axis.stride))
            continue
        last = np.where(inside, cells, 0).max(axis=1, keepdims=True)  # a repeat keeps the maximum
        x = edit.take(x, np.where(inside, cells, last).ravel(), number)
        whole.append((axis.kernel, axis.kernel))
    return _pooled(edit, x, whole)


def _is_right_on_htp(edit: Edit, axes: Sequence[Axis]) -> bool:
    if len(axes) > 2 or not all(axis.is_plain() for axis in axes):
        return False
    if edit.node.op_type == "LpPool" and axes[0].ceil:  # refused
        return False
    if all(axis.inside().all() and not axis.before + axis.after for axis in axes):
        return True
    same = {(one.kernel, one.before, one.after, one.ceil) for one in axes} == {(3, 1, 1, False)}
    return same and len(axes) == 2 and edit.node.op_type == "AveragePool"


def _axes(edit: Edit) -> list[Axis]:
    """Describe how the windows of the pooling node in `edit` lie along each pooled axis.

    The list is empty if the node cannot be rewritten, as when its input is not of floats, or a
    window lies wholly in the padding.
    """
    given, sizes = edit.attributes, edit.shape(edit.input())[2:]
    rank, mode, axes = len(sizes), given.get("auto_pad", "NOTSET"), []
    pads = given.get("pads", [0] * 2 * rank) if mode == "NOTSET" else [0] * 2 * rank
    for n, size in enumerate(sizes):
        stride, dilation = (given.get(name, [1] * rank)[n] for name in ("strides", "dilations"))
        kernel, ceil = given["kernel_shape"][n], bool(given.get("ceil_mode"))
        axis = Axis(size, kernel, stride, dilation, pads[n], pads[rank + n], ceil)
        if mode.startswith("SAME"):
            total = (math.ceil(size / stride) - 1) * stride + axis.span - size
            if dilation > 1 or total < -1:  # ONNX Runtime and ONNX disagree on these
                return []
            before = (max(total, 0) + (mode == "SAME_LOWER")) // 2
            axis = axis._replace(before=before, after=max(total, 0) - before, ceil=False)
        axes.append(axis)
    valid = all(axis.steps >= 0 and axis.inside().any(axis=1).all() for axis in axes)
    return axes if valid and rank <= 3 and edit.tensors.kind(edit.input()) == "f" else []


def _pooled(edit: Edit, x: str, windows: Sequence[tuple[int, int]]) -> str:
    """Add an unpadded pool on the tensor `x`, and return the result's name.

    It has the op type of the node that is being rewritten. `windows` has the kernel length and the
    stride for each pooled axis. A 3-D pool is added as two 2-D pools.
    """
    if len(windows) < 3:
        kernels, strides = zip(*windows, strict=True)
        return edit.add(edit.node.op_type, x, kernel_shape=kernels, strides=strides)
    batch, channels, depth, *plane = edit.shape(x)
    y = _pooled(edit, edit.reshape(x, (batch, channels * depth, *plane)), windows[1:])
    plane = list(edit.shape(y)[2:])
    y = edit.reshape(y, (batch, channels, depth, math.prod(plane)))
    y = _pooled(edit, y, [windows[0], (1, 1)])
    return edit.reshape(y, (*edit.shape(y)[:3], *plane))
