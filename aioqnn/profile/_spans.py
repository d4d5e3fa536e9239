"""Turns intervals into spans, a little at a time.

The work is done on the event loop, between its other callbacks. A thread would be worse: it
would take the GIL and keep it for the interpreter's whole switch interval, 5 ms.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from opentelemetry import trace
from opentelemetry.context import Context

from ._timeline import Interval

logger = logging.getLogger("aioqnn.profile")

Steps = Iterator[None]
"""Work that yields wherever it may pause."""

_SLICE_NS = 100_000  # a finished call waits out the slice, so it is kept short
_MAX_BACKLOG = 1024  # calls; reached only if the application hardly lets the loop turn


def write(tracer: trace.Tracer, parent: Context | None, intervals: Iterable[Interval]) -> Steps:
    for name, start, end, attributes, children in intervals:
        span = tracer.start_span(name, parent, attributes=attributes, start_time=start * 1000)
        span.end(end * 1000)
        yield
        if children:
            yield from write(tracer, trace.set_span_in_context(span, parent), children)


class Backlog:
    """Span work that waits for its turn on the loop."""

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
        """Do one slice, on any thread, and say whether more is left."""
        deadline = time.perf_counter_ns() + _SLICE_NS
        while time.perf_counter_ns() < deadline:
            try:
                job = self._jobs.popleft()  # out of the queue, no other thread can resume it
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
