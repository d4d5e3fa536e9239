"""Makes the token, mask and RoPE inputs of an AI Hub bundle, in the device's dtypes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .._execute.arrays import Array, to_storage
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
    """Convert or quantize real `values` to the rank and stored dtype of the input `info`."""
    values = values.reshape((1,) * (len(info.shape) - values.ndim) + values.shape)
    return to_storage(values, info, f'input "{info.name}"', raw=False, narrow=False)


class StepInputs:
    """Makes every input except the KV cache, for the calls of one graph in an AI Hub bundle.

    The graph takes `chunk_length` new tokens after `cache_length` cached ones. `infos` gives each
    input's role, such as "attention_mask". `rope` is its rotary position embedding, and `embed`
    turns ids into embeddings, if the graph needs those. Making a `StepInputs` blocks.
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
        """Give the inputs by name for the tokens `ids`, of which the first is at `position`.

        Too few tokens are padded at their end.
        """
        padded = np.zeros(self._chunk_length, np.int32)
        padded[: len(ids)] = ids
        return {
            info.name: make(padded, position).reshape(info.shape) for info, make in self._makers
        }

    def _mask(self, info: TensorInfo) -> _Maker:
        """Give a function that makes the attention mask `info` from a call's first position.

        The mask has a row for each new token. It has a column for each place in the KV cache, and
        then for each new token.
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
        """Give a function that cuts a call's positions out of RoPE's cos or sin `table`."""
        rows = table.reshape(self._cache_length + self._chunk_length, -1)
        return lambda _, position: rows[position : position + self._chunk_length]


def _tokens(info: TensorInfo, embed: Callable[[Array], Array] | None) -> _Maker:
    """Give a function that makes the input `info` from token ids, through `embed` if given."""
    if embed is None:
        return lambda ids, _: ids.astype(info.storage_dtype, copy=False)
    return lambda ids, _: _stored(embed(ids), info)
