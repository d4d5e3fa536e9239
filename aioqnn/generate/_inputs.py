"""A step's inputs other than the cache: the tokens, the mask and RoPE, as stored codes."""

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
    values = values.reshape((1,) * (len(info.shape) - values.ndim) + values.shape)
    return to_storage(values, info, f'input "{info.name}"', raw=False, narrow=False)


class StepInputs:
    """Makes a bundle's inputs for a chunk of tokens. Making a `StepInputs` blocks.

    A short chunk is padded at its end. The mask has a column for each place in the cache, and then
    for each in the chunk. `infos` gives each input's kind, and `embed` looks up embeddings.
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
        padded = np.zeros(self._chunk_length, np.int32)
        padded[: len(ids)] = ids
        return {
            info.name: make(padded, position).reshape(info.shape) for info, make in self._makers
        }

    def _mask(self, info: TensorInfo) -> _Maker:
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
        rows = table.reshape(self._cache_length + self._chunk_length, -1)
        return lambda _, position: rows[position : position + self._chunk_length]


def _tokens(info: TensorInfo, embed: Callable[[Array], Array] | None) -> _Maker:
    if embed is None:
        return lambda ids, _: ids.astype(info.storage_dtype, copy=False)
    return lambda ids, _: _stored(embed(ids), info)
