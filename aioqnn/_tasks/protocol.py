"""The little that aioqnn needs from an event loop."""

import socket
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Protocol

Callback = Callable[[], object]


class Waiter(Protocol):
    """What a task awaits to sleep once, until `wake` is called."""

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
        """Run a task that belongs to no task group, and must not raise.

        It inherits no context variables, so its spans are not inside ones that it may outlast.
        """

    def waiter(self) -> Waiter: ...

    def wait_at_most(self, waiter: Waiter, seconds: float) -> Coroutine[Any, Any, None]: ...

    async def watch(self, reader: socket.socket, callback: Callback) -> Callback:
        """Call `callback` whenever a byte comes on `reader`. Gives a function that closes it."""


def drain(reader: socket.socket) -> None:
    """Read one wake-up byte. Do so after acting on it, so that an interrupted action is retried."""
    try:  # noqa: SIM105 - suppress() costs a microsecond on every call
        reader.recv(1)
    except BlockingIOError:
        pass
