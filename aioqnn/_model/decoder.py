"""Describes one step of a language model: the graph that takes new tokens and a KV cache.

The step has three open dimensions. "chunk_length" counts the new tokens, "cache_length" the places
for cached ones, and "length" is their sum. A step attends over `length` columns: the cached tokens,
then the unused part of the cache, then its own tokens. So a token's column is not its position in
the text, and whatever the ONNX export computes from positions is given as an input instead.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .arrays import Array, Tensors
from .source import Source

IDS, POSITIONS, MASK, LOGITS = "input_ids", "position_ids", "attention_mask", "logits"
LAST = "last_token"  # the row whose logits are wanted


class CacheTensor(NamedTuple):
    """Describes one tensor of a language model's KV cache, of shape (1, heads, tokens, size).

    `past` names the input that takes the cached tokens' keys or values, and `new` names the output
    that gives those of the new tokens. `heads` counts its attention heads, and `size` is the length
    of one head's vector for one token.
    """

    past: str
    new: str
    heads: int
    size: int


class Table(NamedTuple):
    """A language model's input that depends only on the tokens' positions, such as RoPE's cosines.

    `values` holds it, computed ahead for every position in the text. `axis` is the axis of `values`
    that has an entry for each position.
    """

    values: Array
    axis: int

    def at(self, position: int, chunk_length: int, cache_length: int) -> Array:
        """This table's entries for `chunk_length` new tokens that start at `position` in the text.

        The table is a language model's input that depends only on positions, such as RoPE's
        cosines. `cache_length` is not used. It is there so that an attention mask can be asked in
        the same way.
        """
        return self.values.take(np.arange(position, position + chunk_length), self.axis)


class CausalMask(NamedTuple):
    """A language model's boolean input that says which tokens each new token may attend to.

    `values` has, for each position in the text, the earliest position that it sees. That is 0,
    until a sliding window moves on. `rank` is the input's number of axes. The method `at` makes the
    mask for one run of the model.
    """

    values: Array
    rank: int

    def at(self, position: int, chunk_length: int, cache_length: int) -> Array:
        """The attention mask for `chunk_length` new tokens that start at `position` in the text.

        It has a row for each new token, with True where that token may attend. Its columns are the
        `cache_length` places of the KV cache, of which the first `position` are in use, and then
        the new tokens. Axes of length 1 are put in front, to give it the rank that the model takes.
        """
        own = np.arange(position, position + chunk_length)
        columns = np.arange(cache_length + chunk_length)
        columns[position:cache_length], columns[cache_length:] = -1, own
        seen = (self.values[own, None] <= columns) & (columns <= own[:, None])
        return np.asarray(seen).reshape((1,) * (self.rank - 2) + seen.shape)


ByPosition: TypeAlias = Mapping[str, Table | CausalMask]


class Prompt(NamedTuple):
    """A sample text for checking a language model: its token `ids`, and a KV cache from the CPU.

    `past` maps the name of each cache input to its keys or values for the first tokens of the text.
    """

    ids: Sequence[int]
    past: Mapping[str, Array]

    @property
    def cached(self) -> int:
        """The number of the prompt's tokens whose keys and values are in its KV cache."""
        return int(next(iter(self.past.values())).shape[2])


class StepModel(NamedTuple):
    """A language model's ONNX export, edited so that the NPU can run it a chunk of tokens at once.

    `onnx` is the edited model, and `cache` describes the tensors of its KV cache. `tables` has, by
    name, the inputs that depend only on the tokens' positions, such as RoPE's cosines and the
    causal mask. `length` is the most tokens that it takes, which a sliding window may make fewer
    than were asked for. `dtypes` has the dtype of each input, and `prompt` is a sample text to
    check the model with.
    """

    onnx: Source
    cache: Sequence[CacheTensor]
    tables: ByPosition
    length: int
    dtypes: Mapping[str, str]
    prompt: Prompt


def step_inputs(
    tables: ByPosition, ids: Sequence[int], position: int, chunk_length: int, cache_length: int
) -> Tensors:
    """Make every input but the KV cache for one step of a language model: one run on new tokens.

    `ids` are the new tokens, which start at `position` in the text, and are padded at their end to
    `chunk_length`. `cache_length` is the number of places in the cache. `tables` has the inputs
    that depend only on positions, such as RoPE's cosines and the causal mask.

    The result has, by name, the padded ids, the attention mask, the positions, the index of the
    last real token, and each table's values. A model may take only some of them.
    """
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
    """Make all the inputs for one step of a language model on its sample prompt, to check it with.

    The step takes `count` of the prompt's tokens from `position` on, padded to `chunk_length`. Its
    KV cache holds the tokens before `position`. `length` is the number of tokens that the cache and
    the chunk have room for together.
    """
    ids, cache_length = model.prompt.ids[position : position + count], length - chunk_length
    given = step_inputs(model.tables, ids, position, chunk_length, cache_length)
    for name, past in model.prompt.past.items():
        given[name] = np.zeros((*past.shape[:2], cache_length, past.shape[3]), past.dtype)
        given[name][:, :, :position] = past[:, :, :position]
    return {name: given[name].astype(dtype, copy=False) for name, dtype in model.dtypes.items()}
