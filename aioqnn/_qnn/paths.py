"""Paths as Qualcomm's libraries take them: as bytes, which Windows reads in its ANSI code page."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from .. import _windows
from ..errors import UnsupportedError


def spellable(path: str | os.PathLike[str]) -> str | None:
    """`path`, by 8.3 names if Windows' code page lacks its letters. None if it has no such names.

    A library is loaded by this, since it looks for the others beside the path that it came by.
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
    """The bytes that lead QNN to `path`. `what` names it, if there are none."""
    if (spelling := spellable(path)) is not None:
        return spelling.encode("mbcs") if sys.platform == "win32" else os.fsencode(spelling)
    raise UnsupportedError(
        f"Qualcomm's libraries cannot open {what}, because {os.fspath(path)} has letters that "
        "Windows' code page lacks. Move it to a path of ASCII letters, such as one in C:\\qnn."
    )


@contextmanager
def in_ascii(folder: Path) -> Iterator[Path]:
    """A way to spell `folder` in the block that every interface takes, whatever its encoding.

    For child processes: on Windows it may change the working folder.
    """
    if sys.platform != "win32" or str(folder).isascii():
        yield folder
    else:
        with chdir(spellable(folder) or folder):  # some make the path whole again
            yield Path()
