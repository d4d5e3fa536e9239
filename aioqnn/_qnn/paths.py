"""Paths as Qualcomm's libraries take them: as bytes, which Windows reads in its ANSI code page."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from .. import _windows
from ..errors import UnsupportedError


def spellable(path: str | os.PathLike[str]) -> str | None:
    """A spelling of `path` that Windows' code page can encode, with 8.3 names if need be, or None.

    Libraries are loaded by this spelling, since each looks for the others beside its own path.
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
    """Encode `path` as the bytes that QNN takes. `what` names the file in the error, if
    it cannot.
    """
    if (spelling := spellable(path)) is not None:
        return spelling.encode("mbcs") if sys.platform == "win32" else os.fsencode(spelling)
    raise UnsupportedError(
        f"Qualcomm's libraries cannot open {what}, because {os.fspath(path)} has letters that "
        "Windows' code page lacks. Move it to a path of ASCII letters, such as one in C:\\qnn."
    )


@contextmanager
def in_ascii(folder: Path) -> Iterator[Path]:
    """Give an ASCII path to `folder` for the block, which works whatever an interface's encoding.

    For child processes: on Windows it may change the working folder.
    """
    if sys.platform != "win32" or str(folder).isascii():
        yield folder
    else:
        with chdir(spellable(folder) or folder):  # some libraries make the path absolute again
            yield Path()
