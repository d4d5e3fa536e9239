"""The span and the metrics of one generation, in which a model produces tokens one after another.

They hold counts and times, and never a token or any text.
"""

import time
from collections.abc import Awaitable
from typing import TypeVar

from opentelemetry import context, trace

from ..profile._timeline import Attributes
from .budgets import logger
from .failures import CANCELLED, Failure
from .records import Record, Telemetry

T = TypeVar("T")


class GenerationRecord(Record):
    """Records the span and the metrics of one reply of a language model, or of one transcription.

    Their names follow OpenTelemetry's conventions for GenAI. The span starts when this object is
    created, and `finish` ends it. `shared` has the backend's tracer and instruments. `operation`,
    such as "text_completion", and the `model` name the span. `prompt` is the number of input
    tokens, and `most` is the limit on output tokens, or None.
    """

    def __init__(
        self, shared: Telemetry, operation: str, model: str, prompt: int, most: int | None
    ) -> None:
        self._labels: Attributes = shared.attributes | {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "aioqnn",
            "gen_ai.request.model": model,
        }
        asked: Attributes = {} if most is None else {"gen_ai.request.max_tokens": int(most)}
        counts: Attributes = {"gen_ai.usage.input_tokens": prompt}
        super().__init__(shared, f"{operation} {model}", self._labels | asked | counts)
        self._open()
        self.given = 0
        self.reason: str | None = None  # "stop" or "length", once it has ended by itself
        self._failure: Failure | None = None
        self._chosen = self._first_ns = self._last_ns = self._omitted = 0

    def step(self, call: Awaitable[T]) -> Awaitable[T]:
        """Give what to await in place of `call`, which is one run of the model during a generation.

        The call's spans become children of the generation's span. Past the limit on spans per
        second, the call gets none, and is only counted as omitted.
        """
        return call if self._shared.tracer is None else self._traced(call)

    async def _traced(self, call: Awaitable[T]) -> T:
        span, budget = self._open(), self._shared.stage_budget
        if span.is_recording() and not budget.has(1):
            self._omitted += 1
            own = span.get_span_context()
            span = trace.NonRecordingSpan(trace.SpanContext(own.trace_id, own.span_id, False))
        elif span.is_recording():
            budget.spend(1)
        attached = context.attach(trace.set_span_in_context(span))
        try:
            return await call
        finally:
            context.detach(attached)

    def chose(self) -> None:
        """Note that the model has just chosen a token, for the metrics of time per token.

        A stop token counts too.
        """
        self._last_ns, self._failure = time.perf_counter_ns(), None
        self._first_ns = self._first_ns or self._last_ns
        self._chosen += 1

    def failed(self, error: Exception) -> None:
        self._failure = Failure.of(error)

    def finish(self) -> None:
        try:
            span, failure, instruments = self._open(), self._failure, self._shared.instruments
            left_early = failure is None and self.reason is None
            outcome = self._outcome(CANCELLED if left_early else failure)
            span.set_attribute("gen_ai.usage.output_tokens", self.given)
            reason = self.reason or str(outcome["qnn.outcome"])
            span.set_attribute("gen_ai.response.finish_reasons", [reason])
            if self._omitted:
                span.set_attribute("qnn.steps.omitted", self._omitted)
            first = (self._first_ns - self._started_ns) / 1e9
            if self._chosen:
                span.set_attribute("gen_ai.response.time_to_first_chunk", first)
            span.end(self._window()[1] * 1000)
            if instruments is not None and self._chosen:
                instruments.first_token.record(first, self._labels, self._parent())
            if instruments is not None and self._chosen > 1:
                each = (self._last_ns - self._first_ns) / 1e9 / (self._chosen - 1)
                instruments.next_token.record(each, self._labels, self._parent())
        except Exception:
            logger.exception("Could not record a generation")
