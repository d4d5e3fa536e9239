"""Tells from its content what kind of language model a folder holds. Everything here blocks."""

import os
from contextlib import suppress
from pathlib import Path

from .._model.source import is_clutter
from ..errors import ModelError, UnsupportedError
from ._bundle import Bundle
from ._config import Config
from ._export import Export

_LARGEST_CONFIG = 1 << 20  # so as not to read tokenizers

_KINDS = (
    "Give the folder of an AI Hub bundle for Genie, or one that "
    "`optimum-cli export onnx --task text-generation-with-past` wrote."
)


def recognise(folder: Path) -> Bundle | Export:
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        unpack = " Unpack it first." if folder.suffix.lower() == ".zip" and folder.exists() else ""
        raise ModelError(f"{folder} {what}.{unpack} {_KINDS}")
    if (config := _genie_config(folder)) is not None:
        return Bundle(config)
    if (folder / "genai_config.json").exists():
        raise UnsupportedError(
            f"{folder} is a model for ONNX Runtime GenAI, whose stages aioqnn does not drive. Run "
            f"it with onnxruntime-genai. Or, for aioqnn: {_KINDS[0].lower()}{_KINDS[1:]}"
        )
    # The hub's repositories keep their ONNX files one folder down.
    for place in (folder, folder / "onnx"):
        models = _files(place, "*.onnx")
        if chosen := [path for path in models if path.name == "model.onnx"] or models:
            if len(chosen) > 1:
                raise ModelError(
                    f"{place} holds several ONNX files: {', '.join(path.name for path in chosen)}. "
                    f"Name the one to run model.onnx. {_KINDS}"
                )
            return Export(chosen[0], folder)
    if _files(folder, "*_of_*.bin"):
        for path in _small_json(folder):
            Config.read(path)  # the one that is broken may be it
        raise ModelError(
            f"{folder} holds a bundle's binaries, and no configuration for Genie. Put the one that "
            "was published with them there, as genie_config.json."
        )
    raise ModelError(f"{folder} holds no language model that aioqnn knows. {_KINDS}")


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not is_clutter(path.name))


def _small_json(folder: Path) -> list[Path]:
    files = filter(os.path.isfile, _files(folder, "*.json"))
    return [path for path in files if path.stat().st_size <= _LARGEST_CONFIG]


def _genie_config(folder: Path) -> Config | None:
    if (usual := folder / "genie_config.json").exists():
        return Config.read(usual)
    found = []
    for path in _small_json(folder):
        with suppress(ModelError):  # a vocabulary has "dialog" too
            if "engine" in (config := Config.read(path))["dialog"]:
                found.append(config)
    if len(found) > 1:
        names = ", ".join(config.path.name for config in found)
        raise ModelError(
            f"{folder} has several configurations for Genie: {names}. "
            "Name the one to use genie_config.json."
        )
    return found[0] if found else None
