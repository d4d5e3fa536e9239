"""Paths as Qualcomm's libraries take them: as bytes, which Windows reads in its ANSI code page."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

from .. import _windows
from ..errors import UnsupportedError


def narrow(path: str | os.PathLike[str], what: str) -> bytes:
    """The bytes that lead QNN to `path`. `what` names it, if there are none."""
    if sys.platform != "win32":
        return os.fsencode(path)
    given = os.fspath(path)
    folder, name = os.path.split(given)
    # A library should keep its own name if it can, since others look for it by that.
    spellings = given, os.path.join(_windows.short_path(folder), name), _windows.short_path(given)
    for spelling in spellings:
        with suppress(UnicodeError):
            return spelling.encode("mbcs")
    raise UnsupportedError(
        f"Qualcomm's libraries cannot open {what}, because {given} has letters that Windows' code "
        "page lacks. Move it to a path of ASCII letters, such as one in C:\\qnn."
    )


@contextmanager
def in_ascii(folder: Path) -> Iterator[Path]:
    """A way to spell `folder` in the block that every interface takes, whatever its encoding.

    For child processes: on Windows it may change the working folder.
    """
    if sys.platform != "win32" or str(folder).isascii():
        yield folder
    else:
        with chdir(folder):
            yield Path()
