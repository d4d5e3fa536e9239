"""Writes a compiled model to a file of the user's."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from .._atomic import replacing
from .._formats import manifest
from .._formats.onnx.wrapping import wrapper_of
from .._formats.onnx.writer import Pieces
from .._model.model import Model
from .._model.parts import SplitModel, binaries_of
from .._model.sizes import Size, SizedModel, Sizes
from .._model.source import Source
from .._tasks.workers import check_wanted, offload
from ..errors import InputError, ModelError

# Beyond this the binary goes beside the model: protobuf ends at 2 GB, and copies all that it holds.
_MOST_EMBEDDED = 1 << 30


async def export(
    model: Model | SplitModel,
    path: str | os.PathLike[str],
    *,
    format: Literal["binary", "onnx"],
    embed: bool | None = None,
) -> tuple[Path, ...]:
    """Write a compiled model to `path`, and return the files that were written, with `path` first.

    `format` is "binary" for the bare context binary, which raises `InputError` for a model of
    several parts. It is "onnx" for an EPContext model, which also keeps the names of inputs,
    outputs and ops. Existing files are replaced, but one that the model was made from raises
    `InputError`.

    `embed` is only for an EPContext model. It says whether that holds its binaries, or names files
    beside it: ``<stem>_qnn.bin``, ``<stem>_qnn_2.bin`` and so on. By default they are embedded if
    they come to 1 GB or less. Binaries of nearly 2 GB or more are never embedded.
    """
    return await offload(_export, model, Path(path), format, embed)


def manifest_beside(path: Path) -> Path:
    """The path of the manifest that lists the files of a model that is compiled to `path`.

    It is in the same folder, and has the same stem: ``m.onnx`` gives ``m.aioqnn.json``.
    """
    return path.with_name(path.stem + manifest.SUFFIX)


def listed_files(path: Path) -> set[Path]:
    """The paths of the compiled files that the manifest at `path` lists. This blocks.

    Only files in the manifest's own folder count. The result is empty if the manifest is missing,
    damaged or of a later version.
    """
    try:
        names = manifest.read_manifest(Source.of_file(path)).files
    except ModelError:
        return set()
    return {path.parent / name for name in names if Path(name).name == name}


def remove_outdated(folder: Path, earlier: Iterable[Path], sources: Iterable[Path]) -> None:
    """Delete the files of an earlier compile that no manifest in `folder` lists now. This blocks.

    `earlier` has the paths that the replaced manifest listed. `sources` has the files that the new
    compile read, which are never deleted. A file that cannot be deleted stays, with no error.
    """
    listed = (file for one in folder.glob(f"*{manifest.SUFFIX}") for file in listed_files(one))
    kept = [*filter(os.path.exists, (*listed, *sources))]
    for file in earlier:
        with suppress(OSError, ValueError):
            if not any(map(file.samefile, kept)):
                file.unlink()


async def write_manifest(
    path: Path,
    name: str,
    model: Model | SplitModel | SizedModel,
    written: Mapping[Size, Sequence[Path]],
) -> None:
    """Write at `path` the JSON manifest that lets a folder of compiled files load as one model.

    The model will be called `name`. `written` holds the files that each size of `model` was written
    to, with its main file first. A model of one size has the single key ``()``.
    """
    models = {size: files[0].name for size, files in written.items()}
    names = [file.name for files in written.values() for file in files]
    made = manifest.Manifest(name, Sizes(name, {}, {}, {}), models, names, {}, {}, model.accuracy)
    if isinstance(model, SizedModel):
        made = made._replace(sizes=model.sizes, cuts=model.cuts, padding=model.padding)
    await offload(write_files, {path: [made.to_bytes()]})


def _export(
    model: Model | SplitModel, path: Path, format: str, embed: bool | None
) -> tuple[Path, ...]:
    if isinstance(model, SplitModel) and format == "binary":
        raise InputError(
            f"{model.name} has several parts, or parts for the CPU, which a bare context binary "
            "cannot hold. Write an EPContext model: end the name in .onnx."
        )
    files: dict[Path, Iterable[Any]] = {}
    if isinstance(model, Model) and format == "binary":
        files[path] = model.binary.chunks()
    else:
        binaries = [one.binary for one in binaries_of(model)]
        size = sum(binary.size for binary in binaries)
        if embed is None or size >= 2 * _MOST_EMBEDDED - (64 << 20):
            embed = size <= _MOST_EMBEDDED
        payloads: list[str | Pieces] = []
        for number, binary in enumerate(binaries, 1):
            if embed:
                payloads.append([*binary.chunks()])
            else:
                payloads.append(name := f"{path.stem}_qnn{f'_{number}' if number > 1 else ''}.bin")
                files[path.parent / name] = binary.chunks()
        files[path] = wrapper = wrapper_of(model, payloads)
        if sum(map(len, wrapper)) >= 2 * _MOST_EMBEDDED:
            raise ModelError(
                f"{path} would hold over 2 GB, which an ONNX file cannot. Pass --no-embed, and "
                "if its weights for the host are that large, load the source model instead."
            )
    for target in filter(os.path.exists, files):
        if any(origin.exists() and origin.samefile(target) for origin in model.origins):
            raise InputError(f"{target} is part of the model itself. Write to another name.")
    write_files(files)
    return tuple(reversed(files))


def write_files(files: Mapping[Path, Iterable[Any]]) -> None:
    """Write each path in `files` from its chunks of bytes. This blocks.

    Each file is written whole or not at all. One that cannot be written raises `ModelError`, and
    those before it stay.
    """
    for target, chunks in files.items():
        try:
            with replacing(target) as file:
                for chunk in chunks:
                    check_wanted()
                    file.write(chunk)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{target} cannot be written: {getattr(error, 'strerror', error)}. "
                "Name a file in a folder that exists, is writable and has room."
            ) from None
