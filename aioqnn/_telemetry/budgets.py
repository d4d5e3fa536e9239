"""Limits how many spans are made in a second, and how long making them may hold the event loop.

Spans are made on the event loop, between its other callbacks. A thread would be worse: it would
take the GIL and keep it for the interpreter's whole switch interval, 5 ms.
"""

import logging
import time
from collections import deque
from collections.abc import Callable

from ..profile._spans import Steps

logger = logging.getLogger("aioqnn.profile")

_RATE_WHILE_SHORT = 0.25
_SLICE_NS = 100_000  # a finished call may have to wait for a slice, so it is short
_MAX_BACKLOG = 1024  # calls; reached only if the application hardly lets the loop turn


class Budget:
    """A token bucket that limits how many spans are made, to `per_second` in a second.

    It holds one second's worth, so a burst of calls is traced whole. While it keeps running out, it
    refills at only a quarter of its rate. Under such a steady flood only some calls can be traced
    in any case, and a few examples a second serve as well as many, at less cost in throughput.
    """

    def __init__(self, per_second: int) -> None:
        self._rate = per_second
        self._tokens = float(per_second)
        self._checked = self._short_until = time.monotonic()

    def has(self, tokens: int) -> bool:
        now = time.monotonic()
        short = max(min(now, self._short_until) - self._checked, 0)
        seconds = now - self._checked - short * (1 - _RATE_WHILE_SHORT)
        self._tokens = min(self._tokens + seconds * self._rate, self._rate)
        self._checked = now
        if self._tokens < tokens:
            self._short_until = now + 0.25
        return self._tokens >= tokens

    def spend(self, tokens: int) -> None:
        self._tokens -= tokens


class Backlog:
    """A queue of generators that write spans.

    The event loop advances them for 0.1 ms at a time, between its other callbacks. `call_soon` is
    the function that schedules a callback on that loop.
    """

    def __init__(self, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self._call_soon = call_soon
        self._jobs: deque[Steps] = deque()
        self._scheduled = False

    def has_room(self) -> bool:
        return len(self._jobs) < _MAX_BACKLOG

    def add(self, job: Steps) -> None:
        self._jobs.append(job)
        self._schedule()

    def _schedule(self) -> None:
        if self._jobs and not self._scheduled:
            self._scheduled = True
            self._call_soon(self._turn)

    def _turn(self) -> None:
        self._scheduled = False
        self.work()
        self._schedule()

    def work(self) -> bool:
        """Write queued spans for about 0.1 ms, and return whether any work is left.

        Any thread may call it.
        """
        deadline = time.perf_counter_ns() + _SLICE_NS
        while time.perf_counter_ns() < deadline:
            try:
                # While it is out of the queue, no other thread can resume it.
                job = self._jobs.popleft()
            except IndexError:
                break
            try:
                for _ in job:
                    if time.perf_counter_ns() >= deadline:
                        self._jobs.appendleft(job)
                        break
            except Exception:
                logger.exception("Could not record a call's spans")
        return bool(self._jobs)
