"""Tells from its files what kind of Whisper model a folder holds. Every function here blocks."""

import os
from pathlib import Path
from typing import NamedTuple

from .._model.source import files_under, is_clutter
from .._prepare import hub
from .._words import listed
from ..errors import ModelError
from ._vocabulary import FILES

_ENCODER, _MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
_SEPARATE = "decoder_model.onnx", "decoder_with_past_model.onnx"
#: A compiled model's ONNX file comes first, since it points to the binary beside it.
_COMPILED = ".onnx", ".bin", ".zip", ".dlc"
_KINDS = (
    "Give a folder that `optimum-cli export onnx --task automatic-speech-recognition-with-past` "
    "wrote, or one with AI Hub's compiled Whisper encoder and decoder."
)


class Export(NamedTuple):
    """The paths of the `folder` and the ONNX files of a Whisper export from Hugging Face's optimum.

    Beside the `encoder` it has two decoders. `first_decoder` takes no KV cache, and `decoder` does.
    If the export merges the two in one file, both are that file.
    """

    folder: Path
    encoder: Path
    first_decoder: Path
    decoder: Path


class Compiled(NamedTuple):
    """The paths of the compiled Whisper encoder and decoder in a folder from Qualcomm AI Hub."""

    folder: Path
    encoder: Path
    decoder: Path


def recognise(given: str | os.PathLike[str]) -> Export | Compiled:
    """Find the Whisper model's files in the folder `given`, or raise `ModelError`.

    The result holds their paths. It is an `Export` for ONNX files from Hugging Face's optimum, and
    a `Compiled` for a compiled encoder and decoder from Qualcomm AI Hub. If `given` is an ``hf://``
    address, the files that are needed are downloaded first.
    """

    def wanted(names: list[str]) -> list[str]:
        settings = [name for name in ("config.json", *FILES) if name in names]
        return [*settings, *_models_among(names, given)]

    folder = hub.local_folder(given, wanted)
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        raise ModelError(f"{folder} {what}. {_KINDS}")
    names = [Path(name).as_posix() for name in files_under(folder)]
    models = [folder / name for name in _models_among(names, folder)]
    return Export(folder, *models) if len(models) == 3 else Compiled(folder, *models)


def _models_among(names: list[str], label: object) -> list[str]:
    """Pick Whisper's model files from `names`, the relative paths of the files in a folder.

    For optimum's export it gives three: the encoder, and the decoders without and with a KV cache,
    which may be one file. For AI Hub's it gives two: the encoder and the decoder. If one is missing
    it raises `ModelError`, in which `label` names the folder.
    """
    for place in ("", "onnx/"):  # the hub's repositories keep their ONNX files one folder down
        if place + _ENCODER not in names:
            continue
        # The merged decoder comes first, since it is half as much to download.
        for decoders in ((_MERGED, _MERGED), _SEPARATE):
            paths = [place + name for name in (_ENCODER, *decoders)]
            if not (missing := [path for path in paths if path not in names]):
                return paths
        raise ModelError(
            f"{label} lacks {' and '.join(missing)}, and has no {place}{_MERGED}. {_KINDS}"
        )
    return [_compiled(part, names, label) for part in ("encoder", "decoder")]


def _compiled(part: str, names: list[str], label: object) -> str:
    """Pick from `names` the one compiled model with `part`, "encoder" or "decoder", in its path.

    `names` are the paths of a folder's files. An ONNX file is preferred, then a context binary, a
    ZIP or a DLC. If there is none, or there are several of the most preferred kind that is present,
    it raises `ModelError`, in which `label` names the folder.
    """
    named = sorted(name for name in names if part in name.lower() and not is_clutter(name))
    for suffix in _COMPILED:
        if len(found := [name for name in named if name.lower().endswith(suffix)]) > 1:
            raise ModelError(f"{label} holds several {part}s: {listed(found)}. Leave one there.")
        if found:
            return found[0]
    raise ModelError(f'{label} holds no model with "{part}" in its name. {_KINDS}')
