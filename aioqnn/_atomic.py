"""Writing a file that a failure, or another process, never sees half of."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".part"


@contextmanager
def replacing(
    path: Path, last_step: AbstractContextManager[None] | None = None
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole, when the block ends, or not at all.

    The change of places is made inside `last_step`.
    """
    partial = path.with_name(f"{path.name[:64]}.{os.urandom(6).hex()}{PARTIAL}")
    try:
        with partial.open("xb") as file:
            if os.name == "posix":
                with suppress(OSError):  # a private file stays private
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        with last_step or nullcontext():
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
