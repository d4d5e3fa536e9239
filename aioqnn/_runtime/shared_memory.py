"""Shared memory that a backend's contexts map, and the order in which it is freed.

Arrays hold a `Region`. The region, and each context that has registered it, hold its `Memory`.
So memory is freed only after the last view, the last call and the last registration.
"""

import functools
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from .._dispatch import logs
from .._qnn import handles, memory
from .._qnn.abi import CData
from .._qnn.memory import Block
from .._qnn.status import ALREADY_REGISTERED
from .._qnn.tensors import NativeTensor
from .._tasks.workers import spawn
from ..errors import InputError, QnnError, UnsupportedError
from .driver import Driver
from .engine import Engine
from .native_context import NativeContext

_PAGE = 4096


def _when_collected(owner: object, function: Callable[..., object], *args: Any) -> None:
    """Call ``function(*args)`` on a worker thread once `owner` has been garbage collected.

    A worker does it because collection must not block. Nothing is called in a forked child, or at
    exit.
    """
    process = os.getpid()
    weakref.finalize(
        owner, lambda: os.getpid() == process and spawn(function, *args)
    ).atexit = False


class Allocated(np.ndarray[Any, np.dtype[Any]]):
    """A marker base class of `SharedArray`, the array that lives in memory shared with the NPU.

    A call passes arrays of this class to the backend as they are, while it converts other
    subclasses of ndarray first.
    """


class Memory:
    """A block of shared memory, which calls `free` when it is garbage collected."""

    def __init__(self, block: Block, free: Callable[[], object]) -> None:
        self.block = block
        _when_collected(self, free)


class Region:
    """The block of memory that shared arrays are views of, and that is their NumPy `base`.

    `held` is the memory itself. `shared` says whether the backend of `engine` can map it. If not,
    calls pass it as ordinary memory. When the region is garbage collected, it is deregistered from
    that backend's contexts.
    """

    def __init__(self, engine: Engine, held: Memory, *, shared: bool) -> None:
        self.shared, self._engine, self._memory = shared, engine, held
        self.__array_interface__ = {
            "version": 3,
            "shape": (held.block.size,),
            "typestr": "|u1",
            "data": (held.block.address, False),
        }
        if shared:
            _when_collected(self, _deregister, engine, held)

    def _key(self, address: int, tensor: NativeTensor) -> Any:
        return address - self._memory.block.address, tensor.shape, tensor.data_type

    def known_handle(
        self, context: NativeContext, address: int, tensor: NativeTensor
    ) -> CData | None:
        """The QnnMem handle that `context` has for `tensor` at `address` in this region.

        Returns None if the tensor has to be passed as ordinary memory. Raises `KeyError` if it has
        yet to be registered, which the method `handle` does.
        """
        if not self.shared or context.driver is not self._engine.driver:
            return None
        return context.memory[self._memory][self._key(address, tensor)]

    async def handle(
        self, context: NativeContext, address: int, tensor: NativeTensor
    ) -> CData | None:
        """Register `tensor` at `address` with `context` if need be, and return its QnnMem handle.

        Returns None if the tensor has to be passed as ordinary memory.
        """
        key = self._key(address, tensor)

        def register() -> CData | None:
            known = context.memory.setdefault(self._memory, {})
            if key not in known:
                known[key] = self._register(context, *key)
            return known[key]

        return await self._engine.run(register, context=context)

    def _register(self, context: NativeContext, *place: Any) -> CData | None:
        library = self._engine.driver.library
        try:
            return memory.register(library, context.handle, self._memory.block, *place)
        except QnnError as error:
            if error.code == ALREADY_REGISTERED:  # under another shape or type
                return None
            raise


def region_of(array: object) -> Region | None:
    """The region of shared memory that `array` is a view of. Returns None for any other array."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, Region) else None


def _deregister(engine: Engine, held: Memory) -> None:
    for context in [*engine.table.live]:
        if held in context.memory:
            with suppress(QnnError):  # a context that is closing deregisters by itself
                engine.run_blocking(functools.partial(context.forget_memory, held), context)


def _registers(driver: Driver, block: Block) -> bool:
    """Whether the backend can register a block of memory, tried in a temporary context.

    It is False if the backend says that it has no such feature, as some do that claim QnnMem. Any
    other refusal raises.
    """
    context = handles.create_context(driver.library, driver.backend, driver.device)
    try:
        with logs.probing():
            memory.try_register(driver.library, context, block)
    except UnsupportedError:
        return False
    finally:
        handles.free(driver.library, "context", context)
    return True


def probe(driver: Driver) -> bool:
    """Whether this backend can use shared memory, found by registering one page of it.

    This calls QNN and blocks, so run it through `Engine.run`.
    """
    if (allocator := memory.fastrpc(driver.library.path)) is None:
        return False
    with suppress(MemoryError, QnnError), ExitStack() as undo:
        block = allocator.allocate(_PAGE)
        undo.callback(allocator.free, block)
        return _registers(driver, block)
    return False


def allocate(engine: Engine, size: int) -> Region | None:
    """Allocate `size` zeroed bytes that the NPU can map, through Qualcomm's FastRPC library.

    Returns None if the backend cannot use shared memory. It raises `MemoryError` if the driver has
    no room. This blocks.
    """
    allocator = memory.fastrpc(engine.driver.library.path)
    if allocator is None or not engine.driver.shared_memory:
        return None
    block = allocator.allocate(size)
    region = Region(engine, Memory(block, lambda: allocator.free(block)), shared=True)
    np.asarray(region).fill(0)
    return region


def adopt(engine: Engine, fd: int, size: int) -> Region:
    """Map at least the first `size` bytes of the file descriptor `fd` as a region of shared memory.

    `fd` is a DMA-BUF or a memory file, and one that cannot be mapped raises `InputError`. If the
    backend of `engine` has no shared memory, the region still works as ordinary memory, but any
    other refusal to register it raises. The descriptor is duplicated, so the caller still has to
    close its own. This blocks.
    """
    with ExitStack() as undo:
        try:
            undo.callback(os.close, own := os.dup(fd))
            mapped = undo.enter_context(mmap.mmap(own, max(size, os.fstat(own).st_size)))
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"descriptor {fd} cannot be mapped for {size:,} bytes: {error}. Give an open "
                "DMA-BUF or memory file of at least that size, that can be read and written."
            ) from None
        block = Block(own, np.frombuffer(mapped, np.uint8).ctypes.data, len(mapped))
        shared = engine.run_blocking(lambda: _registers(engine.driver, block))
        return Region(engine, Memory(block, undo.pop_all().close), shared=shared)
