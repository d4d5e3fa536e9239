"""Holds a loaded Whisper model, and loads each of its graphs, for both kinds of folder."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from .._model.options import Verify
from .._model.source import Source
from ..generate._decoder import Decoder
from ..generate._settings import LoadSettings
from ..graph import Graph
from ._features import LogMel
from ._vocabulary import Vocabulary


class Whisper(NamedTuple):
    """A loaded Whisper model: its spectrogram maker (`features`), its graphs and its vocabulary.

    `encoders` run in turn, once for each window of audio, and each has one input. The last gives
    the keys and values of cross-attention, named as the decoder's inputs are.
    """

    features: LogMel
    encoders: Sequence[Graph]
    decoder: Decoder
    vocabulary: Vocabulary


async def load_part(
    part: str,
    source: Path | Source,
    settings: LoadSettings,
    stack: AsyncExitStack,
    *,
    dims: Mapping[str, int] | None = None,
    verify: Verify = None,
) -> Graph:
    """Load one graph of a Whisper model from `source`. Closing `stack` frees it.

    `settings` has the backend to load on and the user's arguments. `part`, such as "encoder", goes
    into the graph's label and its progress messages. `dims`, if given, fixes its open dimensions.
    `verify` holds inputs to check its accuracy on, and is ignored if the user turned checks off. If
    it is None, the user's own setting applies.
    """
    asked, tell = settings.model_options.verify, settings.progress
    context = await settings.load(
        source,
        stack,
        name=f"{settings.name}.{part}",
        dims=dims,
        verify=asked is not False and (verify or asked),
        progress=None if tell is None else lambda step: tell(f"{part}: {step}"),
    )
    return context.graph()
