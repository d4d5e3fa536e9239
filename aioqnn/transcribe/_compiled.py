"""Loads AI Hub's compiled Whisper encoder and decoder.

AI Hub's own application shifts the decoder's whole KV cache along at each token. That is not
needed, since the decoder takes its position and its mask as inputs, and so does not depend on where
in the cache a token lies. Here the cache fills from its start, as a language model's does. Each
call returns a whole cache, of which only the last entry, that of the new token, is kept.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack

import numpy as np

from .._execute.arrays import to_storage
from .._model.arrays import Tensors
from .._model.decoder import IDS, LOGITS, MASK, POSITIONS
from .._words import quoted
from ..errors import UnsupportedError
from ..generate._decoder import Decoder, KVTensor, Step
from ..generate._settings import LoadSettings
from ..graph import Graph
from ._folders import Compiled
from ._vocabulary import Vocabulary
from ._whisper import load_part

_PAST = re.compile(r"([kv])_cache_self_\d+_in")
_HIDDEN = -100.0  # what the mask adds to an unused column, as in AI Hub's application


async def load_compiled(
    files: Compiled, vocabulary: Vocabulary, settings: LoadSettings, stack: AsyncExitStack
) -> tuple[list[Graph], Decoder]:
    """Load AI Hub's compiled Whisper, and return a list of its one encoder graph, and its decoder.

    `files` has the paths of the two models, and `vocabulary` gives the token that ends a text.
    `settings` has the backend to load on and the user's arguments. Closing `stack` frees the
    graphs.
    """
    encoder = await load_part("encoder", files.encoder, settings, stack)
    graph = await load_part("decoder", files.decoder, settings, stack)
    kv_tensors, length = _cache_of(files, encoder, graph)
    vocab_size = math.prod(graph.outputs[LOGITS].shape)
    step = Step(graph, 1, length - 1, _StepInputs(graph))
    stops = frozenset([vocabulary.end])
    name, priority = settings.name, settings.priority
    return [encoder], Decoder(name, [step], kv_tensors, vocab_size, length, stops, priority)


def _cache_of(files: Compiled, encoder: Graph, decoder: Graph) -> tuple[list[KVTensor], int]:
    """Find the tensors of a Whisper `decoder`'s KV cache, and the most tokens that it takes.

    It raises `UnsupportedError` unless the graphs `encoder` and `decoder` have the inputs and
    outputs of AI Hub's Whisper, and fit each other. `files` has their paths, which serve only for
    that message.
    """

    def misfit(detail: str) -> UnsupportedError:
        return UnsupportedError(
            f"{files.encoder.name} and {files.decoder.name} in {files.folder} are not laid out as "
            f"AI Hub's Whisper is: {detail}. Take both from one export of today's AI Hub Models."
        )

    inputs, outputs = decoder.inputs, decoder.outputs
    if missing := [one for one in (IDS, POSITIONS, MASK, LOGITS) if one not in {*inputs, *outputs}]:
        raise misfit(f"the decoder lacks {quoted(missing)}")
    if [len(info.shape) for info in encoder.inputs.values()] != [3]:
        raise misfit("the encoder does not take features of shape (1, mels, frames)")
    length, kv_tensors = math.prod(inputs[MASK].shape), []
    for name in sorted({*inputs, *encoder.outputs} - {IDS, POSITIONS, MASK}):
        info, given = inputs.get(name), encoder.outputs.get(name)
        if info and (match := _PAST.fullmatch(name)):
            axis, new = 3 if match[1] == "k" else 2, f"{name[:-3]}_out"
            is_whole = outputs.get(new) == dataclasses.replace(info, name=new)
            if not is_whole or info.shape[axis:][:1] != (length - 1,):
                raise misfit(f'"{name}" is no cache of {length - 1} tokens that "{new}" gives back')
            kv_tensors.append(KVTensor(name, new, axis, length - 2))
        elif not (info and given and info.shape == given.shape):
            raise misfit(f'"{name}" does not pass from the encoder to the decoder')
    if not kv_tensors:
        raise misfit('the decoder has no cache, such as "k_cache_self_0_in"')
    return kv_tensors, length


class _StepInputs:
    """Makes the token, position and mask inputs for each call of AI Hub's Whisper decoder `graph`.

    Call it with a list of one token id and that token's position, and it returns those inputs by
    name. The mask lets the token attend to the tokens that are in the KV cache, and to itself.
    """

    def __init__(self, graph: Graph) -> None:
        token, place, mask = (graph.inputs[name] for name in (IDS, POSITIONS, MASK))
        self._token_dtype, self._token_rank = token.storage_dtype, len(token.shape)
        levels = np.reshape([0.0, _HIDDEN], (1,) * (len(mask.shape) - 1) + (2,))
        shown, hidden = to_storage(levels, mask, f'input "{MASK}"', raw=False, narrow=False).ravel()
        is_shown = np.tri(math.prod(mask.shape), k=-1, dtype=bool)
        is_shown[:, -1] = True
        masks = np.where(is_shown, shown, hidden).reshape(-1, *mask.shape)
        self._by_position = [
            (np.full(place.shape, at, place.storage_dtype), one) for at, one in enumerate(masks)
        ]

    def __call__(self, ids: Sequence[int], position: int) -> Tensors:
        place, mask = self._by_position[position]
        token = np.array(ids[0], self._token_dtype, ndmin=self._token_rank)
        return {IDS: token, POSITIONS: place, MASK: mask}
