"""`CancelToken`."""

from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import NoReturn

from .._tasks.loops import current_loop
from .._tasks.wakeup import NEVER, Wakeup, check_timeout, deadline_after, has_passed
from ..errors import AbortedError, QnnError, TimedOutError

_Cause = tuple[int, object, bool]  # when, the reason, and whether it was a timeout


class CancelToken:
    """Cancels the calls that it is passed to, from any thread.

        token = CancelToken(timeout=2)
        results = await asyncio.gather(*(graph.execute(x, cancel=token) for x in batch))

    After ``token.cancel()`` those calls raise `AbortedError`. After `timeout` seconds, counted
    from now, they raise `TimedOutError`. A token belongs to no event loop, is never reset, and
    keeps nothing of the calls that have ended.
    """

    # There is no lock, so that a signal handler can cancel. Each step below is one atomic
    # operation on a list or dict, and both sides publish their part before they look at the other.

    def __init__(self, timeout: float | None = None) -> None:
        if timeout is not None:
            check_timeout(timeout)
        self._timeout = timeout
        self._own_deadline = self._deadline = deadline_after(timeout)
        self._parent: CancelToken | None = None
        self._causes: list[_Cause] = []
        self._callbacks: dict[Callable[[], object], None] = {}

    def cancel(self, reason: object = None) -> None:
        """Cancel this token and its children. Only the first reason counts."""
        if self._causes:
            return
        self._causes.append((perf_counter_ns(), reason, False))
        # Newest first, so that stopping a running call lets none of the queued ones start.
        for callback in reversed([*self._callbacks]):
            callback()

    @property
    def cancelled(self) -> bool:
        """Whether this token, or one above it, was cancelled or has timed out."""
        return self._cause() is not None

    @property
    def reason(self) -> object:
        """What was given to `cancel`, or a text that says it timed out; None until then."""
        cause = self._cause()
        return cause[1] if cause else None

    def child(self, timeout: float | None = None) -> "CancelToken":
        """A token that is cancelled with this one, and can also be cancelled alone."""
        child = CancelToken(timeout)
        child._parent = self  # links point up only, so a parent holds none of its children
        child._deadline = min(filter(None, (child._deadline, self._deadline)), default=NEVER)
        return child

    async def wait(self) -> None:
        """Return once the token is cancelled."""
        bell = Wakeup(current_loop())
        self._subscribe(bell.ring_threadsafe)
        try:
            while not self.cancelled:
                await bell.wait(self._deadline)
        finally:
            self._unsubscribe(bell.ring_threadsafe)

    def __repr__(self) -> str:
        return f"<CancelToken cancelled: {self.reason!r}>" if self.cancelled else "<CancelToken>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a CancelToken cannot be copied or sent to another process, since cancel() would not "
            "reach the copy. Share the token itself, or make one in each process."
        )

    def _chain(self) -> Iterator["CancelToken"]:
        token: CancelToken | None = self
        while token is not None:
            yield token
            token = token._parent

    def _cause(self) -> _Cause | None:
        causes = []
        for token in self._chain():
            causes += token._causes[:1]
            if has_passed(token._own_deadline):
                causes.append((token._own_deadline, f"timed out after {token._timeout} s", True))
        return min(causes, key=lambda cause: cause[0]) if causes else None

    def _error(self, what: str) -> QnnError | None:
        if (cause := self._cause()) is None:
            return None
        _, reason, timed_out = cause
        if timed_out:
            return TimedOutError(f"{what} did not finish: its token {reason}. Allow more time.")
        return AbortedError(f"{what} was cancelled{'.' if reason is None else f': {reason}'}")

    def _subscribe(self, callback: Callable[[], object]) -> None:
        """Call back on `cancel`, now if that was earlier, and perhaps more than once."""
        for token in self._chain():
            token._callbacks[callback] = None
            if token._causes:
                callback()

    def _unsubscribe(self, callback: Callable[[], object]) -> None:
        for token in self._chain():
            token._callbacks.pop(callback, None)
