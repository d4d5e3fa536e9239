"""The bytes of a model, in a file or in memory."""

import itertools
import mmap
import os
import posixpath
import re
import stat
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from .._windows import open_removable
from .._words import listed
from ..errors import InputError, ModelError
from . import links

#: What `Backend.load` takes: a path, or a model's bytes.
ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"

_CHUNK = 1 << 20
MODEL_SUFFIXES = (".onnx", ".bin", ".dlc", ".so", ".dll")
_MOST_FOLDERS = 200
# Threads share the position in a file that is held open. Windows has no pread, which does without
# the position, and its mmap moves it.
_SEEKING = threading.Lock() if os.name == "nt" else nullcontext()


class _Descriptor:
    """An open file descriptor, which is closed when no `Source` refers to it any more."""

    def __init__(self, file: BinaryIO) -> None:
        self.number = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.number).atexit = False


class Member(NamedTuple):
    """Describes a file that is not in a folder on disk, such as one inside a ZIP.

    `name` is its path in the archive, and `label` is what errors call it. `siblings` has the files
    beside it, such as its weights, by their paths from its own folder.
    """

    name: str
    label: str
    siblings: Mapping[str, "Source"] = {}


class Source(NamedTuple):
    """A range of bytes in a file or in memory, which holds a model or a piece of one.

    They are the `size` bytes from the offset `start`, either of the file at `path` or of the buffer
    `data`. The other of those two is None. `member` is set for a file that came out of an archive,
    and has its name there and the files beside it.

    A file is opened again for each read, unless `held` has made a source that keeps it open in
    `descriptor`. `stamp` has the file's inode, size and modification time, so that a read notices
    if it has changed.
    """

    path: Path | None
    data: memoryview | None
    stamp: tuple[int, ...]
    start: int
    size: int
    descriptor: _Descriptor | None = None
    member: Member | None = None

    @classmethod
    def of(cls, given: object) -> "Source":
        """Make a source from `given`, which is a path, a bytes-like object or a source already.

        A buffer that its owner could still change, such as a bytearray, is copied. It raises
        `ModelError` for a path that is not a readable file, and `InputError` for any other type.
        """
        if isinstance(given, Source):
            return given
        if isinstance(given, str | os.PathLike):
            return cls.of_file(Path(os.path.expanduser(os.fsdecode(given))))
        try:
            view = memoryview(given)  # type: ignore[arg-type]
        except TypeError:
            methods = (name for name in ("SerializeToString", "read") if hasattr(given, name))
            hint = "".join(f" Pass what its .{name}() gives." for name in methods)
            raise InputError(
                f"a model is given as a path or as bytes, not as {type(given).__name__}.{hint}"
            ) from None
        if not isinstance(given, bytes):
            # It is read again after an NPU restart, by when its owner may have changed it.
            with view:
                view = _copy(view)
        return cls(None, view, (), 0, len(view))

    @classmethod
    def of_file(cls, path: Path) -> "Source":
        whole = absolute(path)
        try:
            status = path.stat()
        except FileNotFoundError:
            raise ModelError(_missing(path)) from None
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from None
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(f"{path} is a folder. {point_at_models(files_under(path))}")
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file. Read it, and load the bytes.")
        return cls(whole, None, _stamp(status), 0, status.st_size)

    @property
    def name(self) -> str:
        return name_of(self.member.name if self.member else self.path)

    @property
    def label(self) -> str:
        """The name for this source in error messages, which is usually its path."""
        if self.member:
            return self.member.label
        return str(self.path) if self.path else "the model given as bytes"

    def held(self, *, ours: bool = False) -> "Source":
        """Return a source that keeps the file open, and so outlasts its removal or replacement.

        Bytes in memory, and a source that is held already, are returned as they are. So is any
        source on Windows, where other programs could not replace an open file, unless `ours` says
        that the file is one of the cache's own.
        """
        if self.path is None or self.descriptor or (os.name == "nt" and not ours):
            return self
        with self._file() as file:
            return self._replace(descriptor=_Descriptor(file))

    def part(self, start: int, size: int) -> "Source":
        """A source for the `size` bytes that begin at the offset `start` within this source."""
        return self._replace(start=self.start + start, size=size)

    @contextmanager
    def open(self, *, private: bool = False) -> Iterator[memoryview]:
        """Give the source's bytes as a read-only memoryview, for the length of the block.

        A file is mapped, so only the pages that are used are read. With `private`, C code may write
        to the bytes without changing the file or any other view.
        """
        if self.data is not None or not self.size:
            view = (self.data or memoryview(b""))[self.start : self.start + self.size]
            yield _copy(view) if private else view
            return
        with self._file() as file, _SEEKING:
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
            mapped = mmap.mmap(file.fileno(), 0, access=access)
        view = memoryview(mapped)[self.start : self.start + self.size].toreadonly()
        try:
            yield view
        finally:
            # A traceback may still hold a slice: then the mapping goes when that does.
            with suppress(BufferError):
                view.release()
                mapped.close()

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the bytes in pieces. A file is read, not mapped, so that memory does not grow."""
        if self.data is not None:
            yield self.data[self.start : self.start + self.size]
            return
        with self._file() as file:
            for done in range(0, self.size, _CHUNK):
                yield _read_at(file, self.start + done, min(_CHUNK, self.size - done))

    def sha256(self) -> str:
        import hashlib

        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def on_disk(self, folder: Path) -> "Source":
        """Return a source with these bytes that a child process can open by its path.

        Bytes in memory are written to a file in `folder`. So is a member of an archive, with the
        files beside it. A source that is an ordinary file is returned as it is.
        """
        if self.member:
            folder /= "unpacked"
            for name, source in {**self.member.siblings, self.member.name: self}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    file.writelines(source.chunks())
            return Source.of_file(folder / self.member.name)
        if self.path:
            return self
        with self.open() as view:
            (folder / "model").write_bytes(view)
        return Source.of_file(folder / "model")

    def check_unchanged(self) -> None:
        """Raise `ModelError` if the file has changed or gone since this source was made.

        Bytes in memory always pass. So does a file that was only removed or replaced while this
        source holds it open, since its bytes can still be read.
        """
        if self.path:
            with self._file():
                pass

    def has_changed(self) -> bool:
        """Whether the source's file has been written over or removed, so its bytes are lost.

        It is False for bytes in memory, and for a file that was removed while this source holds it
        open.
        """
        if self.path is None:
            return False
        try:
            status = os.fstat(self.descriptor.number) if self.descriptor else self.path.stat()
        except OSError as error:  # any other is reported when the file is read
            return isinstance(error, FileNotFoundError)
        return _stamp(status) != self.stamp

    def beside(self, name: str, what: str) -> "Source":
        """Find the file that this model refers to by the relative path `name`, such as its weights.

        It raises `ModelError` if the file is missing, if it is outside the model's folder or
        archive, or if the model was given as bytes. A link may lead out of the folder only to the
        same repository's files in Hugging Face's cache. If the model is a link itself, its target's
        folder counts as its own too. `what` says what the file holds, for the error.
        """
        if self.member:
            if found_in_zip := self.member.siblings.get(plain_path(name)):
                return found_in_zip
            raise ModelError(
                f'{self.label} keeps its {what} in "{name}", which is not beside it in that '
                "archive. Download the whole model again."
            )
        if self.path is None:
            raise ModelError(
                f'{self.label} keeps its {what} in a separate file, "{name}". '
                "Load the model by its path, so that the file can be found."
            )
        parts = name.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or ":" in parts[0][1:2] or "\0" in name:
            raise ModelError(
                f"{self.label} points outside its folder, at {name!r}, for its {what}, and that "
                "is not followed. Export the model again with the file beside it."
            )
        # Where the model is a link, its files are beside the link (in a hub's cache) or its target.
        folders = self.path.parent, *(step.parent for step in links.chain_of(self.path)[1:])
        places = [folder / one for folder in folders for one in spellings("/".join(parts))]
        if (found := next(filter(os.path.exists, places), None)) is None:
            raise ModelError(
                f"{self.label} keeps its {what} in {places[0]}, which is missing. "
                "Download or copy that file too, under that name."
            )
        if not links.belongs_to(found, self.path):
            real = os.path.realpath(found)
            raise ModelError(
                f"{self.label} keeps its {what} in {found}, a link that points outside its "
                f"folder, at {real}, and that is not followed. Put the file itself there."
            )
        return Source.of_file(found)

    def real_files(self, names: Iterable[str], what: str) -> tuple[Path, dict[str, str]]:
        """Find the files that this model refers to by `names`, and resolve their symbolic links.

        Returns a folder that holds all the real files, and for each name the real file's path
        relative to that folder. `what` says what the files hold, such as "weights", for errors.
        """
        found = {name: self.beside(name, what).path for name in names}
        real = {name: Path(os.path.realpath(path)) for name, path in found.items() if path}
        folder = Path(os.path.realpath(self.path.parent if self.path else ""))
        if not all(path.is_relative_to(folder) for path in real.values()):
            folder = Path(os.path.commonpath([path.parent for path in real.values()]))
        return folder, {name: path.relative_to(folder).as_posix() for name, path in real.items()}

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        assert self.path
        try:
            held = self.descriptor
            number = held.number if held else open_removable(self.path, os.O_RDONLY)
            with open(number, "rb", buffering=0, closefd=not held) as file:
                if _stamp(os.fstat(file.fileno())) != self.stamp:
                    raise ModelError(f"{self.path} has changed since it was read. Load it again.")
                yield file
        except FileNotFoundError:
            raise ModelError(f"{self.path} has gone since it was read. Load it again.") from None
        except OSError as error:
            raise _unreadable(self.path, error) from None


def absolute(path: Path) -> Path:
    """Make a path absolute. It raises `ModelError` if that needs a working folder that is gone."""
    try:
        return path.absolute()
    except OSError:
        raise ModelError(
            f"{path} is a relative path, and the working folder has been deleted. "
            "Give the whole path, or change to a folder that exists."
        ) from None


def plain_path(name: str) -> str:
    """Normalize a relative path that a model or an archive gives, with forward slashes."""
    return posixpath.normpath(name.replace("\\", "/"))


def spellings(name: str) -> list[str]:
    """List a file name as given, then in Unicode's composed and decomposed forms, without repeats.

    A file may be stored under either: macOS stores an accent after its letter.
    """
    composed, decomposed = unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return list(dict.fromkeys([name, composed, decomposed]))


def is_clutter(name: str) -> bool:
    """Whether a relative path is a hidden file or in a hidden folder, as `._x.onnx` or `.git/x` is.

    That is so if any part of it starts with a dot, or is the `__MACOSX` folder of an archive.
    """
    return any(part == "__MACOSX" or part.startswith(".") for part in plain_path(name).split("/"))


def name_of(source: object) -> str:
    """The default name for a model: the stem of its path, or "model" if `source` is not a path."""
    if not isinstance(source, str | os.PathLike):
        return "model"
    # A file's name need not be Unicode, and a span's must be.
    return os.fsencode(Path(os.fsdecode(source)).stem).decode("utf-8", "replace")


def point_at_models(files: list[str]) -> str:
    """A sentence for an error that lists the likely models among the `files` of a folder or ZIP.

    If none of them looks like a model, it says so.
    """
    models = sorted(file for file in files if file.lower().endswith(MODEL_SUFFIXES))
    models = [file for file in models if "pytorch_model" not in file]  # weights without a graph
    models = [file for file in models if not is_clutter(file)]
    if not models:
        return f"It holds no file that looks like a model ({', '.join(MODEL_SUFFIXES)})."
    return f"Load one of the model files in it: {listed(models)}."


def files_under(folder: Path) -> list[str]:
    """List the files below a folder, by relative path. Only the first 200 folders are searched.

    Hidden folders such as .git are skipped, since they would use up that limit.
    """
    found: list[str] = []
    for at, folders, files in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        folders[:] = [one for one in folders if not is_clutter(one)]
        found += (str(Path(at, file).relative_to(folder)) for file in files)
    return found


def _read_at(file: BinaryIO, start: int, size: int) -> bytes:
    """Read `size` bytes from the offset `start`, even while other threads read the same file."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), size, start)
    with _SEEKING:
        file.seek(start)
        return file.read(size)


