"""The SHA-256 of a large file, without computing it again for the same bytes.

Every byte is still read on every load, by a checksum that is several times as fast, so a changed
or damaged file is noticed whatever its size and times say. That checksum could be forged, so it
only ever vouches for the file at the same path, and never for a user's `sha256=`.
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
    """The SHA-256 of a source. Those of large files are remembered in `folder`, if possible."""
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
        with replacing(path) as file:
            file.write(json.dumps({"version": VERSION, "files": files}).encode())
    return pair[1]


def _seal(checksum: str, digest: str) -> str:
    """A short hash of one remembered pair, so that damage to the file of digests is noticed."""
    return hashlib.sha256(ascii((checksum, digest)).encode()).hexdigest()[:16]


def _known(path: Path) -> dict[str, object]:
    """Read the remembered digests. A file that is missing or damaged gives none."""
    with suppress(OSError, ValueError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"version": version, "files": dict(files)} if version == VERSION:
                return files
    return {}
