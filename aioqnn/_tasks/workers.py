"""Blocking work on threads of its own.

They are daemons and belong to no pool, so that a hung backend neither keeps the process from
exiting nor uses up the threads of the application.
"""

import _thread
import contextvars
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import anyio.lowlevel

from ..errors import AbortedError
from .loops import AsyncioLoop, current_loop
from .protocol import Callback
from .wakeup import NEVER, Wakeup

T = TypeVar("T")


class _Caller:
    """What offloaded work knows of the task that awaits it."""

    __slots__ = ("callbacks", "gone")

    def __init__(self) -> None:
        self.gone = False
        self.callbacks: list[Callback] = []

    def leave(self) -> None:
        self.gone = True
        for callback in self.callbacks.copy():
            callback()


_caller: contextvars.ContextVar[_Caller] = contextvars.ContextVar("caller")


def spawn(function: Callable[..., object], *args: Any) -> bool:
    """Start a thread without waiting or taking a lock, so from a finalizer too.

    False if none can be started, as at exit.
    """
    try:
        _thread.start_new_thread(function, args)
    except RuntimeError:
        return False
    return True


class Work(Generic[T]):
    """A function that is running on its thread."""

    _value: T

    def __init__(self, function: Callable[..., T], *args: Any) -> None:
        self.done = False
        self._error: BaseException | None = None
        self._discard: Callable[[T], object] | None = None
        self._lock = threading.Lock()
        self._bell = Wakeup(current_loop())
        run = contextvars.copy_context().run
        arguments = self._run, function, args
        threading.Thread(target=run, args=arguments, name="aioqnn worker", daemon=True).start()

    def _run(self, function: Callable[..., T], args: tuple[Any, ...]) -> None:
        try:
            self._value = function(*args)
        except BaseException as error:
            self._error = error
        with self._lock:
            self.done, discard = True, self._discard
        if discard is None:
            self._bell.ring_threadsafe()
        elif self._error is None:
            discard(self._value)

    def result(self) -> T:
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:
            self._error = None  # its traceback holds this object

    async def wait(self, discard: Callable[[T], object] | None = None) -> T:
        try:
            while not self.done:
                await self._bell.wait()
        except BaseException:
            with self._lock:
                done, self._discard = self.done, discard
            if done and discard is not None and self._error is None:
                spawn(discard, self._value)
            raise
        return self.result()

    async def outwait(self, deadline: int = NEVER) -> None:
        await self._bell.outwait(lambda: self.done, deadline)


async def import_loop_support() -> None:
    """AnyIO imports its half for asyncio or trio on first use, which would hold the loop 20 ms."""
    name = f"anyio._backends._{'asyncio' if isinstance(current_loop(), AsyncioLoop) else 'trio'}"
    if name not in sys.modules:
        with suppress(ImportError):
            await Work(importlib.import_module, name).wait()


async def offload(
    function: Callable[..., T], *args: Any, discard: Callable[[T], object] | None = None
) -> T:
    """Run `function` off the loop.

    A cancelled caller resumes at once. `check_wanted` then raises in `function`, and any result
    goes to `discard`, off the loop.
    """
    caller = _Caller()

    def work() -> T:
        _caller.set(caller)
        return function(*args)

    await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        return await Work(work).wait(discard)
    finally:
        caller.leave()


def check_wanted() -> None:
    """For offloaded work that has waited its turn, and could undo what its caller did since."""
    if _caller.get(_Caller()).gone:
        raise AbortedError("the call was given up before it began.")


@contextmanager
def when_given_up(callback: Callback) -> Iterator[None]:
    """For offloaded work that sleeps: `callback` wakes it if its caller gives up, or has done.

    It runs on any thread, and perhaps twice or just after the block, so it only sets an event or
    notifies a condition. The work then calls `check_wanted`.
    """
    caller = _caller.get(_Caller())
    caller.callbacks.append(callback)
    try:
        if caller.gone:
            callback()
        yield
    finally:
        caller.callbacks.remove(callback)


async def finish(function: Callable[..., T], *args: Any) -> T:
    """Run `function` off the loop. A cancellation takes effect only when it has returned."""
    work = Work(function, *args)
    await work.outwait()
    return work.result()
