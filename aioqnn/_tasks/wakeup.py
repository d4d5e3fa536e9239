"""Deadlines, and `Wakeup`, with which a task sleeps until it is woken or a deadline passes."""

from collections.abc import Awaitable, Callable
from numbers import Real
from time import perf_counter_ns

import anyio

from ..errors import InputError
from .protocol import Callback, Loop, Waiter

#: Deadlines are in `time.perf_counter_ns()`, which is also the C core's clock.
NEVER = 0

_LONGEST = 1e9  # seconds; a longer timeout is none, and would not fit the core's integers
#: How often a shielded wait looks again, in seconds, in case a signal handler lost its wake-up.
_LOOK_AGAIN = 0.25


def check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, float | Real) or timeout != timeout:
        raise InputError(f"timeout is {timeout!r}. Give a number of seconds, or None for no limit.")


def deadline_after(seconds: float | None) -> int:
    if seconds is None or seconds > _LONGEST:
        return NEVER
    return perf_counter_ns() + int(max(seconds, 0) * 1e9)


def has_passed(deadline: int) -> bool:
    return deadline != NEVER and perf_counter_ns() >= deadline


def seconds_until(deadline: int) -> float | None:
    return None if deadline == NEVER else max(deadline - perf_counter_ns(), 0) / 1e9


class Wakeup:
    """Lets one task sleep until another task, a callback or a thread wakes it.

    Unlike an event, it does not remember a `wake` that came while nobody was waiting. So the task
    must check its condition first, and wait only if that does not hold yet.
    """

    __slots__ = ("_waiter", "loop")

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._waiter: Waiter | None = None

    def wake(self) -> None:
        if (waiter := self._waiter) is not None:
            waiter.wake()
            self._waiter = None

    def wake_threadsafe(self) -> None:
        self.loop.call_soon_threadsafe(self.wake)

    def wait(self, deadline: int = NEVER, on_cancel: Callback | None = None) -> Awaitable[None]:
        """Sleep until `wake` is called or `deadline`, a time in ``perf_counter_ns``, passes.

        A deadline of 0 (`NEVER`) is none, and a deadline that passes raises nothing. If the
        sleeping task is cancelled, `on_cancel` is called at once, before the task itself resumes.
        """
        self._waiter = waiter = self.loop.waiter()
        waiter.on_cancel = on_cancel
        if deadline == NEVER:
            return waiter
        return self.loop.wait_at_most(waiter, (deadline - perf_counter_ns()) / 1e9)

    async def wait_shielded(
        self, done: Callable[[], bool], deadline: int = NEVER, every: float | None = None
    ) -> None:
        """Sleep until `done()` is true or `deadline`, a time in ``perf_counter_ns``, passes.

        A deadline of 0 (`NEVER`) is none, and a deadline that passes raises nothing. A cancellation
        that comes meanwhile takes effect only after the sleep. `done` is called after each wake-up,
        and also every `every` seconds, or four times a second if that is None.
        """
        # The shield holds off cancel scopes, but not Task.cancel() and asyncio.timeout().
        cancelled = None
        with anyio.CancelScope(shield=True):
            while not done() and not has_passed(deadline):
                try:
                    soon = deadline_after(every or _LOOK_AGAIN)
                    await self.wait(min(deadline or soon, soon))
                except anyio.get_cancelled_exc_class() as error:
                    cancelled = error
        if cancelled is not None:
            try:
                raise cancelled
            finally:
                del cancelled  # its traceback holds this frame
