"""Writing and locking files that other processes may be using."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ._job import Job

PARTIAL = ".part"

_PATIENCE = 600  # seconds


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole, when the block ends, or not at all."""
    partial = path.with_name(f"{path.name[:64]}.{os.urandom(6).hex()}{PARTIAL}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def locked(path: Path, job: Job) -> Iterator[None]:
    """Hold a lock that ends with its process.

    Go on without it where the folder has no locks, or its holder seems to be stopped.
    """
    descriptor, give_up = None, time.monotonic() + _PATIENCE
    with suppress(OSError):
        while (descriptor := _try_lock(path)) is None and time.monotonic() < give_up:
            job.pause(0.05)
    try:
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                path.unlink()  # first: whoever waits then finds a new file, even past a fork's copy
            os.close(descriptor)


def _try_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    held = False
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file between our opening and locking it.
        held = os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        pass
    finally:
        if not held:
            os.close(descriptor)
    return descriptor if held else None
