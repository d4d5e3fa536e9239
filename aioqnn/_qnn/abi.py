"""Holds cffi's ``ffi`` object with QNN's declarations, and small helpers for C values."""

import threading
from pathlib import Path
from typing import Any, TypeAlias

from .libffi import link_cffi

#: A C pointer, struct or array.
CData: TypeAlias = Any


#: False if no call may be made through `ffi` in this process.
LINKED = link_cffi()


class _LazyFFI:
    """Stands in for cffi's `FFI` object, and parses QNN's C declarations when it is first used.

    Parsing them at import would take longer than all of aioqnn's imports.
    """

    _lock = threading.Lock()
    _real: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        with self._lock:
            if self._real is None:
                from cffi import FFI

                real = FFI()
                files = sorted(Path(__file__).with_name("declarations").glob("*.h"))
                real.cdef("\n".join(file.read_text("ascii") for file in files))
                self._real = real
        value = getattr(self._real, name)
        setattr(self, name, value)
        return value


ffi: Any = _LazyFFI()


def text(pointer: CData) -> str:
    """Copy a C string to a str. NULL gives "", and bytes that are not UTF-8 are replaced."""
    return ffi.string(pointer).decode("utf-8", "replace") if pointer else ""


def address(pointer: CData) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def address_of(buffer: Any) -> int:
    """The address of a contiguous buffer, in a third of the time of NumPy's `.ctypes.data`."""
    return int(ffi.cast("uintptr_t", ffi.from_buffer(buffer)))


def version(value: CData) -> tuple[int, int, int]:
    return value.major, value.minor, value.patch
