"""The checksum of the C core's sources. setup.py runs this file alone, so it imports no other."""

import zlib
from pathlib import Path


def checksum_of(folder: Path) -> int:
    """The CRC-32 of all the C sources and headers in `folder`, in the order of their names."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(folder.glob("[a-z]*.[ch]"))))
