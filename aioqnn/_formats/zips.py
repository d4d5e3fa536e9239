"""Reads a ZIP file, which may be a DLC file or a download, with limits against hostile input."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._words import DOWNLOAD_AGAIN
from ..errors import ModelError

#: The most that is read of a ZIP's directory: about 40,000 files.
MAX_DIRECTORY = 4 << 20
#: The compression methods that are accepted. For the others, `zipfile` cannot limit how much one
#: read decompresses.
METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

_UTF8_FLAG = 1 << 11
# RuntimeError is for a password, and for what is not implemented.
_DAMAGE = zipfile.BadZipFile, struct.error, zlib.error, ValueError, RuntimeError, OverflowError


@contextmanager
def opened(view: memoryview, label: str) -> Iterator[zipfile.ZipFile]:
    """Open the bytes in `view` as a ZIP archive, for the length of the block.

    Damage raises `ModelError`, even if it is found inside the block, and so does a list of files
    over 4 MB. Any `ValueError` or `RuntimeError` from the block is taken for damage. `label` names
    the file in the error.
    """
    try:
        with zipfile.ZipFile(file := _File(view)) as archive:
            file.most = len(view)
            yield archive
    except (*_DAMAGE, EOFError):
        raise ModelError(
            f"{label} is a ZIP archive or DLC file that is truncated or damaged, or whose list of "
            f"files is over the limit of {MAX_DIRECTORY >> 20} MB. {DOWNLOAD_AGAIN}"
        ) from None


def name_of(member: zipfile.ZipInfo) -> str:
    """The name of a file in a ZIP, decoded as UTF-8 if it is valid as that.

    macOS and Linux write names in UTF-8, often without the flag that says so.
    """
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # then it is in the format's own code page, as from Windows
            return member.filename.encode("cp437").decode()
    return member.filename


class _File(io.BytesIO):
    """A read-only file over a memoryview, for `zipfile` to read without a copy of the archive.

    A single read of more bytes than its attribute `most` raises `ValueError`. That is 4 MB at
    first. `zipfile` reads an archive's list of files in one read, so this refuses a list that is
    too long.
    """

    def __init__(self, view: memoryview) -> None:
        self._view, self._at, self.most = view, 0, MAX_DIRECTORY

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        start = offset + (0, self._at, len(self._view))[whence]
        if start < 0 and whence == io.SEEK_SET:
            raise ValueError("it points before its own start")
        self._at = max(start, 0)
        return self._at

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(len(self._view) - self._at, 0)
        size = left if size is None or size < 0 else min(size, left)
        if size > self.most:
            raise ValueError("its list of files is too long")
        self._at += size
        return bytes(self._view[self._at - size : self._at])
