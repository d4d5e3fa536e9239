"""Finds the one model in a downloaded ZIP archive, or in the folder that it unpacks to.

A ZIP's files are unpacked into one entry of the cache, which is a single file. So they are evicted,
cleared and held open like any compiled model, and no name from the archive is used as a path in the
cache.
"""

import posixpath
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._cache import folder as cache
from .._cache.entry import Contents
from .._formats import manifest, zips
from .._formats.onnx.epcontext import contexts_in
from .._formats.onnx.reader import Node, reading
from .._formats.recognise import recognise
from .._model.model import Stages
from .._model.source import (
    Member,
    Source,
    files_under,
    is_clutter,
    plain_path,
    point_at_models,
    spellings,
)
from .._subprocess.limit import Later
from .._tasks.workers import check_wanted
from .._words import DOWNLOAD_AGAIN, listed
from ..errors import ModelError
from .cached import Miss, cached

#: Part of the key of an unpacked ZIP's entry.
VERSION = 2
MAX_FILES = 1000
MAX_SIZE = 16 << 30
#: Weights hardly compress, so a ZIP that unpacks to over `_SMALL` may grow only this many times.
MAX_GROWTH = 100

_SMALL = 256 << 20
_PIECE = 1 << 20
_LANGUAGE_MODELS = ("genie_config.json", "genai_config.json", "aioqnn_generator.json")


def in_folder(folder: Path) -> Source:
    """Find the file of the one model in `folder` or its subfolders, and return its source.

    Files that the model refers to, such as its weights, do not count as models. It raises
    `ModelError` if there is none, or several.
    """

    def file(name: str) -> Source:
        return Source.of_file(folder / name)

    names = [Path(name).as_posix() for name in files_under(folder)]
    return file(_choose(names, file, f"{folder} is a folder", ""))


def in_zip(source: Source, digest: str | None, stages: Stages) -> Source:
    """Unpack the ZIP archive `source` into the cache if need be, and return the model in it.

    Raises `ModelError` if it holds no model, or several. `digest` is the archive's SHA-256, or None
    if that is not known yet. The time of each step is added to `stages`.
    """

    def unpack(miss: Miss) -> Contents:
        with stages.timing("store"):
            return _unpack(source, miss)

    with stages.timing("hash"):
        key = ["zip", VERSION, digest or cache.sha256_of(source)]
    found = cached(key, unpack, lambda entry: entry, stages=stages)
    if isinstance(found, Later):  # it starts no child process, so it need not wait for a turn
        found = found.work()
    files = found.files or {}

    def member(name: str) -> Source:
        return files[name]._replace(member=Member(name, f"{name} in {source.label}"))

    chosen = _choose(files, member, f"{source.label} is a ZIP archive", "Unpack it. ")
    model, (folder, name) = member(chosen), posixpath.split(chosen)
    siblings = {one: member(at) for one, at in _files_of(model, folder, files).items()}
    return model._replace(member=Member(name, model.label, siblings))


def _choose(names: Iterable[str], file: Callable[[str], Source], what: str, unpack: str) -> str:
    """Return the one of the files `names` that is the model. `file` gives the source for a name.

    A .bin file that an ONNX model refers to counts as part of that model. If there is no model, or
    several, this raises `ModelError`. Its message starts with `what`, such as "x.zip is a ZIP
    archive", and `unpack` is the advice to unpack it, or is empty for a folder.
    """
    names = list(names)
    found = candidates_among(names, what, unpack)
    if wrapper := next((name for name in found if name.lower().endswith(".onnx")), None):
        own = _files_of(file(wrapper), posixpath.dirname(wrapper), names).values()
        found = [name for name in found if name not in own]
    if len(found) > 1:  # a .bin may as well hold labels or samples
        found = [name for name in found if not _is_bin(name) or _is_a_model(file(name))] or found
    if len(found) > 1:
        raise ModelError(f"{what} with several models. {unpack}{point_at_models(found)}")
    return found[0]


