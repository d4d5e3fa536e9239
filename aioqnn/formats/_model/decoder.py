"""A language model's ONNX export, as one step whose open dimensions say how much it takes.

They are "width" for the new tokens, "capacity" for the cached ones, and "length" for the two.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .source import Source

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Tensors: TypeAlias = dict[str, Array]

IDS, POSITIONS, MASK, LOGITS = "input_ids", "position_ids", "attention_mask", "logits"
LAST = "last_token"  # the row whose logits are wanted


class CacheTensor(NamedTuple):
    """Of shape (1, heads, tokens, size). The output `new` has the step's own tokens."""

    past: str
    new: str
    heads: int
    size: int


class StepModel(NamedTuple):
    onnx: Source
    cache: Sequence[CacheTensor]
    tables: Mapping[str, Array]  # inputs that depend on the position alone: its axis is -2


def step_inputs(
    tables: Mapping[str, Array], ids: Sequence[int], position: int, width: int, capacity: int
) -> Tensors:
    """All that a step may take but the cache. Padding goes last."""
    padded, mask = np.zeros((1, width), np.int64), np.ones((1, capacity + width), np.int64)
    padded[0, : len(ids)], mask[0, position:capacity] = ids, 0
    return {
        IDS: padded,
        MASK: mask,
        POSITIONS: np.arange(position, position + width)[None],
        LAST: np.array([len(ids) - 1], np.int32),
        **{name: table[..., position : position + width, :] for name, table in tables.items()},
    }
