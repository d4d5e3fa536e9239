"""Keeps cffi linked to its own copy of libffi.

Qualcomm's libQnnHtp.so exports another version of libffi, and ONNX Runtime loads that library with
its symbols global. If cffi is imported afterwards, it links to the wrong version, and its calls
return garbage or crash.
"""

import ctypes
import importlib
import os
import sys
from collections.abc import Iterator

_CFFI = "_cffi_backend"


def link_cffi() -> bool:
    """Import cffi's extension module so that it links to its own libffi, and not to Qualcomm's.

    Returns True if cffi can be used, and False if it was imported earlier and got the wrong libffi.
    """
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "QnnInterface_getProviders"):
        importlib.import_module(_CFFI)
        return True
    if _CFFI in sys.modules:
        found = (name for name in _in_load_order() if _CFFI in name or "libQnnHtp.so" in name)
        return _CFFI in next(found, _CFFI)
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        importlib.import_module(_CFFI)
    finally:
        sys.setdlopenflags(flags)
    return True


def _in_load_order() -> Iterator[str]:
    """Yield the path of each shared library in this process, in the order that they were loaded.

    They are read from the Linux loader's list of `struct link_map`.
    """
    link = ctypes.CDLL(None)._handle
    while link:
        yield os.fsdecode(ctypes.c_char_p.from_address(link + 8).value or b"")
        link = ctypes.c_uint64.from_address(link + 24).value
