"""The small files beside the cache's entries that say what real calls have shown of each model.

A file's first line is a fingerprint of the code that compiles and compares, since what passed or
failed before a rewrite or the check changed says nothing of the model afterwards.

Losing one only costs some comparisons with the CPU, so no failure here is an error.
"""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path

from .._atomic import remove, replacing
from . import fingerprint
from . import folder as cache

_MOST_FILES = 1024


def path_for(key: object) -> Path:
    """The file for a history. `key` is any JSON value that holds all that it depends on."""
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return cache.folder() / f"{name}{cache.HISTORY_SUFFIX}"


def read(path: Path) -> bytes:
    """What `write` was given. It is empty if the file is absent, damaged or out of date."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        saved, _, data = path.read_bytes().partition(b"\n")
        if fingerprint.holds(json.loads(saved)):
            return data
    return b""


def write(path: Path, data: bytes) -> None:
    with suppress(OSError):
        is_new = not path.exists()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(_fingerprint() + b"\n" + data)
        for old in cache.histories()[_MOST_FILES:] if is_new else ():
            remove(old)


@functools.cache
def _fingerprint() -> bytes:
    return json.dumps(fingerprint.taken(fingerprint.modules_in("_compiler", "_model"))).encode()
