"""Reads and writes entries of a cache that other threads and processes change meanwhile.

The contents that are returned keep their file open, so they can still be read after an eviction.
"""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from .._model.model import Stages
from .._model.source import Source
from .._tasks.workers import check_wanted, when_given_up
from ..errors import ModelError
from . import entry
from . import folder as cache
from .entry import Contents

_logger = logging.getLogger("aioqnn.cache")

_LOCK_SECONDS = 600
_DOING = {"compiled": "compile", "checked": "check", "unpacked": "unpack"}


def find(path: Path, stages: Stages) -> Contents | None:
    """Read the cache entry at `path` and mark it as used, or return None if there is none.

    A damaged entry is logged and removed, and also gives None. The time that reading and verifying
    took is added to `stages`, the timed steps of the load.
    """
    if not os.path.exists(path):
        return None
    try:
        with stages.timing("verify"):
            found = entry.read(path)
    except ModelError as error:
        with suppress(OSError):
            if path.exists():  # or it was only evicted
                _logger.warning("%s It is being rebuilt.", error)
                path.unlink()
        return None
    cache.mark_used(path)
    return found


def keep(
    path: Path,
    contents: Contents,
    about: dict[str, Any],
    label: str,
    limit: int,
    *,
    done: Literal["compiled", "checked", "unpacked"] = "compiled",
) -> Contents:
    """Write `contents` as the cache entry at `path`, and return the contents as read from there.

    Other entries are evicted to keep the cache under `limit` bytes. The new entry is kept even if
    it is over that limit by itself. `about` has the facts that `aioqnn cache` lists.

    If the entry cannot be written, this warns, and returns a copy of the contents in memory. In
    that warning `label` names the model, and `done` names the work that every load will have to
    repeat.
    """
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        cache.trim(max(limit - contents.size, 1))  # 0 would also remove others' locks
        checksum = entry.write(path, contents, about)
        cache.trim(max(limit, 1), keep=path)
    except (OSError, ModelError) as error:
        warnings.warn(
            f"{label} was {done} but cannot be kept in {path.parent} "
            f"({getattr(error, 'strerror', error)}), so every load will {_DOING[done]} it again. "
            "Make room there, or set AIOQNN_CACHE_DIR to a folder that can be written.",
            RuntimeWarning,
            stacklevel=1,
        )
    else:
        with suppress(ModelError):  # another load may have evicted or replaced it already
            return entry.read(path, checksum)
    files = contents.files and {name: _in_memory(file) for name, file in contents.files.items()}
    return contents._replace(main=_in_memory(contents.main), files=files)


def _in_memory(source: Source) -> Source:
    with source.open() as view:
        return Source.of(view)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from making the cache entry at `path` during the block.

    If another holds the lock, this blocks until it is free. The lock only prevents duplicate work.
    So the block runs without it if the folder does not support locks, or if the holder has not
    finished after ten minutes.
    """

    def remove() -> None:
        with suppress(OSError):  # Windows refuses, and there filelock removes it
            file.unlink()

    file, given_up = path.with_suffix(".lock"), threading.Event()
    with ExitStack() as held:
        # Any error, since filelock imports `secrets`, and many programs have their own secrets.py.
        with suppress(Exception), when_given_up(given_up.set):
            import filelock

            lock = filelock.FileLock(file, fallback_to_soft=False)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            held.enter_context(lock.acquire(_LOCK_SECONDS, cancel_check=given_up.is_set))
            held.callback(remove)  # before the release: whoever waits then locks a new file
        check_wanted()
        yield
