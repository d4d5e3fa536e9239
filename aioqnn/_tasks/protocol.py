"""Interfaces for the few operations that aioqnn needs from an event loop.

They are implemented once for asyncio and once for trio.
"""

import socket
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Protocol

Callback = Callable[[], object]


class Waiter(Protocol):
    """An awaitable for one use: the task that awaits it sleeps until `wake` is called on it."""

    #: Called the moment the task is cancelled, before the task itself gets to run.
    on_cancel: Callback | None

    def wake(self) -> None: ...

    def __await__(self) -> Generator[Any, None, None]: ...


class Loop(Protocol):
    #: Equal for two `Loop`s that stand for the same event loop.
    key: object

    def is_current(self) -> bool: ...

    def call_soon(self, callback: Callback) -> None: ...

    def call_soon_threadsafe(self, callback: Callback) -> bool:
        """Schedule `callback` from any thread. Gives False if the loop has ended."""

    def start_task(self, function: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        """Run `function` in a background task called `name`, which belongs to no task group.

        `function` must not raise. The task inherits no context variables, so its spans do not
        become children of the caller's span, which may end before they do.
        """

    def waiter(self) -> Waiter: ...

    def wait_at_most(self, waiter: Waiter, seconds: float) -> Coroutine[Any, Any, None]: ...

    async def watch(self, reader: socket.socket, callback: Callback) -> Callback:
        """Call `callback` on the loop whenever a byte arrives on the socket `reader`.

        Returns a function that stops the watching and closes the socket.
        """


def drain(reader: socket.socket) -> None:
    """Read and discard one byte from a socket that is used to wake the event loop, if one is there.

    Call this after handling the wake-up. If Ctrl-C interrupts the handling, the byte is then still
    there, and the loop is woken again.
    """
    try:  # noqa: SIM105 - suppress() costs a microsecond on every call
        reader.recv(1)
    except BlockingIOError:
        pass
