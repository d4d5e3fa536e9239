"""Rewrites of convolutions that the HTP gets wrong."""

from .editor import Edit


def conv_1d_padding(edit: Edit) -> str | None:
    """Pad a 1-D Conv by one more column, and cut that column's output off again.

    This avoids a case that the HTP gets wrong: the output is as wide as the input ("same" padding),
    that width is a multiple of 8, and the padding is more than an eighth of it. A 2-D Conv of
    height 1 counts too. Returns the new result's name, or None for any other Conv.
    """
    shape, weights = edit.shape(edit.input()), edit.shape(edit.input(1))
    given, result = edit.attributes, edit.shape(edit.node.output[0])
    if shape[2:-1] not in ((), (1,)) or result[2:] != shape[2:] or shape[-1] % 8:
        return None
    if max(given.get("strides", [1])) > 1 or (weights[1] == 1 and weights[0] == shape[1]):
        return None  # a depthwise one is right
    spatial = len(shape) - 2
    dilations = given.get("dilations", [1] * spatial)
    totals = [(size - 1) * step for size, step in zip(weights[2:], dilations, strict=True)]
    mode = given.get("auto_pad", "NOTSET")
    before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    before = before if mode.startswith("SAME") else given.get("pads", [0] * spatial)[:spatial]
    after = [total - first for total, first in zip(totals, before, strict=True)]
    if abs(before[-1] - after[-1]) > 1 or max(before[-1], after[-1]) <= shape[-1] // 8:
        return None
    pads = [*before, *after[:-1], after[-1] + 1]
    return edit.cut(edit.same_op(*edit.node.input, pads=pads, auto_pad=None), result)


def conv_transpose_overhang(edit: Edit) -> str | None:
    """Rewrite a ConvTranspose whose output is larger than its kernels reach.

    The cells that no kernel reaches should hold just the bias, and on the HTP they can hold
    garbage. So the op computes only the cells that are reached, its result is padded with zeros,
    and the bias is added afterwards. Returns the new result's name, or None if every cell is
    reached.
    """
    x, weights, bias = edit.input(), edit.input(1), edit.input(2)
    given, sizes = edit.attributes, edit.shape(x)[2:]
    mode, rank = given.get("auto_pad", "NOTSET"), len(sizes)
    if mode.startswith("SAME") and "output_shape" not in given:
        return None
    wanted = given.get("output_shape", edit.shape(edit.node.output[0]))[-rank:]
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    reach = [
        (sizes[n] - 1) * strides[n] + (kernel - 1) * dilations[n] + 1
        for n, kernel in enumerate(edit.shape(weights)[2:])
    ]
    before = given.get("pads", [0] * rank)[:rank]
    if "output_shape" in given:  # the padding follows from it, and is shared between both ends
        extra = given.get("output_padding", [0] * rank)
        totals = (max(reach[n] + extra[n] - wanted[n], 0) for n in range(rank))
        before = [(total + (mode != "SAME_UPPER")) // 2 for total in totals]
    # What the kernels reach past the end of the output.
    spare = [reach[n] - before[n] - wanted[n] for n in range(rank)]
    if min(spare) >= 0:
        return None
    pads = [*before, *(max(cells, 0) for cells in spare)]
    y = edit.same_op(x, weights, pads=pads, auto_pad=None, output_padding=None, output_shape=None)
    for axis, cells in enumerate(spare, 2):
        y = edit.pad(y, axis, 0, max(-cells, 0))
    return edit.add("Add", y, edit.reshape(bias, (*edit.shape(bias), *[1] * rank))) if bias else y
