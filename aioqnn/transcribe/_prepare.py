"""Edits the decoder of a Whisper export into graphs of fixed shapes, or finds them in the cache.

A child process does the editing. The edited models hold no weights: they point into the user's own
files.
"""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._cache import folder as cache
from .._cache.entry import Contents
from .._model.arrays import Array
from .._model.decoder import StepModel
from .._model.links import name_in_hub
from .._model.source import Member, Source
from .._prepare.cached import Miss, cached
from .._subprocess import run as child
from .._subprocess.limit import Later, in_turn
from .._tasks.workers import offload
from ..generate._prepare import as_contents, files_of, from_contents
from ._folders import Export

#: Part of the cache key. Raise it when the entry's layout changes.
VERSION = 1

_CROSS, _ENCODED = "cross.onnx", "encoded.npz"


class WhisperDecoder(NamedTuple):
    """The two ONNX models that a Whisper export's decoder is edited into, and data to check them.

    `cross` runs once for each window of audio, and turns the encoder's result into the keys and
    values of cross-attention. `step` runs once for each token, and takes those as inputs, though
    its `dtypes` do not list them. `encoded` has the first few positions of sample keys and values,
    by the names of those inputs, for checking the accuracy of `step`.
    """

    cross: Source
    step: StepModel
    encoded: Mapping[str, Array]


async def prepare_decoder(
    export: Export, length: int, encoded_length: int, ids: Sequence[int]
) -> WhisperDecoder:
    """Edit a Whisper export's decoder into models of fixed shapes, or fetch them from the cache.

    The result has two ONNX models, not yet compiled: one makes the keys and values of
    cross-attention, and the other runs one token. They take up to `length` tokens, and an encoder
    output of `encoded_length` positions. `ids` are sample tokens, which the result keeps for a
    later accuracy check.
    """
    return await in_turn(await offload(_decoder, export, length, encoded_length, ids))


def _decoder(
    export: Export, length: int, encoded_length: int, ids: Sequence[int]
) -> WhisperDecoder | Later[WhisperDecoder]:
    """Give the decoder of a Whisper `export`, edited to have fixed shapes, if the cache has it.

    On a miss it returns a `Later`: work that has not run yet, which edits the decoder in a child
    process and caches the result. The decoder takes up to `length` tokens and `encoded_length`
    encoder positions. `ids` are sample tokens for its accuracy check. This blocks.
    """
    first, step = _member(export.first_decoder), _member(export.decoder)
    digests = [
        {name: cache.sha256_of(file) for name, file in one.siblings.items()}
        for one in (first, step)
    ]

    def read(contents: Contents) -> WhisperDecoder:
        files = contents.files or {}
        cross, encoded = (b"".join(files[name].chunks()) for name in (_CROSS, _ENCODED))
        return WhisperDecoder(
            Source.of(cross)._replace(member=first),
            from_contents(contents, step),
            dict(np.load(io.BytesIO(encoded))),
        )

    def make(miss: Miss) -> WhisperDecoder:
        sources = Source.of_file(export.first_decoder), Source.of_file(export.decoder)
        doing, function = f"edit {step.label}", "aioqnn._compiler.tasks:edit_whisper"
        with child.scratch_folder() as scratch:
            (cross, onnx, model, encoded), modules = child.run(
                scratch, doing, function, *sources, length, encoded_length, ids
            )
        np.savez(saved := io.BytesIO(), **encoded)
        contents = as_contents(onnx, model)
        files = {_CROSS: Source.of(cross), _ENCODED: Source.of(saved.getvalue())}
        contents = contents._replace(files={**(contents.files or {}), **files})
        name = name_in_hub(step.label) or export.folder.name
        about = {"name": f"{name} (step)", "dims": {"length": length}}
        return read(miss.keep(contents, about, step.label, modules=modules))

    key = ["whisper", VERSION, length, encoded_length, ids, digests]
    return cached(key, make, read, fingerprinted=True)


def _member(path: Path) -> Member:
    """Tell an edited copy of the ONNX file at `path` where its weights are.

    The copy is not in the original's folder and holds no weights. It refers to the original file
    and its weight files by name. The `Member` that is returned gives the copy a name, and lists
    those files as if they lay beside it.
    """
    source, weights = files_of(path)
    return Member(f"{path.stem}.edited", source.label, {path.name: source, **weights})
