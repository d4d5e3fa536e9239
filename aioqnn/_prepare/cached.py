"""The one way to get something from the cache, or to make it and store it there."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from .._cache import fingerprint, store
from .._cache import folder as cache
from .._cache.entry import Contents
from .._model.model import Stages
from .._subprocess.limit import Later

T = TypeVar("T")

_FINGERPRINT = "fingerprint"


class Miss(NamedTuple):
    """A cache entry that has to be made, at `path`. Its `keep` method stores it.

    The entry is locked, so that no other thread or process makes it meanwhile, unless the lock
    could not be had. `found` is None, or is what the entry holds now if that is valid but not
    enough, such as a compiled model that has yet to be checked.
    """

    path: Path
    found: Contents | None

    def keep(
        self,
        contents: Contents,
        about: dict[str, Any],
        label: str,
        *,
        modules: list[str] | None = None,
        done: Literal["compiled", "checked", "unpacked"] = "compiled",
    ) -> Contents:
        """Store `contents` as this cache entry, and return a copy that is read from the entry.

        The copy stays valid after the child's temporary files are removed. `about` is the
        description that `aioqnn cache` lists. `modules` names the Python modules that the child
        process ran, so that the entry is ignored once their code has changed. It is None for an
        entry that is not tied to any code, such as an unpacked ZIP.

        If the entry cannot be written, the copy is held in memory, and a warning is given. In that
        warning, `label` names the model and `done` names the work that every load will have to
        repeat.
        """
        if modules is not None:
            earlier = self.found.notes[_FINGERPRINT]["modules"] if self.found else []
            notes = {**contents.notes, _FINGERPRINT: fingerprint.taken(modules + earlier)}
            contents = contents._replace(notes=notes)
        return store.keep(self.path, contents, about, label, cache.limit(), done=done)


def cached(
    key: object,
    make: Callable[[Miss], T],
    read: Callable[[Contents], T | None],
    *,
    stages: Stages | None = None,
    fingerprinted: bool = False,
    rebuild: bool = False,
) -> T | Later[T]:
    """Return ``read(entry)`` if the cache has `key`, or else deferred work that calls `make`.

    This blocks, so call it on a worker thread. Pass its result to `in_turn`, which runs deferred
    work (a `Later`) when there is room for another child process.

    `key` is any JSON value that holds everything that the entry depends on. `read` turns an entry's
    contents into the result, or returns None if they lack what the caller needs. `make` is given a
    `Miss`, the entry's locked place in the cache. It returns the result, and stores it with
    `Miss.keep` unless it may be different next time.

    The time of the look-up is added to `stages`. With `fingerprinted`, an entry is ignored once the
    code or the compiler that made it has changed. With `rebuild`, any entry is ignored.
    """
    cache.limit()  # so that a bad AIOQNN_CACHE_LIMIT is refused before any work is done
    path = cache.path_of(hashlib.sha256(json.dumps(key).encode()).hexdigest())

    def look() -> tuple[Contents | None, T | None]:
        found = None if rebuild else store.find(path, Stages() if stages is None else stages)
        if not found or (fingerprinted and not fingerprint.holds(found.notes.get(_FINGERPRINT))):
            return None, None
        return found, read(found)

    def make_once() -> T:
        with store.locked(path):
            found, result = look()  # another load may have made it while this one waited
            return make(Miss(path, found)) if result is None else result

    _, result = look()
    return Later(path, make_once) if result is None else result
