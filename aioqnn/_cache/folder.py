"""The folder of compiled models: where it is, what it holds, and keeping it within its limit.

Every function here blocks. Only files named as aioqnn names them are ever removed, since
``AIOQNN_CACHE_DIR`` may be a folder that holds other things.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._atomic import PARTIAL, remove
from .._model.source import Source, absolute
from ..errors import InputError, ModelError
from . import digests
from .entry import describe

DEFAULT_LIMIT = 10 * 10**9

HISTORY_SUFFIX = ".calls"

_SUFFIX = ".qnn"
_KEY = "[0-9a-f]{64}"
_ABANDONED_AFTER = 3600  # seconds without a write


class Entry(NamedTuple):
    """A cache entry as `aioqnn cache` lists it: its file, and the model that it holds.

    `key` is the hash that names the file at `path`. `size` is that file's in bytes, and `last_used`
    is a time as `time.time` gives it.

    `name` is the model's name. `backend`, `sdk` and `soc` name the backend, the version of
    Qualcomm's SDK and the chip that it was compiled for, and `dims` has the length of each open
    dimension. Any of these is None if the entry does not say, and all are if the file is damaged.
    """

    key: str
    path: Path
    size: int
    last_used: float
    name: str | None = None
    backend: str | None = None
    sdk: str | None = None
    soc: str | None = None
    dims: Mapping[str, int] | None = None


def folder() -> Path:
    """The cache's folder, which may not exist yet.

    It is ``AIOQNN_CACHE_DIR`` if that is set, and otherwise in the platform's folder for caches.
    """
    if chosen := os.environ.get("AIOQNN_CACHE_DIR"):
        return absolute(Path(os.path.expanduser(chosen)))
    import platformdirs

    return absolute(platformdirs.user_cache_path("aioqnn", appauthor=False, opinion=False))


def path_of(key: str) -> Path:
    return folder() / f"{key}{_SUFFIX}"


def sha256_of(source: Source) -> str:
    """A source's SHA-256, for a cache key. It is quick for a large file that was seen before."""
    return digests.sha256_of(source, folder())


def parse_size(text: str, what: str = "the size") -> int:
    """Parse a number of bytes, such as ``500MB``, ``1.5 GiB`` or ``2G``.

    Other text raises `InputError`, in which `what` names the setting that it was given for.
    """
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", text.lower())
    if not match:
        raise InputError(f'{what} is "{text}", which is not a size. Write it like 500MB or 10GB.')
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def limit() -> int:
    """The most bytes that the cache may hold: ``AIOQNN_CACHE_LIMIT``, or else 10 GB.

    It raises `InputError` if that variable holds text that is not a size.
    """
    chosen = os.environ.get("AIOQNN_CACHE_LIMIT")
    return parse_size(chosen, "AIOQNN_CACHE_LIMIT") if chosen else DEFAULT_LIMIT


def entries() -> list[Entry]:
    """List the cache's entries with their models' names, the most recently used first."""
    return [_described(entry) for entry in _entries()]


def histories() -> list[Path]:
    """List the cache's history files, the most recently written first.

    Each records what real calls have shown of one model, such as the sizes that they needed.
    """
    found = _files(_KEY + re.escape(HISTORY_SUFFIX))
    return [path for path, _ in sorted(found, key=lambda file: -file[1].st_mtime)]


def trim(size: int, *, keep: Path | None = None) -> list[Entry]:
    """Remove the least recently used cache entries until at most `size` bytes of them are left.

    Returns the entries that were removed. More than `size` may be left, since the entry at the path
    `keep` stays, and so does any that cannot be removed. Lock files and partly written files go
    too, if nothing has written to them for an hour. A `size` of 0 also removes all locks, the
    histories of calls, and the remembered digests.
    """
    for path, status in _files(rf"{_KEY}([.\w]+{re.escape(PARTIAL)}|\.lock)"):
        # Locks only prevent duplicate work, so clearing the cache may remove one that is held.
        if time.time() - status.st_mtime > _ABANDONED_AFTER or (
            path.suffix == ".lock" and not size
        ):
            _remove(path)
    if not size:
        for path in (folder() / digests.NAME, *histories()):
            _remove(path)
    held = _entries()
    excess, removed = sum(entry.size for entry in held) - size, []
    for entry in reversed(held):
        if entry.path != keep and (excess > 0 or not size):
            described = _described(entry)
            if _remove(entry.path):
                removed.append(described)
                excess -= entry.size
    return removed


def clear() -> list[Entry]:
    """Empty the cache, and return the entries that were removed. Loaded models go on running.

    It raises `ModelError` if an entry cannot be removed.
    """
    removed = trim(0)
    if left := [entry.path for entry in _entries()]:
        raise ModelError(
            f"{left[0]} cannot be removed. Check the folder's permissions, and that no "
            "program is loading from it."
        )
    return removed


def mark_used(path: Path, at_ns: int | None = None) -> None:
    """Set the access time of the cache entry at `path`, which decides when it is evicted.

    `at_ns` is the time in nanoseconds since 1970, or None for now. The modification time is left
    alone, since readers take a new one to mean a changed file.
    """
    with suppress(OSError), path.open("rb") as file:
        # By descriptor where possible, so as never to stamp a file that has just replaced it.
        same = file.fileno() if os.utime in os.supports_fd else path
        used = time.time_ns() if at_ns is None else at_ns
        os.utime(same, ns=(used, os.fstat(file.fileno()).st_mtime_ns))


def _files(pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the path and status of each file in the cache whose name fits the regex `pattern`."""
    with suppress(OSError):
        for path in folder().iterdir():
            with suppress(OSError):  # another process may be removing it
                if re.fullmatch(pattern, path.name):
                    yield path, path.stat()


def _entries() -> list[Entry]:
    found = _files(_KEY + re.escape(_SUFFIX))
    held = [Entry(path.stem, path, status.st_size, status.st_atime) for path, status in found]
    return sorted(held, key=lambda entry: -entry.last_used)


def _described(entry: Entry) -> Entry:
    """Return `entry` with the model's name, backend, SDK, chip and dims, read from its file.

    They stay None if the file cannot be read. The read does not count as a use of the entry.
    """
    about: Mapping[str, Any] = {}
    with suppress(OSError):
        used = entry.path.stat().st_atime_ns
        with suppress(ModelError):
            _, about, _ = describe(Source.of_file(entry.path))
        mark_used(entry.path, used)  # looking at an entry is not a use
    return Entry(*entry[:4], *(about.get(field) for field in Entry._fields[4:]))


def _remove(path: Path) -> bool:
    try:
        remove(path)
    except OSError:
        return False
    return True
