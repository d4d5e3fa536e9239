"""Tells from its files what kind of language model a folder holds. Every function here blocks."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .._model.source import is_clutter
from .._prepare import hub
from ..errors import ModelError, UnsupportedError
from ._bundle import Bundle
from ._compiled import MANIFEST, CompiledExport
from ._config import Config
from ._export import Export

_LARGEST_CONFIG = 1 << 20  # so as not to read tokenizers

_KINDS = (
    "Give the folder of an AI Hub bundle for Genie, or one that "
    "`optimum-cli export onnx --task text-generation-with-past` wrote."
)


BESIDE_AN_EXPORT = ["*config.json", "tokenizer.json", "special_tokens_map.json", "*.jinja"]


def find_model(given: str | os.PathLike[str]) -> Bundle | Export:
    """Find the language model at `given`, and read its configuration, or raise `ModelError`.

    `given` is a folder, or one ONNX file in a folder. From an ``hf://`` address, the files that are
    needed are downloaded first. The result is a `Bundle` for a folder of context binaries from
    Qualcomm AI Hub. It is an `Export` for an ONNX model, and its subclass `CompiledExport` for a
    folder that ``aioqnn compile`` wrote. A kind of model that aioqnn recognises but cannot run,
    such as one for ONNX Runtime GenAI, raises `UnsupportedError`.
    """
    folder, variant = local_files(given, [*BESIDE_AN_EXPORT, "*.json", "*_of_*.bin", "aioqnn_*"])
    if variant:
        return Export(variant, folder)
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        unpack = " Unpack it first." if folder.suffix.lower() == ".zip" and folder.exists() else ""
        raise ModelError(f"{folder} {what}.{unpack} {_KINDS}")
    if (folder / MANIFEST).exists():
        return CompiledExport(folder)
    if (config := genie_config(folder)) is not None:
        _fetch_named_in(config, given)
        return Bundle(config)
    if (folder / "genai_config.json").exists():
        raise UnsupportedError(
            f"{folder} is a model for ONNX Runtime GenAI, whose stages aioqnn does not drive. Run "
            f"it with onnxruntime-genai. Or, for aioqnn: {_KINDS[0].lower()}{_KINDS[1:]}"
        )
    if export := onnx_file_in(folder):
        return Export(export, folder)
    if _files(folder, "*_of_*.bin"):
        for path in _small_json(folder):
            Config.read(path)  # the one that is broken may be it
        raise ModelError(
            f"{folder} holds a bundle's binaries, and no configuration for Genie. Put the one that "
            "was published with them there, as genie_config.json."
        )
    if (folder / "config.json").exists():
        raise ModelError(
            f"{given} holds no ONNX file. If it is a language model for PyTorch, export it with "
            f"{export_command(given, 'text-generation-with-past')}, and give that folder."
        )
    raise ModelError(f"{given} holds no language model that aioqnn knows. {_KINDS}")


def _fetch_named_in(config: Config, given: str | os.PathLike[str]) -> None:
    """Download the files that a model's `config` names, if `given` is an ``hf://`` address.

    `given` is the model's folder, and `config` is its JSON file for Genie, Qualcomm's runtime for
    language models. A file counts as named if its name is anywhere in the text of `config`.
    """

    def named(paths: list[str]) -> list[str]:
        text = config.path.read_bytes()
        return [config.path.name, *(one for one in paths if Path(one).name.encode() in text)]

    hub.local_folder(given, named)


def export_command(given: str | os.PathLike[str], task: str) -> str:
    """The ``optimum-cli`` command that exports a PyTorch model to ONNX, to quote in an error.

    `task` is optimum's name for the kind of model. If `given` is an ``hf://`` address, the command
    names its repository, and otherwise it has the placeholder MODEL.
    """
    address = hub.address_of(given)
    model = address.repository if address else "MODEL"
    return f"`optimum-cli export onnx --model {model} --task {task} FOLDER`"


def local_files(given: str | os.PathLike[str], wanted: Sequence[str]) -> tuple[Path, Path | None]:
    """Give a model's folder on this machine, and the ONNX file that `given` names.

    The file is None if `given` does not name one, and then the folder may not exist. A named file
    that is missing raises `ModelError`. If the file is in a folder called ``onnx`` with no
    tokenizer.json, the model's folder is the one above.

    For an ``hf://`` address, it first downloads that file or else the main ONNX file, and the files
    that match the patterns in `wanted`.
    """
    path = Path(given)
    if path.suffix.lower() != ".onnx" or path.expanduser().is_dir():
        return hub.local_folder(given, [*wanted, (*hub.MAIN_MODEL, "*.onnx")]), None
    # The hub's repositories keep their ONNX files one folder below the configuration.
    if hub.address_of(given) is None:
        path = Path(os.path.abspath(path.expanduser()))
        if not path.is_file():
            raise ModelError(f"{path} does not exist. Check the path.")
    is_below = path.parent.name == "onnx" and not path.with_name("tokenizer.json").exists()
    top = path.parents[is_below]
    inside = path.relative_to(top)
    folder = hub.local_folder(top, [*wanted, glob.escape(inside.as_posix())])
    if not (folder / inside).is_file():
        raise ModelError(f"{given} does not exist. Check the path on the repository's page.")
    return folder, folder / inside


def onnx_file_in(folder: Path) -> Path | None:
    """Find the ONNX model in `folder`, or give None if there is none.

    The ``onnx`` subfolder is searched only if `folder` itself has no ONNX file. Among several it
    takes model.onnx, and raises `ModelError` if none has that name.
    """
    for place in (folder, folder / "onnx"):
        models = _files(place, "*.onnx")
        if chosen := [path for path in models if path.name == "model.onnx"] or models:
            if len(chosen) > 1:
                raise ModelError(
                    f"{place} holds several ONNX files: {', '.join(path.name for path in chosen)}. "
                    "Give the path of the one to run."
                )
            return chosen[0]
    return None


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not is_clutter(path.name))


def _small_json(folder: Path) -> list[Path]:
    files = filter(os.path.isfile, _files(folder, "*.json"))
    return [path for path in files if path.stat().st_size <= _LARGEST_CONFIG]


def genie_config(folder: Path) -> Config | None:
    """Read the JSON file in `folder` that configures Genie, Qualcomm's runtime for language models.

    It is genie_config.json, or else the one JSON file that has such content. The result is None if
    there is none, and several raise `ModelError`.
    """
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
