"""Watching one request for a client that is too slow, or has gone."""

import asyncio
from collections.abc import Callable

from starlette.types import Receive

from ..signal import CancelToken

#: Seconds before a request is watched. A quicker one is spared the cost of timers and a task.
_QUICK = 0.01


class Watch:
    """Expires `timeout` when the client is too slow, and cancels `token` when it hangs up.

    The request must run inside `timeout`. Watching starts once the request is `_QUICK` old.
    """

    def __init__(self, receive: Receive, seconds: float) -> None:
        self.token, self.timeout = CancelToken(), asyncio.timeout(None)
        self._receive, self._seconds, self._loop = receive, seconds, asyncio.get_running_loop()
        self._wanted: Callable[[], None] | None = self._limit
        self._timer: asyncio.Handle | None = self._loop.call_later(_QUICK, self._begin)
        self._listener: asyncio.Task[None] | None = None

    def working(self) -> None:
        """The body has arrived: lift the time limit, and listen for a hang-up."""
        self._wanted = self._listen
        if self._timer is None:
            self._listen()

    def sending(self) -> None:
        """The answer is ready: give the client a new time limit in which to read it."""
        self._wanted = self._limit
        if self._timer is None:
            self._limit()

    def close(self) -> None:
        for pending in (self._timer, self._listener):
            if pending is not None:
                pending.cancel()
        self._wanted = None  # break a reference cycle that would keep the connection's buffers

    def _begin(self) -> None:
        self._timer = None
        if self._wanted:
            self._wanted()

    def _limit(self) -> None:
        self.timeout.reschedule(self._loop.time() + self._seconds)

    def _listen(self) -> None:
        self.timeout.reschedule(None)
        self._listener = self._loop.create_task(self._cancel_on_hang_up())

    async def _cancel_on_hang_up(self) -> None:
        await self._receive()  # after the body, the only message is the disconnect
        self.token.cancel("the client hung up")
