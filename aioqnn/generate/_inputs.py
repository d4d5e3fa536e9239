"""Makes the token, mask and RoPE inputs of an AI Hub language model, in the device's dtypes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .._execute.arrays import to_storage
from .._model.arrays import Array
from .._model.decoder import IDS, MASK
from ..tensor import TensorInfo
from ._rope import Rope

EMBEDDINGS = "inputs_embeds"
COS, SIN = "position_ids_cos", "position_ids_sin"
KINDS = IDS, EMBEDDINGS, MASK, COS, SIN

#: What a mask adds to hide a column. A quantized one stops at its lowest code.
_HIDDEN = -1000.0

#: Gives an input for some tokens, padded to the chunk length, and the position of the first.
_Maker = Callable[[Array, int], Array]


def _stored(values: Array, info: TensorInfo) -> Array:
    """Convert real `values` to the dtype in which the device takes the input `info`.

    They are quantized if that input is. Axes of length 1 are put in front, to give them its rank.
    """
    values = values.reshape((1,) * (len(info.shape) - values.ndim) + values.shape)
    return to_storage(values, info, f'input "{info.name}"', raw=False, narrow=False)


class StepInputs:
    """Makes every input except the KV cache, for one graph of a language model from AI Hub.

    The graph takes `chunk_length` new tokens after `cache_length` cached ones. `infos` maps the
    description of each input to what it holds: token ids, embeddings, the attention mask, or RoPE's
    cos or sin. `rope` computes those last two, and `embed` turns ids into embeddings. Either may be
    None if the graph has no such input. Making a `StepInputs` blocks.
    """

    def __init__(
        self,
        infos: Mapping[TensorInfo, str],
        chunk_length: int,
        cache_length: int,
        rope: Rope | None,
        embed: Callable[[Array], Array] | None = None,
    ) -> None:
        self._chunk_length, self._cache_length = chunk_length, cache_length
        self._makers: list[tuple[TensorInfo, _Maker]] = []
        for info, kind in infos.items():
            if kind == MASK:
                maker = self._mask(info)
            elif kind in (COS, SIN):
                assert rope is not None
                maker = self._rows(
                    _stored(rope.tables(cache_length + chunk_length)[kind == SIN], info)
                )
            else:
                maker = _tokens(info, embed if kind == EMBEDDINGS else None)
            self._makers.append((info, maker))

    def __call__(self, ids: Sequence[int], position: int) -> dict[str, Array]:
        """Give a language model's inputs by name, except its KV cache, for the new tokens `ids`.

        The first of them is at `position` in the text. If they are fewer than the graph takes, they
        are padded at their end.
        """
        padded = np.zeros(self._chunk_length, np.int32)
        padded[: len(ids)] = ids
        return {
            info.name: make(padded, position).reshape(info.shape) for info, make in self._makers
        }

    def _mask(self, info: TensorInfo) -> _Maker:
        """Give a function that makes the values of the attention mask input `info` for one call.

        The function takes the call's token ids, which it ignores, and the position of the first.
        Its mask has a row for each new token. It has a column for each place in the KV cache, and
        then for each new token. It is added to the scores: 0 shows a token, and a large negative
        value hides unused places and later tokens.
        """
        chunk_length, cache_length = self._chunk_length, self._cache_length
        visible = np.tri(chunk_length, cache_length + chunk_length, cache_length, bool)
        visible[:, :cache_length] = False
        empty = _stored(np.where(visible, 0.0, _HIDDEN), info).reshape(visible.shape)
        shown = empty[0, cache_length]

        def mask(_: Array, position: int) -> Array:
            made = empty.copy()
            made[:, :position] = shown
            return made

        return mask

    def _rows(self, table: Array) -> _Maker:
        """Give a function that picks the rows of RoPE's cos or sin `table` that one call needs.

        The table has a row for each position. The function takes the call's token ids, which it
        ignores, and its first position. It returns a row for each new token that the graph takes.
        """
        rows = table.reshape(self._cache_length + self._chunk_length, -1)
        return lambda _, position: rows[position : position + self._chunk_length]


def _tokens(info: TensorInfo, embed: Callable[[Array], Array] | None) -> _Maker:
    """Give a function that turns a call's token ids into the array for the graph's input `info`.

    If the graph takes embeddings, `embed` looks them up from the ids. If it is None, the array
    holds the ids themselves. The function also takes the call's first position, and ignores it.
    """
    if embed is None:
        return lambda ids, _: ids.astype(info.storage_dtype, copy=False)
    return lambda ids, _: _stored(embed(ids), info)
