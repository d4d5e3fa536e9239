"""Writes intervals, which are named periods with attributes and children, as OpenTelemetry spans.

It yields after each span, so that the event loop can run in between.
"""

from collections.abc import Iterable, Iterator

from opentelemetry import trace
from opentelemetry.context import Context

from ._timeline import Interval

Steps = Iterator[None]
"""Work that yields wherever it may pause."""


def write(tracer: trace.Tracer, parent: Context | None, intervals: Iterable[Interval]) -> Steps:
    for name, start, end, attributes, children in intervals:
        span = tracer.start_span(name, parent, attributes=attributes, start_time=start * 1000)
        span.end(end * 1000)
        yield
        if children:
            yield from write(tracer, trace.set_span_in_context(span, parent), children)