def candidates_among(names: list[str], what: str, unpack: str) -> list[str]:
    """Return the files among `names` that may be the model, judging by their names alone.

    They are at most one ONNX or DLC file, which comes first, and any .bin files but PyTorch's
    weights. Hidden files are left out. The manifest that ``aioqnn compile`` wrote stands for its
    files, and is returned alone.

    It raises `ModelError` if the names show no model, a language model, or more than one ONNX file,
    DLC file or manifest. Its message starts with `what`, such as "x.zip is a ZIP archive", and
    `unpack` is the advice to unpack it, or is empty for a folder.
    """
    names = [name for name in names if not is_clutter(name)]
    if config := next((one for one in names if posixpath.basename(one) in _LANGUAGE_MODELS), None):
        raise ModelError(
            f"{what} with a language model in it ({config}), which is several graphs. {unpack}"
            "Give the folder of that file to aioqnn.open_generator."
        )
    # Never a model library: loading one runs its code, which its user should choose to do.
    graphs = [name for name in names if name.lower().endswith((".onnx", ".dlc"))]
    binaries = [name for name in names if _is_bin(name) and "pytorch_model" not in name]
    if manifests := [name for name in names if name.endswith(manifest.SUFFIX)]:
        # A manifest stands for its files, which `aioqnn compile` has named after it.
        stems = tuple(name.removesuffix(manifest.SUFFIX) for name in manifests)
        graphs, binaries = manifests + [one for one in graphs if not one.startswith(stems)], []
        if len(graphs) > 1:
            raise ModelError(f"{what} with several models. {unpack}Load one: {listed(graphs)}.")
    if len(graphs) > 1:
        raise ModelError(f"{what} with several models. {unpack}{point_at_models(graphs)}")
    if not graphs + binaries:
        raise ModelError(f"{what}. {unpack}{point_at_models(names)}")
    return graphs + binaries


def _is_bin(name: str) -> bool:
    return name.lower().endswith(".bin")


def _is_a_model(source: Source) -> bool:
    with suppress(ModelError), source.open() as view:
        return recognise(view, source.label) in ("context binary", "DLC")
    return False


def _files_of(model: Source, folder: str, names: Collection[str]) -> dict[str, str]:
    """Find the files that `model` refers to, such as weights, among a download's paths `names`.

    `folder` is the model's own folder in the download. The result maps each path that the model
    gives to its match in `names`, and leaves out those that have none.
    """
    found: dict[str, str] = {}
    for wanted in files_named_in(model):
        places = (plain_path(posixpath.join(folder, one)) for one in spellings(wanted))
        if place := next((one for one in places if one in names), None):
            found[wanted] = place
    return found


def files_named_in(source: Source) -> set[str]:
    """The files that the ONNX model or manifest in `source` refers to, as relative paths.

    A manifest is the index of a folder that ``aioqnn compile`` wrote. The files are weights,
    context binaries and the models of each size. Other formats refer to none.
    """
    with source.open() as view:
        if (kind := recognise(view, source.label)) == "manifest":
            return set(map(plain_path, manifest.read_manifest(source).files))
        if kind != "ONNX":
            return set()
        with reading(view, source.label) as model:
            names = [*model.weight_files(), *map(_file_named_by, contexts_in(model))]
    return {plain_path(name) for name in names if name}


def _file_named_by(context: Node) -> str | None:
    """The file that holds an EPContext node's binary, or None if the binary is embedded."""
    attributes = context.attributes()
    mode, payload = attributes.get("embed_mode"), attributes.get("ep_cache_context")
    return payload.text(4) if payload and mode and not mode.integer(3) else None


def _unpack(source: Source, miss: Miss) -> Contents:
    """Unpack the ZIP archive `source` into a new cache entry, and return that entry's contents.

    `miss` is the locked place in the cache where the entry is to be written.
    """
    label = source.label
    with source.open() as view, zips.opened(view, label) as archive:
        members = [one for one in archive.infolist() if not one.filename.endswith("/")]
        _check_limits(members, source)
        named = {_inside(zips.name_of(one), label): one for one in members}
        candidates_among(list(named), f"{label} is a ZIP archive", "Unpack it. ")
        files: dict[str, Source] = {
            name: _Packed.of_member(archive, one, source)
            for name, one in named.items()
            if not is_clutter(name)
        }
        about = {"name": source.name, "backend": "unpacked ZIP"}
        contents = Contents(Source.of(b""), files=files)
        return miss.keep(contents, about, label, done="unpacked")


