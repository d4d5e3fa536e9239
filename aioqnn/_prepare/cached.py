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
    """A cache entry that has to be made. No other thread or process is making it meanwhile."""

    path: Path
    #: What the entry holds now, if that is valid but was not enough for `read`.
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
        """Store the entry, and return contents that no longer depend on any scratch files.

        `about` is what `aioqnn cache` lists. `modules` are the ones that the child process ran,
        for the fingerprint. `label` and `done` word the warning if the entry cannot be written.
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
    """Return ``read(entry)`` if the cache has `key`, or else a `Later` that calls `make`.

    This blocks, so call it on a worker thread, and pass its result to `in_turn`.

    `key` is any JSON value that holds everything that the entry depends on. `read` returns None
    for an entry that is not enough. `make` stores its result with `Miss.keep`, or leaves that out
    for a result that may be different next time. A `fingerprinted` entry is ignored once the code
    or the compiler that made it has changed, and with `rebuild` any entry is.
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
