"""`CancelToken`."""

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
        """Cancel this token and its children. Only the first reason counts."""
        state_of(self).cancel(reason)

    @property
    def cancelled(self) -> bool:
        """Whether this token, or one above it, was cancelled or has timed out."""
        return state_of(self).cause() is not None

    @property
    def reason(self) -> object:
        """What was given to `cancel`, or a text that says it timed out; None until then."""
        cause = state_of(self).cause()
        return cause[1] if cause else None

    def child(self, timeout: float | None = None) -> "CancelToken":
        """A token that is cancelled with this one, and can also be cancelled alone."""
        child = CancelToken(timeout)
        state_of(child).follow(state_of(self))
        return child

    async def wait(self) -> None:
        """Return once the token is cancelled."""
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
