"""The calls that only Windows needs, for which Python has no function of its own."""

import os
import sys
from typing import NoReturn

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR, UINT

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    _kernel.CreateFileW.restype = HANDLE
    _kernel.GetShortPathNameW.argtypes = LPCWSTR, LPWSTR, DWORD
    _kernel.TerminateProcess.argtypes = HANDLE, UINT

    _READ, _SHARE_ALL, _EXISTING = 0x8000_0000, 7, 3
    _THIS_PROCESS = _NO_FILE = HANDLE(-1).value
    _LONGEST_PATH = 1 << 15

    def open_removable(path: str | os.PathLike[str], flags: int) -> int:
        """Open a file to read while letting others rename and remove it, and return its descriptor.

        Pass this to `open` as its ``opener``. It always opens for reading, whatever `flags` say.
        """
        handle = _kernel.CreateFileW(os.fspath(path), _READ, _SHARE_ALL, None, _EXISTING, 0, None)
        if handle == _NO_FILE:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def short_path(path: str) -> str:
        """The short (8.3) form of `path`, which is ASCII, or `path` itself if it has none."""
        found = ctypes.create_unicode_buffer(_LONGEST_PATH)
        return found.value if _kernel.GetShortPathNameW(path, found, len(found)) else path

    def terminate(status: int) -> NoReturn:
        """End the process with the exit code `status`, without running the destructors of DLLs.

        The HTP library's destructor would abort the process.
        """
        _kernel.TerminateProcess(_THIS_PROCESS, status)
        os._exit(status)  # only if Windows refused

else:
    open_removable = os.open

    def short_path(path: str) -> str:
        return path

    def terminate(status: int) -> NoReturn:
        os._exit(status)