def unpack_to(folder: Path, source: Source, marker: str) -> Path | None:
    """Unpack one folder of the ZIP `source` into `folder`: the one with a file named `marker`.

    That file and those beside it are unpacked, but no subfolders and no hidden files. Returns
    `folder`, or None if the archive does not hold exactly one file of that name. It raises
    `ModelError` if the archive is damaged, is past the limits on files and size, or has a path that
    leads out of its folder.
    """
    with source.open() as view, zips.opened(view, source.label) as archive:
        members = [one for one in archive.infolist() if not one.filename.endswith("/")]
        named = {_inside(zips.name_of(one), source.label): one for one in members}
        found = [
            name for name in named if posixpath.basename(name) == marker and not is_clutter(name)
        ]
        if len(found) != 1:
            return None
        _check_limits(members, source)
        for name, member in named.items():
            inside, own = posixpath.split(name)
            if inside == posixpath.dirname(found[0]) and not is_clutter(own):
                with (folder / own).open("wb") as file:
                    file.writelines(_Packed.of_member(archive, member, source).chunks())
    return folder


def _check_limits(members: list[zipfile.ZipInfo], source: Source) -> None:
    """Raise `ModelError` if the `members` of a ZIP are too many, too large or unreadable.

    `source` is the archive, whose own size limits what they may unpack to. A member is unreadable
    if it needs a password, or is compressed in another way than Deflate.
    """
    size = sum(one.file_size for one in members)
    most = min(MAX_SIZE, max(_SMALL, MAX_GROWTH * source.size))
    if len(members) > MAX_FILES:
        fault = f"holds {len(members):,} files, over the limit of {MAX_FILES:,}"
    elif size > most:
        fault = f"unpacks to {size:,} bytes, over the limit of {most:,} for one of its size"
    elif any(one.flag_bits & 1 or one.compress_type not in zips.METHODS for one in members):
        fault = "needs a password, or is packed in another way than Deflate"
    else:
        return
    raise ModelError(
        f"{source.label} is a ZIP archive that {fault}. If you trust it, unpack it yourself and "
        "load the folder."
    )


def _inside(name: str, label: str) -> str:
    """Return a file's `name` from a ZIP archive as a normalized relative path.

    It raises `ModelError`, in which `label` names the archive, if the path could leave the folder
    that it is unpacked in. That matters because the compiler gets the model's files under these
    names, in a scratch folder.
    """
    plain, parts = plain_path(name), name.replace("\\", "/").split("/")
    # Any part may be the first of a path from the model's folder, and so name a drive.
    if plain.startswith("/") or any(part == ".." or part[1:2] == ":" for part in parts):
        raise ModelError(
            f"{label} is a ZIP archive with a file that could land outside its folder, "
            f"{name[:300]!r}. {DOWNLOAD_AGAIN}"
        )
    return plain


class _Packed(Source):
    """A source for one file inside a ZIP archive, which is decompressed as it is read.

    It is made by `of_member`, and the archive must still be open when it is read.
    """

    _archive: zipfile.ZipFile
    _info: zipfile.ZipInfo
    _whole: Source

    @classmethod
    def of_member(cls, archive: zipfile.ZipFile, info: zipfile.ZipInfo, whole: Source) -> "_Packed":
        packed = cls(None, None, (), 0, info.file_size)
        packed._archive, packed._info, packed._whole = archive, info, whole
        return packed

    def chunks(self) -> Iterator[bytes]:
        with self._archive.open(self._info) as file:
            for done in range(0, self.size, _PIECE):
                check_wanted()
                if len(piece := file.read(_PIECE)) != min(_PIECE, self.size - done):
                    raise EOFError
                yield piece
        self._whole.check_unchanged()  # or the entry would not be what its key says

    @contextmanager
    def open(self, *, private: bool = False) -> Iterator[memoryview]:
        yield memoryview(b"".join(self.chunks()))