def _copy(view: memoryview) -> memoryview:
    """A read-only copy of a buffer. NumPy makes it, since it releases the GIL meanwhile."""
    return np.array(view, order="C").reshape(-1).view(np.uint8).data.toreadonly()


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _unreadable(path: Path, error: Exception) -> ModelError:
    cause = getattr(error, "strerror", None) or error
    return ModelError(f"{str(path)[:500]} cannot be read: {cause}. Check the path and permissions.")


def _names_no_file(path: Path) -> bool:
    """Whether a path looks more like a model's name on Hugging Face than like a file.

    That is so if it has no model file's suffix, and lies in a folder that does not exist.
    """
    return path.suffix.lower() not in MODEL_SUFFIXES and not path.parent.exists()


def _missing(path: Path) -> str:
    """The error message for a path that does not exist, with a guess at what was meant."""
    import difflib

    if path.is_symlink():
        return f"{path} is a link to {path.readlink()}, which does not exist. Download it again."
    if str(path).startswith(("http:", "https:")):
        return (
            "aioqnn does not download models from a URL. Download the file and load it by its "
            "path, or name one on Hugging Face as hf://OWNER/NAME/PATH."
        )
    if re.fullmatch(r"[\w-]+/[\w.-]+", path.as_posix()) and _names_no_file(path):
        return (
            f"{path.absolute()} does not exist. If that is a model on Hugging Face, give it as "
            f"hf://{path.as_posix()}."
        )
    near = []
    with suppress(OSError):
        near = difflib.get_close_matches(path.name, os.listdir(path.parent)[:5000], n=1, cutoff=0.7)
    hint = f'Did you mean "{near[0]}"?' if near else "Check the path."
    return f"{path.absolute()} does not exist. {hint}"
