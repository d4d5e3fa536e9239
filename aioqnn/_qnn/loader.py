"""Loading a shared library for the life of the process."""

import os
import sys

from .abi import CData, ffi, text

_LOAD_WITH_ALTERED_SEARCH_PATH = 8  # look for what a DLL needs in its own folder


def load(path: str) -> CData:
    """Raises `OSError` with the loader's reason.

    ``ffi.dlopen(path)`` would hold the GIL while 100 MB are linked, and unload them when collected.
    """
    if sys.platform == "win32":
        flags = _LOAD_WITH_ALTERED_SEARCH_PATH
        if not (handle := ffi.dlopen("kernel32").LoadLibraryExW(path, ffi.NULL, flags)):
            raise OSError(ffi.getwinerror()[1])
    else:
        loader = ffi.dlopen(None)
        dlopen, dlerror = loader.dlopen, loader.dlerror  # looking one up clears the error
        # Two versions of a backend crash each other unless their symbols stay local.
        if not (handle := dlopen(os.fsencode(path), ffi.RTLD_LOCAL | ffi.RTLD_NOW)):
            raise OSError(text(dlerror()))
    return ffi.dlopen(handle)
