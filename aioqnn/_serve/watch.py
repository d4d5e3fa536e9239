"""Watching one request for a client that is too slow, or has gone."""

import asyncio
from collections.abc import Callable

from starlette.types import Receive

from ..signal import CancelToken

#: Seconds before a request is watched. A quicker one is spared the cost of timers and a task.
_QUICK = 0.01


class Watch:
    """Watches one HTTP request for a client that is too slow, or that hangs up.

    The request must be handled inside the `timeout` attribute, an `asyncio.timeout` that expires
    when the client takes over `seconds` to send the body or to read the response. The `token`
    attribute is cancelled when ASGI's `receive` reports a hang-up. Watching starts only after 10
    ms, so quick requests do not pay for it.
    """

    def __init__(self, receive: Receive, seconds: float) -> None:
        self.token, self.timeout = CancelToken(), asyncio.timeout(None)
        self._receive, self._seconds, self._loop = receive, seconds, asyncio.get_running_loop()
        self._next_step: Callable[[], None] | None = self._limit
        self._timer: asyncio.Handle | None = self._loop.call_later(_QUICK, self._begin)
        self._listener: asyncio.Task[None] | None = None

    def working(self) -> None:
        """Note that the request's body has arrived: lift the time limit, and watch for hang-ups."""
        self._next_step = self._listen
        if self._timer is None:
            self._listen()

    def sending(self) -> None:
        """Note that the response is ready, and start the time limit for the client to read it."""
        self._next_step = self._limit
        if self._timer is None:
            self._limit()

    def close(self) -> None:
        for pending in (self._timer, self._listener):
            if pending is not None:
                pending.cancel()
        self._next_step = None  # break a reference cycle that would keep the connection's buffers

    def _begin(self) -> None:
        self._timer = None
        if self._next_step:
            self._next_step()

    def _limit(self) -> None:
        self.timeout.reschedule(self._loop.time() + self._seconds)

    def _listen(self) -> None:
        self.timeout.reschedule(None)
        self._listener = self._loop.create_task(self._cancel_on_hang_up())

    async def _cancel_on_hang_up(self) -> None:
        await self._receive()  # after the body, the only message is the disconnect
        self.token.cancel("the client hung up")
