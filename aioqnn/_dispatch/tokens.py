"""The state behind a `CancelToken`, which calls read and subscribe to."""

from collections.abc import Callable, Iterator
from time import perf_counter_ns

from .._tasks.wakeup import NEVER, deadline_after, has_passed
from ..errors import AbortedError, QnnError, TimedOutError
from .delays import ALLOW_MORE_TIME

_Cause = tuple[int, object, bool]  # when, the reason, and whether it was a timeout


class TokenState:
    """Whether and why a cancel token is cancelled, and the callbacks to tell when it is.

    With a `timeout`, the token counts as cancelled that many seconds from now.
    """

    # There is no lock, so that a signal handler can cancel. Each step below is one atomic
    # operation on a list or dict, and both sides publish their part before they look at the other.

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.own_deadline = deadline_after(timeout)
        self.deadline = self.own_deadline  # or an earlier one of a token above it
        self.parent: TokenState | None = None
        self.causes: list[_Cause] = []
        self.callbacks: dict[Callable[[], object], None] = {}

    def follow(self, parent: "TokenState") -> None:
        self.parent = parent  # links point up only, so a parent holds none of its children
        self.deadline = min(filter(None, (self.deadline, parent.deadline)), default=NEVER)

    def cancel(self, reason: object) -> None:
        if self.causes:
            return
        self.causes.append((perf_counter_ns(), reason, False))
        # Newest first, so that stopping a running call lets none of the queued ones start.
        for callback in reversed([*self.callbacks]):
            callback()

    def _chain(self) -> Iterator["TokenState"]:
        token: TokenState | None = self
        while token is not None:
            yield token
            token = token.parent

    def cause(self) -> _Cause | None:
        causes = []
        for token in self._chain():
            causes += token.causes[:1]
            if has_passed(token.own_deadline):
                causes.append((token.own_deadline, f"timed out after {token.timeout} s", True))
        return min(causes, key=lambda cause: cause[0]) if causes else None

    def error(self, what: str) -> QnnError | None:
        if (cause := self.cause()) is None:
            return None
        _, reason, timed_out = cause
        if timed_out:
            return TimedOutError(f"{what} did not finish: its token {reason}. {ALLOW_MORE_TIME}")
        return AbortedError(f"{what} was cancelled{'.' if reason is None else f': {reason}'}")

    def subscribe(self, callback: Callable[[], object]) -> None:
        """Call `callback` when this token or a parent of it is cancelled, or now if one already is.

        It may be called more than once. A timeout does not call it, so a subscriber must watch the
        token's `deadline` itself.
        """
        for token in self._chain():
            token.callbacks[callback] = None
            if token.causes:
                callback()

    def unsubscribe(self, callback: Callable[[], object]) -> None:
        for token in self._chain():
            token.callbacks.pop(callback, None)


class Token:
    """The base of `CancelToken`. It keeps the state out of the names that users see."""

    def __init__(self, timeout: float | None) -> None:
        self._state = TokenState(timeout)


def state_of(token: Token) -> TokenState:
    return token._state
