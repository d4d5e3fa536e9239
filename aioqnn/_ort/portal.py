"""The event loop that all sessions share, and how a thread waits for work on it.

AnyIO's portal and `asyncio.run_coroutine_threadsafe` do the same job through a
`concurrent.futures.Future`, which would cost more than all the rest of a small call.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from opentelemetry import context as tracing

from .._tasks import threads
from ..errors import AbortedError

T = TypeVar("T")

# Seconds between looks at `RunOptions.terminate`, which is a plain flag. Windows also lets Ctrl-C
# through only between two waits.
_LOOK_AGAIN = 0.02

_starting = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


def shared_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            # Windows' default loop has no `add_reader`, and so takes longer to hear from a lane.
            loop = asyncio.SelectorEventLoop()
            try:
                threading.Thread(target=loop.run_forever, name="aioqnn loop", daemon=True).start()
            except RuntimeError:
                loop.close()
                raise threads.refusal() from None
            _loop = loop
        return _loop


class _Request(Generic[T]):
    """One piece of work. Only `done` and the outcome are read from the caller's thread."""

    __slots__ = ("_span", "_task", "_work", "done", "error", "result")
    result: T

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work, self._span = work, tracing.get_current()
        self._task: asyncio.Task[None] | None = None
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._task = task = loop.create_task(self._run())
        _tasks.add(task)

    async def _run(self) -> None:
        if self._span:
            tracing.attach(self._span)  # to the task's own context, which ends with it
        try:
            self.result = await self._work()
        except BaseException as error:
            self.error = error
        finally:
            _tasks.discard(self._task)
            self._task = None
            self.done.release()

    def cancel(self) -> None:
        if (task := self._task) is not None:
            task.add_done_callback(_tasks.discard)  # in case it never starts
            task.cancel()


def _start(request: _Request[T]) -> asyncio.AbstractEventLoop:
    # The caller's context stays behind, but for its span: it may say that trio is running.
    loop = _loop or shared_loop()
    loop.call_soon_threadsafe(request.start, loop, context=contextvars.Context())
    return loop


def call(work: Callable[[], Awaitable[T]], run_options: Any = None) -> T:
    """Await ``work()`` on the loop, under the caller's span. Ctrl-C cancels it.

    So does `run_options.terminate`, with `AbortedError`.
    """
    request = _Request(work)
    try:
        _start(request)
        while not request.done.acquire(True, _LOOK_AGAIN):
            if run_options is not None and run_options.terminate:
                raise AbortedError("RunOptions.terminate was set.")
    except BaseException:
        if _loop is not None:
            _loop.call_soon_threadsafe(request.cancel)
        raise
    if request.error is None:
        return request.result
    try:
        raise request.error
    finally:
        request.error = None  # its traceback holds the request


def call_soon(work: Callable[[], Awaitable[object]]) -> None:
    """Start ``work()`` on the loop without waiting or taking a lock, so from a finalizer too."""
    if _loop is not None:
        _start(_Request(work))


def _after_fork() -> None:
    """The loop's thread is the parent's. The loop is kept, since closing it would deafen that."""
    global _loop, _starting
    _inherited.append(_loop)
    _loop, _starting = None, threading.Lock()


_inherited: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
