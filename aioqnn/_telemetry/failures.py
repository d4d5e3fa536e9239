"""Describes errors in spans and metrics by their type and QNN's code, and never by their text.

An error's text may quote an input's value, a prompt, a path, or what QNN and ONNX Runtime logged.
So no message, exception event or stack trace goes into a span or a metric.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from opentelemetry import trace

from ..errors import AbortedError, QnnError, TimedOutError
from ..profile._timeline import Attributes


class Failure(NamedTuple):
    outcome: str  # "cancelled", "timeout" or "error"
    type: str | None = None  # None for a cancellation, which is the caller's wish and no error
    code: int | None = None

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, AbortedError) or not isinstance(error, Exception):
            return CANCELLED
        outcome = "timeout" if isinstance(error, TimedOutError) else "error"
        code = error.code if isinstance(error, QnnError) else None
        return Failure(outcome, type(error).__qualname__, code)

    def labels(self) -> Attributes:
        """The attributes that describe this failure on both metrics and spans.

        They are ``qnn.outcome``, and ``error.type`` unless it is a cancellation.
        """
        labels: Attributes = {"qnn.outcome": self.outcome}
        return labels | {"error.type": self.type} if self.type else labels

    def mark(self, span: trace.Span) -> None:
        if self.type is None:
            return
        description = self.type
        span.set_attribute("error.type", self.type)
        if self.code is not None:
            description += f" (QNN code {self.code})"
            span.set_attribute("qnn.error.code", self.code)
        span.set_status(trace.StatusCode.ERROR, description)


CANCELLED = Failure("cancelled")


@contextmanager
def current_span(tracer: trace.Tracer, name: str, **options: Any) -> Iterator[trace.Span]:
    """A context manager that starts a span called `name`, makes it the current span, and gives it.

    `options` are passed to the tracer's ``start_as_current_span``. An error in the block marks the
    span with its type and any QNN error code, and is raised again. Its text and stack trace are
    never exported. A cancellation or an `AbortedError` leaves the span unmarked.
    """
    with tracer.start_as_current_span(
        name, record_exception=False, set_status_on_exception=False, **options
    ) as span:
        try:
            yield span
        except Exception as error:
            Failure.of(error).mark(span)
            raise
