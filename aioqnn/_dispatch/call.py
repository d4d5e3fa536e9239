"""One call that is under way, and everything that can end it early."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any, Protocol

import anyio

from .._tasks.protocol import Loop
from .._tasks.wakeup import NEVER, Wakeup, deadline_after, has_passed, seconds_until
from ..errors import QnnError, TimedOutError
from .core import STALE, Result
from .delays import ALLOW_MORE_TIME
from .history import CallLog
from .tokens import TokenState


class WithdrawnError(Exception):
    """Raised inside a call whose job was taken out of the queue because a newer input has come.

    The runner of a ``stream(latest=True)`` catches it, and submits the newer input instead.
    """


class Dispatch(Protocol):
    """The attributes and methods of the `Dispatcher` that a call uses."""

    loop: Loop
    forked: bool
    given_up: bool

    def cancel(self, job: Any) -> None: ...

    def deliver(self) -> None: ...


class Call(Wakeup):
    """One execute, load or finalize that is under way, with its deadline and its cancel token.

    `Dispatcher.begin` makes one for that `dispatcher`, and `Dispatcher.end` ends it. `ticket` is
    its number in order of arrival. `what` is how errors name it, and `owner` is the model whose
    closing fails it. `priority` runs from 0, the lowest, to 3. Its deadline is `timeout` seconds
    from now, or that of its cancel `token` if that is sooner.

    It also holds its current job and that job's result. The caller's task sleeps on it until the
    job ends or the call is interrupted.
    """

    admitted = False
    is_withdrawn = False  # its job has left the queue, to be replaced
    error: Callable[[], QnnError | None] | None  # makes the interruption's error
    job: Any  # while it is set, the backend may be using the call's buffers
    result: Result | None = None
    passed: Sequence[Result] | None = None  # None unless its job is a chain
    unfinished: Any = None  # if it failed, its runner's `RunResult` up to then
    _scope: anyio.CancelScope | None = None

    def __init__(
        self,
        dispatcher: Dispatch,
        ticket: int,
        what: str,
        owner: object,
        priority: int,
        timeout: float | None,
        token: TokenState | None,
    ) -> None:
        self.loop, self._waiter = dispatcher.loop, None
        self._dispatcher, self.ticket, self.what, self.owner = dispatcher, ticket, what, owner
        self.priority, self._timeout, self.token = priority, timeout, token
        self.deadline = NEVER if timeout is None else deadline_after(timeout)
        self.error = self.job = None
        self.log: CallLog | None = None  # only an execute has one
        if token is not None:
            self.deadline = min(filter(None, (self.deadline, token.deadline)), default=NEVER)
            token.subscribe(self.token_cancelled)

    def token_cancelled(self) -> None:
        token, what = self.token, self.what
        self.interrupt(lambda: token.error(what) if token else None)

    def interrupt(self, error: Callable[[], QnnError | None]) -> None:
        """Make the call fail now, with the exception that the function `error` makes.

        If that function gives None, the call fails as timed out. The call's job is dropped or
        aborted. A call that is already interrupted keeps its first error. Any thread may call this.
        """
        if self.error is None and not self._dispatcher.forked:
            self.error = error
            self.abandon()
            self.loop.call_soon_threadsafe(self._interrupted)

    def _interrupted(self) -> None:
        if self._scope is not None:
            self._scope.cancel()
        self.wake()

    def abandon(self) -> None:
        """Drop the call's job from the queue, or ask the device to abort it if it is running.

        A running job that has no abort signal runs on. This does nothing if the call has no job.
        Any thread may call this.
        """
        if (job := self.job) is not None:
            self._dispatcher.cancel(job)

    def check(self) -> None:
        """Raise the call's error if it is cancelled or closed, or its deadline has passed.

        Closed means that its model or its backend was closed while it was under way.
        """
        if self.error is not None:
            raise self.error() or self._timed_out()
        if self.deadline and has_passed(self.deadline):
            raise self._timed_out()

    def _timed_out(self) -> QnnError:
        return (self.token and self.token.error(self.what)) or TimedOutError(
            f"{self.what} did not finish within its timeout of {float(self._timeout or 0):g} s. "
            f"{ALLOW_MORE_TIME}"
        )

    def is_waiting_for_device(self) -> bool:
        """Whether the call waits for admission, for its job, or for a reload after a restart."""
        is_stale = self.result is not None and self.result[1] == STALE
        return not self.admitted or self.job is not None or is_stale

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Count the block as time in which the host, and not the device, runs the model."""
        start = perf_counter_ns()
        try:
            yield
        finally:
            if (log := self.log) is not None:
                log.started, log.ended = log.started or start, perf_counter_ns()
                log.on_host += log.ended - start
                log.model.on_host += log.ended - start

    def timing(self) -> tuple[int, int] | None:
        """When the call's last job started and ended in the backend, in `time.perf_counter_ns`.

        It is None if that job never started or has not ended.
        """
        return self.result[2:4] if self.result and self.result[2] and self.job is None else None

    def pause(self) -> Awaitable[None]:
        """Sleep until the call is woken or its deadline passes.

        It raises at once if the call is already interrupted or out of time, but not after the
        sleep. If the sleeping task is cancelled, the call's job is dropped or aborted.
        """
        self.check()
        return self.wait(self.deadline, self.abandon)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """If the call is interrupted or times out, cancel the block and raise the call's error."""
        self.check()
        try:
            with anyio.move_on_after(seconds_until(self.deadline)) as scope:
                self._scope = scope
                yield
        finally:
            self._scope = None
        if scope.cancelled_caught:
            self.check()
            raise self._timed_out()

    async def released(self) -> None:
        """Wait until the backend no longer uses the call's buffers, or has been declared hung.

        If the waiting task is cancelled meanwhile, the cancellation takes effect only after that.
        """
        await self.wait_shielded(self._is_released)

    def _is_released(self) -> bool:
        if self.job is not None:  # trio stops listening once an exception has hit its system task
            self._dispatcher.deliver()
        return self.job is None or self._dispatcher.given_up
