"""Loading a shared library for the life of the process."""

import os
import sys
from pathlib import Path

from ..errors import BackendNotFoundError
from .abi import LINKED, CData, ffi, text
from .paths import spellable

_LOAD_WITH_ALTERED_SEARCH_PATH = 8  # look for what a DLL needs in its own folder
_QUALCOMMS = {f"libQnn{name}.so" for name in ("Htp", "Cpu", "Gpu", "Dsp", "Hta", "Ir", "System")}


def load(path: str) -> CData:
    """Load a shared library for the life of the process, and return cffi's object for it.

    A failure raises `OSError` with the loader's reason. It raises `BackendNotFoundError` instead if
    libraries that this process has already loaded make it unsafe. Plain ``ffi.dlopen(path)`` would
    hold the GIL while 100 MB are linked, and unload the library when the object is collected.
    """
    if not LINKED:
        raise BackendNotFoundError(
            "cffi cannot make calls in this process: it was imported after ONNX Runtime's QNN "
            "provider was loaded, and took that library's libffi. Import aioqnn first."
        )
    if sys.platform == "win32":
        path, flags = spellable(path) or path, _LOAD_WITH_ALTERED_SEARCH_PATH
        if not (handle := ffi.dlopen("kernel32").LoadLibraryExW(path, ffi.NULL, flags)):
            raise OSError(ffi.getwinerror()[1])
    else:
        loader = ffi.dlopen(None)
        dlopen, dlerror = loader.dlopen, loader.dlerror  # looking one up clears the error
        # Two versions of a backend crash each other unless their symbols stay local.
        name, flags = os.fsencode(path), ffi.RTLD_LOCAL | ffi.RTLD_NOW
        if not (handle := dlopen(name, flags | ffi.RTLD_NOLOAD)):
            _check_no_other_is_global(loader, Path(path))
            if not (handle := dlopen(name, flags)):
                raise OSError(text(dlerror()))
    return ffi.dlopen(handle)


def _check_no_other_is_global(loader: CData, path: Path) -> None:
    """Raise if loading the QNN library at `path` would bind it to another SDK's symbols, and crash.

    That happens once ONNX Runtime has loaded a backend from another folder, since it makes the
    symbols global. `loader` is cffi's object for the C library, which has `dlsym` and `dladdr`.
    """
    symbol, found = loader.dlsym(ffi.NULL, b"QnnInterface_getProviders"), ffi.new("char *[4]")
    if symbol and path.is_absolute() and path.name in _QUALCOMMS and loader.dladdr(symbol, found):
        other = Path(os.fsdecode(ffi.string(found[0])))
        if other.resolve().parent != path.resolve().parent:
            raise BackendNotFoundError(
                f"{path} would crash beside {other}, which this process has already loaded for "
                "all to link to, as ONNX Runtime's QNN provider does. Use the same libraries for "
                "both, or open the Backend first."
            )
