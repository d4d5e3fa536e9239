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

#: Gives an input for some tokens, padded to the step's width, and the position of the first.
_Maker = Callable[[Array, int], Array]


def _stored(values: Array, info: TensorInfo) -> Array:
    values = values.reshape((1,) * (len(info.shape) - values.ndim) + values.shape)
    return to_storage(values, info, f'input "{info.name}"', raw=False, narrow=False)


class StepInputs:
    """Padding goes last. The mask's columns are the cache's, and then the step's own.

    `infos` are the inputs, each with its kind. `embed` gives the real values of some tokens.
    Making one blocks.
    """

    def __init__(
        self,
        infos: Mapping[TensorInfo, str],
        width: int,
        capacity: int,
        rope: Rope | None,
        embed: Callable[[Array], Array] | None = None,
    ) -> None:
        self._width, self._capacity = width, capacity
        self._makers: list[tuple[TensorInfo, _Maker]] = []
        for info, kind in infos.items():
            if kind == MASK:
                maker = self._mask(info)
            elif kind in (COS, SIN):
                assert rope is not None
                maker = self._rows(_stored(rope.tables(capacity + width)[kind == SIN], info))
            else:
                maker = _tokens(info, embed if kind == EMBEDDINGS else None)
            self._makers.append((info, maker))

    def __call__(self, ids: Sequence[int], position: int) -> dict[str, Array]:
        padded = np.zeros(self._width, np.int32)
        padded[: len(ids)] = ids
        return {
            info.name: make(padded, position).reshape(info.shape) for info, make in self._makers
        }

    def _mask(self, info: TensorInfo) -> _Maker:
        width, capacity = self._width, self._capacity
        visible = np.tri(width, capacity + width, capacity, bool)
        visible[:, :capacity] = False
        empty = _stored(np.where(visible, 0.0, _HIDDEN), info).reshape(visible.shape)
        shown = empty[0, capacity]

        def mask(_: Array, position: int) -> Array:
            made = empty.copy()
            made[:, :position] = shown
            return made

        return mask

    def _rows(self, table: Array) -> _Maker:
        rows = table.reshape(self._capacity + self._width, -1)
        return lambda _, position: rows[position : position + self._width]


def _tokens(info: TensorInfo, embed: Callable[[Array], Array] | None) -> _Maker:
    if embed is None:
        return lambda ids, _: ids.astype(info.storage_dtype, copy=False)
    return lambda ids, _: _stored(embed(ids), info)
