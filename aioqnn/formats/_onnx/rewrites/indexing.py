"""Ops that pick values by their index."""

import math

import numpy as np

from .editor import Edit, integers
from .folding import Array


def boolean_gather_nd(edit: Edit) -> str | None:
    """The HTP refuses it, and PyTorch's default exporter looks up attention masks with it."""
    x, indices = edit.node.input
    if edit.tensors.kind(x) != "b":
        return None
    if (fixed := edit.tensors.value(indices)) is None or edit.attributes.get("batch_dims"):
        return edit.add("Equal", edit.again(edit.cast(x, np.int32), indices), 1)
    shape, depth = edit.shape(x), fixed.shape[-1]
    sizes = integers(shape[:depth])
    if ((fixed < -sizes) | (fixed >= sizes)).any():
        return None
    places = np.ravel_multi_index(tuple(np.moveaxis(fixed, -1, 0)), shape[:depth], mode="wrap")
    rows = edit.reshape(x, (math.prod(shape[:depth]), *shape[depth:]))
    return edit.reshape(edit.take(rows, places.ravel(), 0), edit.shape(edit.node.output[0]))
