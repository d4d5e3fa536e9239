"""`CancelToken`, with which users cancel a group of calls or give them one timeout."""

from typing import NoReturn

from .._dispatch.tokens import Token, state_of
from .._tasks.loops import current_loop
from .._tasks.wakeup import Wakeup, check_timeout


class CancelToken(Token):
    """Cancels the calls that it is passed to, from any thread.

        token = CancelToken(timeout=2)
        results = await asyncio.gather(*(graph.execute(x, cancel=token) for x in batch))

    After ``token.cancel()`` those calls raise `AbortedError`. After `timeout` seconds, counted
    from now, they raise `TimedOutError`. A token belongs to no event loop, is never reset, and
    keeps nothing of the calls that have ended.
    """

    def __init__(self, timeout: float | None = None) -> None:
        if timeout is not None:
            check_timeout(timeout)
        super().__init__(timeout)

    def cancel(self, reason: object = None) -> None:
        """Cancel the calls that were given this token or one of its children.

        `reason` is any object that says why, and can be read back from the `reason` property. If
        the token is cancelled again, it keeps its first reason.
        """
        state_of(self).cancel(reason)

    @property
    def cancelled(self) -> bool:
        """Whether this token, or a token that it descends from, was cancelled or has timed out."""
        return state_of(self).cause() is not None

    @property
    def reason(self) -> object:
        """Why the token is cancelled, or None while it is not.

        It is the object that was given to `cancel`, which is also None if no reason was given, or a
        text that says that the token timed out. It is the earliest such reason of this token and
        the tokens that it descends from.
        """
        cause = state_of(self).cause()
        return cause[1] if cause else None

    def child(self, timeout: float | None = None) -> "CancelToken":
        """Make a new token that is cancelled whenever this one is, and can also be cancelled alone.

        With `timeout`, the new token also times out after that many seconds.
        """
        child = CancelToken(timeout)
        state_of(child).follow(state_of(self))
        return child

    async def wait(self) -> None:
        """Wait until the token is cancelled or times out."""
        state, wakeup = state_of(self), Wakeup(current_loop())
        state.subscribe(wakeup.wake_threadsafe)
        try:
            while not self.cancelled:
                await wakeup.wait(state.deadline)
        finally:
            state.unsubscribe(wakeup.wake_threadsafe)

    def __repr__(self) -> str:
        return f"<CancelToken cancelled: {self.reason!r}>" if self.cancelled else "<CancelToken>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a CancelToken cannot be copied or sent to another process, since cancel() would not "
            "reach the copy. Share the token itself, or make one in each process."
        )
