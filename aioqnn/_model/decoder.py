"""A language model's ONNX export, as one step whose open dimensions say how much it takes.

They are "width" for the new tokens, "capacity" for the cached ones, and "length" for the two.
A step attends over `length` columns: the cached tokens, then the unused part of the cache, then
its own tokens. So a token's column is not its position, and what the export derives from positions
comes in as inputs.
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


class Table(NamedTuple):
    """An input that depends on the position alone, such as RoPE's cos."""

    values: Array
    axis: int  # which has an entry for each position

    def at(self, position: int, width: int, capacity: int) -> Array:
        return self.values.take(np.arange(position, position + width), self.axis)


class CausalMask(NamedTuple):
    """A boolean input that says which columns each new token attends to."""

    #: For each position, the earliest one that it sees: 0, until a sliding window moves on.
    values: Array
    rank: int

    def at(self, position: int, width: int, capacity: int) -> Array:
        own = np.arange(position, position + width)
        columns = np.arange(capacity + width)
        columns[position:capacity], columns[capacity:] = -1, own
        seen = (self.values[own, None] <= columns) & (columns <= own[:, None])
        return np.asarray(seen).reshape((1,) * (self.rank - 2) + seen.shape)


ByPosition: TypeAlias = Mapping[str, Table | CausalMask]


class Prompt(NamedTuple):
    """Tokens to check a step with, and the CPU's cache for the first of them, by input name."""

    ids: Sequence[int]
    past: Mapping[str, Array]

    @property
    def cached(self) -> int:
        return int(next(iter(self.past.values())).shape[2])


class StepModel(NamedTuple):
    onnx: Source
    cache: Sequence[CacheTensor]
    tables: ByPosition
    #: The most tokens that it takes, which a sliding window may make fewer than were asked for.
    length: int
    #: The dtype of each of its inputs.
    dtypes: Mapping[str, str]
    prompt: Prompt


def step_inputs(
    tables: ByPosition, ids: Sequence[int], position: int, width: int, capacity: int
) -> Tensors:
    """All that a step may take but the cache. Padding goes last."""
    padded, mask = np.zeros((1, width), np.int64), np.ones((1, capacity + width), np.int64)
    padded[0, : len(ids)], mask[0, position:capacity] = ids, 0
    return {
        IDS: padded,
        MASK: mask,
        POSITIONS: np.arange(position, position + width)[None],
        LAST: np.array([len(ids) - 1], np.int32),
        **{name: table.at(position, width, capacity) for name, table in tables.items()},
    }


def prompt_inputs(model: StepModel, position: int, count: int, width: int, length: int) -> Tensors:
    """All the inputs of the step that takes `count` of the prompt's tokens, from `position` on."""
    ids, capacity = model.prompt.ids[position : position + count], length - width
    given = step_inputs(model.tables, ids, position, width, capacity)
    for name, past in model.prompt.past.items():
        given[name] = np.zeros((*past.shape[:2], capacity, past.shape[3]), past.dtype)
        given[name][:, :, :position] = past[:, :, :position]
    return {name: given[name].astype(dtype, copy=False) for name, dtype in model.dtypes.items()}
