"""Atomic file writes: neither a failure nor another process ever sees half a file."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".part"

_unfinished: dict[Path, BinaryIO | None] = {}


@contextmanager
def replacing(
    path: Path, last_step: AbstractContextManager[None] | None = None, *, durable: bool = True
) -> Iterator[BinaryIO]:
    """Open a file for writing that atomically replaces `path` when the block ends without an error.

    The final rename happens inside the context manager `last_step`, which can raise to prevent it.
    Unless `durable` is false, this waits until the disk has the bytes. A file whose reader notices
    damage and makes it again, as the cache's do, can be spared that wait.
    """
    partial = _partial_name(path)
    try:
        _unfinished[partial] = None
        nameless = _open_nameless(path.parent)
        with nameless or partial.open("xb") as file:
            _unfinished[partial] = file
            _copy_mode(path, file)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if nameless:
                _give_name(nameless, partial, path)
        with last_step or nullcontext():
            _replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
        _unfinished.pop(partial, None)


def remove(path: Path) -> None:
    """Remove a file, even if it is still open somewhere, and free its name at once.

    Windows can keep the name taken until the file is closed, so there it is renamed first.
    """
    if sys.platform != "win32":
        path.unlink()
        return
    aside = path.rename(_partial_name(path))
    with suppress(OSError):  # while it is mapped
        aside.unlink()


def _replace(partial: Path, path: Path) -> None:
    try:
        partial.replace(path)
    except PermissionError:
        # Windows replaces no open file, but the cache's are opened so that they can be moved.
        if sys.platform != "win32" or not path.is_file() or not os.access(path, os.W_OK):
            raise
        aside = path.rename(_partial_name(path))
        try:
            partial.replace(path)
        except OSError:
            aside.rename(path)
            raise
        with suppress(OSError):
            aside.unlink()


def _partial_name(path: Path) -> Path:
    # File systems limit a name's bytes.
    start = path.name.encode(errors="ignore")[:64].decode(errors="ignore")
    return path.with_name(f"{start}.{os.urandom(6).hex()}{PARTIAL}")


@atexit.register
def remove_unfinished() -> None:
    """Remove the temporary files of writes that have not finished.

    This runs at exit, because Python then stops daemon threads without running their `finally`
    blocks.
    """
    for partial, file in _unfinished.copy().items():
        with suppress(OSError):
            if file and sys.platform == "win32":  # which removes no open file
                file.close()
            partial.unlink()


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Open a file with no name in `folder`, which vanishes even if its process is killed.

    Returns None where that is not possible, as on any system but Linux.
    """
    try:
        return open(os.open(folder, vars(os)["O_TMPFILE"] | os.O_RDWR, 0o666), "r+b")
    except (KeyError, OSError):
        return None


def _give_name(nameless: BinaryIO, partial: Path, path: Path) -> None:
    """Make the open, unnamed file `nameless` appear as `partial`, by a link or else by a copy.

    `path` is the file that it will later replace. It is not changed, and only gives a copy its
    permissions.
    """
    number = nameless.fileno()
    try:
        # Python follows the link only if it is given a folder, which an absolute path ignores.
        os.link(f"/proc/self/fd/{number}", partial, src_dir_fd=number)
    except OSError:  # a sandbox with no /proc, or no links
        import shutil

        with partial.open("xb") as copy:
            _copy_mode(path, copy)
            nameless.seek(0)
            shutil.copyfileobj(nameless, copy)
            copy.flush()
            os.fsync(copy.fileno())


def _copy_mode(path: Path, file: BinaryIO) -> None:
    if os.name == "posix":
        with suppress(OSError):  # a private file stays private
            os.fchmod(file.fileno(), path.stat().st_mode & 0o777)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)  # they are the parent's
