"""`Graph.stream`: calls that overlap, and results in order."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Generic, TypeVar

import anyio
import anyio.abc

from ..errors import ClosedError, InputError

T = TypeVar("T")


class _Slot(Generic[T]):
    """One input's place in the order."""

    value: T

    def __init__(self) -> None:
        self.ready = anyio.Event()
        self.error: Exception | None = None


class _Results(Generic[T]):
    def __init__(self, execute: Callable[[Any], Awaitable[T]], depth: int) -> None:
        self._execute = execute
        self._room = anyio.Semaphore(depth)
        self._send, self._receive = anyio.create_memory_object_stream[_Slot[T]](math.inf)
        self._next: _Slot[T] | None = None  # kept across a cancelled wait, so that none is lost
        self._turn = anyio.Lock(fast_acquire=True)
        self._closed = False

    async def feed(self, inputs: AsyncIterator[Any], tasks: anyio.abc.TaskGroup) -> None:
        with self._send:
            while True:
                await self._room.acquire()  # first, so that no input is taken and left waiting
                slot = _Slot[T]()
                try:
                    item = await anext(inputs)
                except StopAsyncIteration:
                    return None
                except Exception as error:
                    slot.error = error
                    slot.ready.set()
                    return self._send.send_nowait(slot)
                self._send.send_nowait(slot)
                await tasks.start(self._fill, slot, item)  # started in order, so queued in order

    async def _fill(self, slot: _Slot[T], item: Any, task_status: anyio.abc.TaskStatus) -> None:
        task_status.started()
        try:
            slot.value = await self._execute(item)
        except Exception as error:
            slot.error = error
        slot.ready.set()

    def __aiter__(self) -> "_Results[T]":
        return self

    async def __anext__(self) -> T:
        if self._closed:
            raise ClosedError("the stream is closed. Read it inside its `async with` block.")
        async with self._turn:
            try:
                self._next = slot = self._next or await self._receive.receive()
            except anyio.EndOfStream:
                raise StopAsyncIteration from None
            await slot.ready.wait()
            self._next = None
        self._room.release()
        if slot.error is not None:
            raise slot.error
        return slot.value

    def close(self) -> None:
        self._closed = True
        if self._next is not None and not self._next.ready.is_set():  # another task waits on it
            self._next.error = ClosedError("the stream was closed before this result came.")
            self._next.ready.set()
        self._send.close()
        self._receive.close()


async def _each(inputs: Iterable[Any]) -> AsyncIterator[Any]:
    for item in inputs:
        yield item


@asynccontextmanager
async def stream(
    execute: Callable[[Any], Awaitable[T]], inputs: Iterable[Any] | AsyncIterable[Any], depth: int
) -> AsyncIterator[AsyncIterator[T]]:
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable | AsyncIterable):
        raise InputError(
            f"stream got a {type(inputs).__name__}. Give an iterable with one item for each call."
        )
    source = aiter(inputs) if isinstance(inputs, AsyncIterable) else _each(inputs)
    results = _Results(execute, depth)
    failure: BaseException | None = None
    async with AsyncExitStack() as cleanup:
        cleanup.callback(results.close)
        if hasattr(source, "aclose"):
            cleanup.push_async_callback(_shielded, source.aclose)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(results.feed, source, tasks)
            try:
                yield results
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # or the task group would wrap it in an ExceptionGroup
                failure = error
            tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure


async def _shielded(close: Callable[[], Awaitable[object]]) -> None:
    with anyio.CancelScope(shield=True):
        await close()
