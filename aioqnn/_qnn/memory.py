"""Allocates memory that the CPU shares with the NPU, and registers it with QNN.

The allocator is that of FastRPC, the NPU's driver. Every call here may block.
"""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import ExecutionError
from . import properties
from .abi import CData, address, ffi
from .library import Library

_ION, _CUSTOM, _DMA_BUF = 1, 2, 3
_HTP_SHARED_BUFFER = 1
_UINT_8 = 0x0108
_SYSTEM_HEAP, _CACHED = 25, 1


class Block(NamedTuple):
    """A block of `size` bytes that can be shared with the NPU.

    `fd` is its file descriptor, and `address` is where its first byte is mapped in this process.
    """

    fd: int
    address: int
    size: int


class FastRpc:
    """Allocates and frees memory that the CPU shares with the NPU.

    `library` is cffi's object for the loaded library of FastRPC, which is the NPU's driver.
    """

    def __init__(self, library: CData) -> None:
        self._library = library

    def allocate(self, size: int) -> Block:
        fits = size < 2**31  # the size is a C int
        pointer = self._library.rpcmem_alloc(_SYSTEM_HEAP, _CACHED, size) if fits else None
        if not pointer:
            raise MemoryError(f"the NPU's driver cannot allocate {size:,} bytes of shared memory")
        return Block(self._library.rpcmem_to_fd(pointer), address(pointer), size)

    def free(self, block: Block) -> None:
        self._library.rpcmem_free(ffi.cast("void *", block.address))


def _driver_libraries(beside: Path) -> Iterator[str]:
    name = "libcdsprpc.dll" if sys.platform == "win32" else "libcdsprpc.so"
    yield str(beside / name)
    yield name
    if sys.platform != "win32":
        yield f"{name}.1"
        return
    import winreg

    # On Windows it sits beside the driver, in a folder that is on no search path.
    service = r"SYSTEM\CurrentControlSet\Services\qcnspmcdm"
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, service) as key:
            driver = winreg.QueryValueEx(key, "ImagePath")[0]
    except OSError:
        return
    root = os.environ.get("SYSTEMROOT", r"C:\Windows")
    yield str(Path(root, driver.removeprefix("\\SystemRoot\\")).with_name(name))


@functools.cache
def fastrpc(backend_path: str) -> FastRpc | None:
    """The allocator of memory that is shared with the NPU, or None if the NPU's driver is missing.

    The driver's library is looked for first beside the backend's, which is at `backend_path`.
    """
    for candidate in _driver_libraries(Path(backend_path).parent):
        try:
            library = ffi.dlopen(os.fspath(candidate))
        except OSError:
            continue
        if hasattr(library, "rpcmem_to_fd"):
            return FastRpc(library)
    return None


def register(
    library: Library,
    context: CData,
    block: Block,
    offset: int,
    shape: tuple[int, ...],
    data_type: int,
) -> CData | None:
    """Register a tensor in shared memory with a QNN context, and return QNN's memory handle.

    The tensor has this `shape`, and starts `offset` bytes into `block`. `data_type` is QNN's number
    for its type. Only the NPU's backend takes offsets, so any other gives None if `offset` is not
    0. If the backend refuses the memory, its error is raised.
    """
    sizes = ffi.new("uint32_t[]", shape or (1,))
    descriptor = ffi.new("Qnn_MemDescriptor_t *", [[len(sizes), sizes], data_type])
    if library.name == "htp":  # the one form that takes an offset
        custom = ffi.new(
            "QnnMemHtp_Descriptor_t *", [_HTP_SHARED_BUFFER, block.size, [block.fd, offset]]
        )
        descriptor.memType, descriptor.customInfo = _CUSTOM, custom
    elif offset:
        return None
    elif library.supports(properties.DMA_BUF):
        descriptor.memType = _DMA_BUF
        descriptor.dmaBufInfo = block.fd, ffi.cast("void *", block.address)
    else:
        descriptor.memType, descriptor.ionInfo.fd = _ION, block.fd
    doing = "register shared memory"
    return library.create("memRegister", context, descriptor, 1, doing=doing, error=ExecutionError)


def deregister(library: Library, handle: CData | None) -> None:
    if handle:
        library.status("memDeRegister", ffi.new("void *[]", [handle]), 1)


def try_register(library: Library, context: CData, block: Block) -> None:
    """Test that a context can use a block of shared memory, by registering and deregistering it.

    It raises the backend's error if not.
    """
    deregister(library, register(library, context, block, 0, (block.size,), _UINT_8))
