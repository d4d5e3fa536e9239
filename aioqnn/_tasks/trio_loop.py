"""Adapts trio to `Loop`, the interface through which aioqnn uses an event loop.

This module is imported only in programs that have imported trio themselves.
"""

import socket
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

import trio

from .protocol import Callback, Waiter, drain


class _Waiter:
    on_cancel: Callback | None = None
    _task: trio.lowlevel.Task | None = None

    def wake(self) -> None:
        # Trio clears the mark as it reschedules, so a wake that broke off can be repeated.
        if (task := self._task) is not None and task.custom_sleep_data is self:
            trio.lowlevel.reschedule(task)
        self._task = None

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._task = None
        if self.on_cancel is not None:
            self.on_cancel()
        return trio.lowlevel.Abort.SUCCEEDED

    @trio.lowlevel.enable_ki_protection
    def __await__(self) -> Generator[Any, None, None]:
        try:
            self._task = task = trio.lowlevel.current_task()
            task.custom_sleep_data = self
            yield from trio.lowlevel.wait_task_rescheduled(self._abort).__await__()
        finally:
            self._task = None  # an exception may have kept it awake, and it must not be woken twice


class TrioLoop:
    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self.key: object = self._token

    def is_current(self) -> bool:
        try:
            return trio.lowlevel.current_trio_token() is self._token
        except RuntimeError:
            return False

    def call_soon(self, callback: Callback) -> None:
        self._token.run_sync_soon(callback)

    def call_soon_threadsafe(self, callback: Callback) -> bool:
        try:
            self._token.run_sync_soon(callback)
        except (trio.RunFinishedError, OSError):  # the second after a handler raised in its core
            return False
        return True

    def start_task(self, function: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        with suppress(RuntimeError):  # the run is ending
            trio.lowlevel.spawn_system_task(function, name=name)

    def waiter(self) -> Waiter:
        return _Waiter()

    async def wait_at_most(self, waiter: Waiter, seconds: float) -> None:
        on_cancel, timer = waiter.on_cancel, trio.move_on_after(max(seconds, 0))
        if on_cancel is not None:  # running out of time is a wake-up, not a cancellation
            waiter.on_cancel = lambda: timer.cancel_called or on_cancel()
        with timer:
            await waiter

    async def watch(self, reader: socket.socket, callback: Callback) -> Callback:
        scope = trio.CancelScope()

        async def serve() -> None:
            with scope, suppress(trio.ClosedResourceError):
                while not scope.cancel_called:
                    await trio.lowlevel.wait_readable(reader)
                    if not scope.cancel_called:
                        callback()
                        drain(reader)

        def close() -> None:
            if self.is_current():
                scope.cancel()
                trio.lowlevel.notify_closing(reader)
            reader.close()

        trio.lowlevel.spawn_system_task(serve, name="aioqnn results")
        return close
