"""Reads and writes the cache's history files, which say what real calls have shown of each model.

A file's first line identifies the version of the code that compiles models and compares their
results. What passed or failed before a rewrite or the check changed says nothing of the model
afterwards, so a file from other code is ignored.

Losing a file only costs some comparisons with the CPU, so no failure here is an error.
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
    """The path of the file in the cache that records what real calls have shown of one model.

    `key` is any JSON value that identifies the model, and the options that affect its results.
    """
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return cache.folder() / f"{name}{cache.HISTORY_SUFFIX}"


def read(path: Path) -> bytes:
    """Read the history of a model's real calls from `path`, as the bytes that `write` saved.

    They are empty if the file is absent or damaged, or if the code that compiles and checks models
    has changed since.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        saved, _, data = path.read_bytes().partition(b"\n")
        if fingerprint.holds(json.loads(saved)):
            return data
    return b""


def write(path: Path, data: bytes) -> None:
    """Save `data`, the encoded history of a model's real calls, at `path`. A failure is ignored.

    The file also notes the version of the code that compiles and checks models, so that `read` can
    ignore it once that changes. If there are now over 1,024 history files, the oldest are removed.
    """
    with suppress(OSError):
        is_new = not path.exists()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(_fingerprint() + b"\n" + data)
        for old in cache.histories()[_MOST_FILES:] if is_new else ():
            remove(old)


@functools.cache
def _fingerprint() -> bytes:
    return json.dumps(fingerprint.taken(fingerprint.modules_in("_compiler", "_model"))).encode()
