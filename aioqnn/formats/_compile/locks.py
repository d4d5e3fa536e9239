"""A lock between processes, on a file."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .job import Job

_PATIENCE = 600  # seconds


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
