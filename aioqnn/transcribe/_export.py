"""Loads a Whisper model from the ONNX files that Hugging Face's optimum exports."""

import functools
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np

from .._borrowing import limited
from .._formats.onnx.dims import dimension_names
from .._model.arrays import Array, Tensors
from .._model.decoder import prompt_inputs
from .._model.source import Source
from .._prepare.load import examine
from .._tasks.workers import offload
from ..errors import ModelError
from ..generate._config import Config
from ..generate._decoder import Decoder, KVTensor, Step
from ..generate._export import decoder_of, stored_step_inputs
from ..generate._settings import LoadSettings
from ..graph import Graph
from ._audio import RATE
from ._features import LogMel
from ._folders import Export
from ._prepare import WhisperDecoder, prepare_decoder
from ._vocabulary import Vocabulary
from ._whisper import load_part

_FEATURES = "input_features"
_TEXT = " The ferry leaves at seven."


async def load_export(
    export: Export, vocabulary: Vocabulary, settings: LoadSettings, stack: AsyncExitStack
) -> tuple[list[Graph], Decoder]:
    """Compile and load optimum's Whisper export, and return its encoder graphs and its decoder.

    `export` has the paths of its ONNX files. `vocabulary` gives the token that ends a text, and
    sample tokens for the accuracy check. `settings` has the backend to load on and the user's
    arguments.

    There are two encoder graphs: the encoder itself, and one that turns its result into the keys
    and values of cross-attention. Closing `stack` frees them all.
    """
    config = await offload(Config.read, export.folder / "config.json")
    if (kind := config.get("model_type", str)) != "whisper":
        raise ModelError(f'{export.folder} holds a model of type "{kind[:40]}". Give a Whisper.')
    length = config.get("max_target_positions", int)
    encoded_length = config.get("max_source_positions", int)
    vocabulary.check_fits(config.get("vocab_size", int), encoded_length + 1)
    ids = vocabulary.opening(next(iter(vocabulary.languages), "en"))
    ids += [vocabulary.first_timestamp, *vocabulary.tokens_of(_TEXT)[:6]]
    if settings.progress:
        settings.progress("Preparing the decoder")
    with limited(settings.limit, f"the load of {settings.name}"):
        edited = await prepare_decoder(export, length, encoded_length, ids)
    features = await offload(_sample_features, config.get("num_mel_bins", int), 2 * encoded_length)
    dims = await offload(_open_dims, export.encoder, features.shape)
    heard = [{_FEATURES: features}]
    encoders = [
        await load_part("encoder", export.encoder, settings, stack, dims=dims, verify=heard),
        await load_part("cross_attention", edited.cross, settings, stack),
    ]
    checks = await offload(_inputs_to_check, edited, encoded_length)
    graph = await load_part("decoder", edited.step.onnx, settings, stack, verify=checks)
    inputs = functools.partial(stored_step_inputs, graph, {}, 1, length - 1)
    step = Step(graph, 1, length - 1, inputs)
    cache = [KVTensor(one.past, one.new, 2) for one in edited.step.cache]
    return encoders, decoder_of([step], cache, length, frozenset([vocabulary.end]), settings)


def _sample_features(mels: int, frames: int) -> Array:
    """Make the spectrogram of a hum that is like a voice, for checking the encoder's accuracy.

    Its shape is ``(1, mels, frames)``. Random values would not do, since they are unlike any
    spectrogram. The encoder's results for them are so sensitive that its check would search every
    layer for a fault, which takes minutes.
    """
    features = LogMel(mels, frames)
    time = np.arange(features.window // 2) / RATE
    pitch = 120 + 30 * np.sin(2 * np.pi * 0.7 * time)
    sawtooth = np.cumsum(pitch) / RATE % 1 - 0.5
    syllables = np.sin(2 * np.pi * 2 * time) ** 2
    return features((0.3 * sawtooth * syllables).astype(np.float32))


def _open_dims(path: Path, shape: Sequence[int]) -> dict[str, int] | None:
    """Give the value of each open dimension of a Whisper encoder, so that its input has `shape`.

    The result is keyed by the dimensions' names. Those differ from export to export, so they are
    read from the ONNX file at `path`. It returns None if the file is not plain ONNX. This blocks.
    """
    if not (model := examine(Source.of_file(path), None).plain_onnx):
        return None
    names = [name for value in model.inputs for name in dimension_names(value)]
    return {name: size for name, size in zip(names, shape, strict=False) if name}


def _inputs_to_check(edited: WhisperDecoder, encoded_length: int) -> list[Tensors]:
    """Make the inputs of two calls on which the Whisper decoder's accuracy is checked.

    `edited` has the decoder, with sample tokens and sample keys and values of cross-attention.
    Those are repeated to fill `encoded_length`, the number of positions in the encoder's output.
    One call is for the first token, where activations are largest. The other is for the last, which
    reads the KV cache.
    """
    step, columns = edited.step, np.arange(encoded_length)
    encoded = {name: one.take(columns, 2, mode="wrap") for name, one in edited.encoded.items()}
    positions = 0, len(step.prompt.ids) - 1
    return [prompt_inputs(step, at, 1, 1, step.length) | encoded for at in positions]
