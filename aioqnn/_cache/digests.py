"""Finds the SHA-256 of a large file quickly, by remembering it from the last time.

Every byte is still read on every load, by a checksum (xxHash) that is several times as fast as
SHA-256. So a changed or damaged file is noticed, whatever its size and times say. That checksum
could be forged, so it is only trusted for the file at the same path, and never for a user's
`sha256=`.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from .._atomic import replacing
from .._model.source import Source

VERSION = 1
NAME = "aioqnn-digests.json"

_LARGE = 8 << 20  # anything smaller is hashed in a few milliseconds
_MOST = 256


def sha256_of(source: Source, folder: Path) -> str:
    """The SHA-256 of a source's bytes, in hexadecimal.

    The digest of a large file is remembered in `folder`, if that can be written. The next call then
    only confirms with a faster checksum that the bytes are the same.
    """
    if source.path is None or source.size < _LARGE:
        return source.sha256()
    import xxhash

    path, quick = folder / NAME, xxhash.xxh3_128()
    place = hashlib.sha256(b"%d %d " % (source.start, source.size) + os.fsencode(source.path))
    digest = hashlib.sha256()
    match _known(path).get(place.hexdigest()):
        case [str(checksum), str(known), seal] if seal == _seal(checksum, known):
            for chunk in source.chunks():
                quick.update(chunk)
            if quick.hexdigest() == checksum:
                return known
            quick.reset()
    for chunk in source.chunks():  # in one pass, so that both are of the same bytes
        quick.update(chunk)
        digest.update(chunk)
    pair = quick.hexdigest(), digest.hexdigest()
    # Of two writers at once, one's line is lost, and it is computed again.
    files = dict([*_known(path).items()][-_MOST:]) | {place.hexdigest(): [*pair, _seal(*pair)]}
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(json.dumps({"version": VERSION, "files": files}).encode())
    return pair[1]


def _seal(checksum: str, digest: str) -> str:
    """A short hash of a file's fast `checksum` and its SHA-256 `digest`.

    It is stored beside the two, so that damage to either is noticed.
    """
    return hashlib.sha256(ascii((checksum, digest)).encode()).hexdigest()[:16]


def _known(path: Path) -> dict[str, object]:
    """Read the JSON file at `path`, in which the SHA-256 of each large file is remembered.

    The result's keys are hashes of a file's path and range of bytes. Each value lists a fast
    checksum of those bytes, their SHA-256, and a short hash of the two. The result is empty if the
    file is missing, damaged or of another version.
    """
    with suppress(OSError, ValueError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"version": version, "files": dict(files)} if version == VERSION:
                return files
    return {}
