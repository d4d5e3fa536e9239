"""Paths as Qualcomm's libraries take them: as bytes, which Windows reads in its ANSI code page."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from .. import _windows
from ..errors import UnsupportedError


def spellable(path: str | os.PathLike[str]) -> str | None:
    """A path to the same file that Windows' ANSI code page can encode, or None if there is none.

    Short (8.3) names are used if need be. On other systems the path is returned as it is. Libraries
    are loaded by such a path, since each of Qualcomm's looks for the others beside its own.
    """
    given = os.fspath(path)
    if sys.platform != "win32":
        return given
    folder, name = os.path.split(given)
    # A library should keep its own name if it can, since others look for it by that.
    spellings = given, os.path.join(_windows.short_path(folder), name), _windows.short_path(given)
    for spelling in spellings:
        with suppress(UnicodeError):
            spelling.encode("mbcs")
            return spelling
    return None


def narrow(path: str | os.PathLike[str], what: str) -> bytes:
    """Encode `path` as the bytes that QNN's functions take, which Windows reads in its code page.

    If that code page lacks some of the path's letters, this raises `UnsupportedError`. `what`
    describes the file in that message, as in "the DLC file".
    """
    if (spelling := spellable(path)) is not None:
        return spelling.encode("mbcs") if sys.platform == "win32" else os.fsencode(spelling)
    raise UnsupportedError(
        f"Qualcomm's libraries cannot open {what}, because {os.fspath(path)} has letters that "
        "Windows' code page lacks. Move it to a path of ASCII letters, such as one in C:\\qnn."
    )


@contextmanager
def in_ascii(folder: Path) -> Iterator[Path]:
    """Give a path to `folder` that Qualcomm's libraries can open, for the length of the block.

    On Windows, a folder whose path is not ASCII becomes the working folder, and the path given is
    ".". So only a child process may use this.
    """
    if sys.platform != "win32" or str(folder).isascii():
        yield folder
    else:
        with chdir(spellable(folder) or folder):  # some libraries make the path absolute again
            yield Path()
