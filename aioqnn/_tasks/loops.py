"""Finds out which event loop is running, and adapts asyncio and uvloop to `Loop`.

`Loop` is the interface through which aioqnn uses an event loop without knowing its kind.
"""

import asyncio
import contextvars
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

from .protocol import Callback, Loop, Waiter, drain

#: asyncio holds its tasks only weakly.
_tasks: set["asyncio.Task[None]"] = set()


def current_loop() -> Loop:
    if "trio" in sys.modules:
        from .trio_loop import TrioLoop

        with suppress(RuntimeError):
            return TrioLoop()
    return AsyncioLoop()


class _Future(asyncio.Future[None]):
    """A future that still wakes its task after a signal handler has raised inside asyncio.

    Such an exception can leave a future done and its task asleep, and `asyncio.run` would then wait
    for ever. This future resumes that task the next time that it is woken or cancelled.
    """

    on_cancel: Callback | None = None
    _sleepers: Any = None  # the callbacks that it had when it became done

    # Running the task from here would save a turn of the loop, 5% of a small call. But Ctrl-C could
    # then lose the task, nested loops would spin, and debug mode would blame us for its code.
    def wake(self) -> None:
        self._sleepers = self._callbacks or self._sleepers
        try:
            self.set_result(None)
        except asyncio.InvalidStateError:  # testing done() first would race with a handler
            self._check_soon()
        except RuntimeError:
            if not self.get_loop().is_closed():
                raise

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            self._check_soon()
        else:
            self._sleepers = self._callbacks or self._sleepers
            if self.on_cancel is not None:
                self.on_cancel()
        return super().cancel(msg)

    def _check_soon(self) -> None:
        # Two turns on, so as to follow a wake-up that asyncio is queueing at this very moment.
        if not (loop := self.get_loop()).is_closed():
            loop.call_soon(loop.call_soon, self._wake_sleepers)

    def _wake_sleepers(self) -> None:
        for resume, context in self._sleepers or ():
            if getattr(getattr(resume, "__self__", None), "_fut_waiter", None) is self:
                context.run(resume, self)


class _Receiver:
    """Calls `callback` whenever bytes arrive on the socket `reader`, until it is closed.

    It is for asyncio loops that have no `add_reader`, such as Windows' default one.

    A task that read the socket would be cancelled as `asyncio.run` ends, and a transport can be
    closed only by a loop that still runs. So this class advances the `sock_recv` coroutine by hand,
    without a task, and adds a callback to the future that the coroutine waits on.
    """

    def __init__(self, reader: socket.socket, callback: Callback) -> None:
        self._loop, self._reader, self._callback = asyncio.get_running_loop(), reader, callback
        self._pending: asyncio.Future[bytes] | None = None
        self._open = True
        self._listen()

    def _listen(self) -> None:
        while self._open and (self._pending is None or self._pending.done()):
            with closing(self._loop.sock_recv(self._reader, 64)) as receiving:
                try:
                    pending = receiving.send(None)
                except StopIteration as at_once:
                    self._open = bool(at_once.value)  # nothing comes once the writer has closed
                else:
                    pending.add_done_callback(self._heard)
                    self._pending = pending

    def _heard(self, received: asyncio.Future[bytes]) -> None:
        if received.cancelled() or received.exception() or not received.result() or not self._open:
            return
        try:
            self._listen()
            self._callback()
        except (KeyboardInterrupt, SystemExit):  # the wake-up has already been taken
            self._loop.call_soon(self._heard, received)
            raise

    def close(self) -> None:
        self._open = False
        if self._loop.is_closed():
            self._reader.close()
        else:
            if self._pending:
                self._pending.cancel()
            self._loop.call_soon(self._reader.close)  # once the loop has let go of it


class AsyncioLoop:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.key: object = self._loop

    def is_current(self) -> bool:
        return asyncio._get_running_loop() is self._loop

    def call_soon(self, callback: Callback) -> None:
        self._loop.call_soon(callback)

    def call_soon_threadsafe(self, callback: Callback) -> bool:
        try:
            self._loop.call_soon_threadsafe(callback)
        except RuntimeError:
            return False
        return True

    def start_task(self, function: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        async def run() -> None:
            await asyncio.sleep(0)  # an eager task factory would start it inside the caller
            await function()

        task = contextvars.Context().run(self._loop.create_task, run(), name=name)
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)

    def waiter(self) -> Waiter:
        return _Future(loop=self._loop)

    async def wait_at_most(self, waiter: Waiter, seconds: float) -> None:
        # uvloop rounds delays to milliseconds, and would spin through one that rounds to none.
        timer = self._loop.call_later(max(seconds, 0.0006), waiter.wake)
        try:
            await waiter
        finally:
            timer.cancel()

    async def watch(self, reader: socket.socket, callback: Callback) -> Callback:
        def readable() -> None:
            callback()
            drain(reader)

        def close() -> None:
            if not self._loop.is_closed():
                self._loop.remove_reader(reader.fileno())
            reader.close()

        try:
            self._loop.add_reader(reader.fileno(), readable)
        except NotImplementedError:
            return _Receiver(reader, callback).close
        return close
