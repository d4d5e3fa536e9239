"""Finds how much memory this process may use, and returns freed memory to the system."""

import ctypes
import functools
import os
import sys
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@functools.cache
def total_memory() -> int:
    """The machine's memory in bytes, or its container's limit if that is lower."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # it may say "max"
            total = min(total, int(Path(path).read_text()))
    return total


def return_free_memory() -> None:
    """Give freed memory back to the system.

    glibc keeps what is freed in the middle of its heaps, which for a model is most of it.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has no such function, and no need of it
            ctypes.CDLL(None).malloc_trim(0)
