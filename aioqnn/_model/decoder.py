"""A language model's ONNX export, as one step whose open dimensions say how much it takes.

"chunk_length" counts the new tokens, "cache_length" the cached ones, and "length" is their sum.
A step attends over `length` columns: the cached tokens, then the unused part of the cache, then
its own tokens. So a token's column is not its position, and what the export derives from positions
comes in as inputs.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .arrays import Array, Tensors
from .source import Source

IDS, POSITIONS, MASK, LOGITS = "input_ids", "position_ids", "attention_mask", "logits"
LAST = "last_token"  # the row whose logits are wanted


class CacheTensor(NamedTuple):
    """A KV tensor of shape (1, heads, tokens, size): the input `past`, and the output `new`."""

    past: str
    new: str
    heads: int
    size: int


class Table(NamedTuple):
    """An input that depends on the position alone, such as RoPE's cos."""

    values: Array
    axis: int  # which has an entry for each position

    def at(self, position: int, chunk_length: int, cache_length: int) -> Array:
        return self.values.take(np.arange(position, position + chunk_length), self.axis)


class CausalMask(NamedTuple):
    """A boolean input that says which columns each new token attends to."""

    #: For each position, the earliest one that it sees: 0, until a sliding window moves on.
    values: Array
    rank: int

    def at(self, position: int, chunk_length: int, cache_length: int) -> Array:
        own = np.arange(position, position + chunk_length)
        columns = np.arange(cache_length + chunk_length)
        columns[position:cache_length], columns[cache_length:] = -1, own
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
    tables: ByPosition, ids: Sequence[int], position: int, chunk_length: int, cache_length: int
) -> Tensors:
    """Every input that a step may take, except the cache. A short chunk is padded at its end."""
    padded, mask = (
        np.zeros((1, chunk_length), np.int64),
        np.ones((1, cache_length + chunk_length), np.int64),
    )
    padded[0, : len(ids)], mask[0, position:cache_length] = ids, 0
    return {
        IDS: padded,
        MASK: mask,
        POSITIONS: np.arange(position, position + chunk_length)[None],
        LAST: np.array([len(ids) - 1], np.int32),
        **{name: table.at(position, chunk_length, cache_length) for name, table in tables.items()},
    }


def prompt_inputs(
    model: StepModel, position: int, count: int, chunk_length: int, length: int
) -> Tensors:
    """All the inputs of the step that takes `count` of the prompt's tokens, from `position` on."""
    ids, cache_length = model.prompt.ids[position : position + count], length - chunk_length
    given = step_inputs(model.tables, ids, position, chunk_length, cache_length)
    for name, past in model.prompt.past.items():
        given[name] = np.zeros((*past.shape[:2], cache_length, past.shape[3]), past.dtype)
        given[name][:, :, :position] = past[:, :, :position]
    return {name: given[name].astype(dtype, copy=False) for name, dtype in model.dtypes.items()}
