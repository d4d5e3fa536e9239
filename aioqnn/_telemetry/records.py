"""The span and the measurements of one call, or of one load."""

import contextvars
import itertools
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Self

from opentelemetry import context, trace

from .._qnn.events import RawEvent
from .._tasks.loops import current_loop
from ..errors import AbortedError, QnnError, TimedOutError
from ..profile import _events as events
from ..profile import _timeline as timeline
from ..profile._data import CallRows, identity, unread
from ..profile._profile import Profile, profile_of_rows
from ..profile._spans import Steps, write
from ..profile._timeline import Attributes, Interval, Window
from ..profile._tracing import Tracing
from . import parts
from .budgets import Backlog, Budget, logger
from .metrics import Instruments

_EVENTS_PER_STEP = 32
_OK: Attributes = {"qnn.outcome": "ok"}


class Telemetry:
    """What all the records of one backend share."""

    def __init__(self, tracing: Tracing, backend: str, soc: str | None, emulated: bool) -> None:
        self.tracer: trace.Tracer | None = None
        self.instruments: Instruments | None = None
        self.call_soon = current_loop().call_soon
        self.backlog = Backlog(self.call_soon)
        self.backend, self.soc, self.emulated = backend, soc, emulated
        self.attributes = identity(backend=backend, soc=soc, emulated=emulated)
        self.stage_budget = Budget(tracing.stage_spans_per_second)
        self.op_budget = Budget(tracing.op_spans_per_second)
        self.max_ops = max(min(tracing.op_spans_per_call, tracing.op_spans_per_second - 1), 0)

    def has_room_for_ops(self) -> bool:
        # Every call needs room for the largest, or a small busy model would starve a large one.
        return self.max_ops > 0 and self.op_budget.has(self.max_ops + 1)


class GraphTelemetry:
    def __init__(self, shared: Telemetry, model: str, graph: str) -> None:
        self.shared = shared
        self.span_name = f"qnn.execute {model}"
        self.attributes = shared.attributes | identity(model=model, graph=graph)
        self.op_spans = shared.max_ops + 1  # what a call needs, until one has shown it
        self.op_count = 0  # once a call has shown it, and that no op has a timestamp to place


class Record:
    """A span that starts now. Its children are made later, from times on the monotonic clock."""

    def __init__(self, shared: Telemetry, name: str, attributes: Attributes) -> None:
        self._shared, self._name, self._attributes = shared, name, attributes
        self._start = time.time_ns() // 1000
        self._started_ns = time.perf_counter_ns()
        self._caller = contextvars.copy_context()
        self._made: trace.Span | None = None

    def _open(self) -> trace.Span:
        """The span, made on first use as if the caller had made it at the start."""
        if self._made is None:
            self._made = trace.INVALID_SPAN
            if (tracer := self._shared.tracer) is not None:
                try:
                    self._made = self._caller.run(
                        tracer.start_span,
                        self._name,
                        attributes=self._attributes,
                        start_time=self._start * 1000,
                    )
                except Exception:  # a broken sampler or processor must not fail the call
                    logger.exception("Could not start a span")
        return self._made

    def _wall(self, perf_counter_ns: int) -> int:
        return self._start + (perf_counter_ns - self._started_ns) // 1000

    def _window(self) -> Window:
        return self._start, max(self._wall(time.perf_counter_ns()), self._start + 2)

    def _parent(self) -> context.Context:
        return trace.set_span_in_context(self._open(), self._caller.run(context.get_current))

    def _outcome(self, error: BaseException | None) -> Attributes:
        """Mark the span with how the call ended, and give the same as attributes for metrics."""
        if error is None:
            outcome = _OK
        elif isinstance(error, AbortedError) or not isinstance(error, Exception):
            outcome = {"qnn.outcome": "cancelled"}  # the caller's wish, so not an error
        else:
            kind = "timeout" if isinstance(error, TimedOutError) else "error"
            outcome = {"qnn.outcome": kind, "error.type": type(error).__qualname__}
            self._open().set_status(trace.StatusCode.ERROR, str(error))
            if isinstance(error, QnnError) and error.code is not None:
                self._open().set_attribute("qnn.error.code", error.code)
        self._open().set_attributes(outcome)
        return outcome


class CallRecord(Record):
    """One ``execute``."""

    _parts: Sequence[tuple[parts.Part, int, int]] = ()

    def __init__(self, graph: GraphTelemetry, priority: str, look: Callable[[], object]) -> None:
        """`look` finds a meter provider that the application has set since the last call."""
        attributes = graph.attributes | {"qnn.priority": priority}
        super().__init__(graph.shared, graph.span_name, attributes)
        self._graph = graph
        self._reserved = 0
        self._prepared, self._look = False, look
        if graph.shared.tracer is not None:
            graph.shared.call_soon(self._prepare)  # by then the device is at work, so this is free

    def _prepare(self) -> None:
        """Do ahead what the caller would otherwise wait for, once the device has finished."""
        if not self._prepared:
            self._prepared = True
            self._open().set_attributes(_OK)
            if self._shared.tracer is not None:
                self._look()

    def wants_detail(self) -> bool:
        """Whether op spans would be made. If so they are reserved, for calls may overlap."""
        shared = self._shared
        wanted = self._open().is_recording() and self._has_room(3) and shared.has_room_for_ops()
        if wanted and not self._reserved:
            self._reserved = self._graph.op_spans
            shared.op_budget.spend(self._reserved)
        return self._reserved > 0

    def note_size(self, size: str, padding: float) -> None:
        """For a model of several sizes: which one ran, and the share of it that was padding."""
        self._open().set_attributes({"qnn.size": size, "qnn.padding": padding})

    def _has_room(self, stages: int) -> bool:
        return self._shared.backlog.has_room() and self._shared.stage_budget.has(stages)

    def had_parts(self, described: Sequence[parts.Part], ran: Sequence[Sequence[Any]]) -> None:
        """Before `finish`: the model's parts, and the core's result for each that ran."""
        self._parts = [(part, one[2], one[3]) for part, one in zip(described, ran, strict=False)]

    def finish(
        self, error: BaseException | None, timing: tuple[int, int] | None, profile: Profile | None
    ) -> None:
        """Call once, on the loop. `timing` is the native call's, in ``perf_counter_ns``."""
        try:
            window = self._window()
            self._prepare()
            outcome = _OK if error is None else self._outcome(error)
            if timing is not None and self._open().is_recording():
                self._plan_children(window, timing, profile)
            else:
                self._shared.op_budget.spend(-self._reserved)
            self._open().end(window[1] * 1000)
            if self._shared.instruments is not None:
                self._measure(self._shared.instruments, window, timing, outcome)
        except Exception:
            logger.exception("Could not record a call")

    def _plan_children(
        self, window: Window, timing: tuple[int, int], profile: Profile | None
    ) -> None:
        after_queue = window[0] + 1, window[1]
        native = timeline.clamp(self._wall(timing[0]), self._wall(timing[1]), after_queue)
        shown = min(len(self._parts), parts.MAX_PARTS) or 1
        stages = 1 + shown * (1 if profile is None else 2)
        if self._parts:
            self._open().set_attribute("qnn.parts.count", len(self._parts))
        if (self._reserved and not self._parts) or self._has_room(stages):
            self._shared.stage_budget.spend(stages)
            write_them = self._write_parts if self._parts else self._write_children
            self._shared.backlog.add(write_them(native, profile))
        else:
            self._shared.op_budget.spend(-self._reserved)
            self._open().set_attributes(
                {
                    "qnn.stages.omitted": stages,
                    "qnn.queue.duration": (native[0] - window[0]) / 1e6,
                    "qnn.device.duration": (native[1] - native[0]) / 1e6,
                }
            )

    def _write_children(self, native: Window, profile: Profile | None) -> Steps:
        shared = self._shared
        assert shared.tracer is not None
        device = Interval("device", *native, {})
        shared.op_budget.spend(-self._reserved)
        if profile is not None:
            graph = self._graph
            with_ops = self._reserved or shared.has_room_for_ops()
            # Reading ops is most of the work, and without their spans only their number is used.
            outline = not with_ops and graph.op_count > 0
            run, rows = unread(profile, outline)
            while batch := list(itertools.islice(rows, _EVENTS_PER_STEP)):
                run.add(batch)
                yield
            if run.nodes and not outline:
                graph.op_count = 0 if run.has_timestamps else len(run.nodes)
            max_ops = shared.max_ops if run.nodes and with_ops else 0
            if max_ops:
                graph.op_spans = min(len(run.nodes), max_ops + 1)
                shared.op_budget.spend(graph.op_spans)
                yield from run.reading_details()
            count = graph.op_count if outline else None
            device = timeline.device(run, native, max_ops, (0, self._wall(0)), count)
            yield
        queue = Interval("queue", self._start, native[0], {})
        yield from write(shared.tracer, self._parent(), (queue, device))

    def _write_parts(self, native: Window, profile: Profile | None) -> Steps:
        shared = self._shared
        assert shared.tracer is not None
        shared.op_budget.spend(-self._reserved)
        with_ops = profile is not None and (self._reserved or shared.has_room_for_ops())
        ran = [
            parts.Ran(number, part, timeline.clamp(self._wall(start), self._wall(end), native))
            for number, (part, start, end) in enumerate(self._parts)
        ]
        max_ops, clocks = shared.max_ops if with_ops else 0, (0, self._wall(0))
        intervals = yield from parts.intervals(
            parts.longest(ran), profile, max_ops, shared.op_budget.spend, clocks
        )
        queue = Interval("queue", self._start, native[0], {})
        yield from write(shared.tracer, self._parent(), (queue, *intervals))

    def _measure(
        self, to: Instruments, window: Window, timing: tuple[int, int] | None, outcome: Attributes
    ) -> None:
        labels = self._attributes | outcome
        exemplar = self._parent()
        to.duration.record((window[1] - window[0]) / 1e6, labels, exemplar)
        to.outcomes.add(1, labels, exemplar)
        if timing is not None:
            waited = max(timing[0] - self._started_ns, 0) / 1e9
            to.queue_time.record(waited, self._attributes, exemplar)


class Operation(Record):
    """A load, a finalize or the like. Its owner fills in the attributes as it learns them."""

    def __init__(self, shared: Telemetry, kind: str, model: str) -> None:
        super().__init__(shared, f"qnn.{kind} {model}", shared.attributes | identity(model=model))
        self._kind, self._model = kind, model
        self._ended: Window | None = None
        self.cache: str | None = None  # "hit" or "miss"
        self.stages: Sequence[tuple[str, int, int]] = ()  # name, start and end in time_ns
        self.timing: tuple[int, int] | None = None  # the native call, in perf_counter_ns
        self.events: Sequence[RawEvent] = ()  # of the native call

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._ended = window = self._window()
        try:
            labels = self._outcome(error) | identity(operation=self._kind, cache=self.cache)
            if self._shared.tracer is not None and self._open().is_recording():
                attributes, stages = timeline.stages(self._rows(), window)
                self._open().set_attributes({**attributes, **labels})
                self._shared.backlog.add(write(self._shared.tracer, self._parent(), stages))
            self._open().end(window[1] * 1000)
            if self._shared.instruments is not None:
                seconds = (window[1] - window[0]) / 1e6
                self._shared.instruments.load_time.record(seconds, self._attributes | labels)
        except Exception:
            logger.exception("Could not record a %s", self._kind)

    def _rows(self) -> list[RawEvent]:
        """The stages as events, each under the stage that holds it, then the backend's own."""
        spans = [(start // 1000, end // 1000, name, False) for name, start, end in self.stages]
        if self.timing is not None:
            spans.append((self._wall(self.timing[0]), self._wall(self.timing[1]), "device", True))
        rows: list[RawEvent] = []
        open_until: list[int] = []
        for start, end, name, native in sorted(spans, key=lambda span: (span[0], -span[1])):
            while open_until and (end > open_until[-1] or start >= open_until[-1]):
                open_until.pop()
            depth, length = len(open_until), max(end - start, 0)
            rows.append(
                RawEvent(
                    depth, events.UNTYPED, events.MICROSECONDS, length, start, name, None, None
                )
            )
            if native:
                rows += [row._replace(depth=row.depth + depth + 1) for row in self.events]
            else:
                open_until.append(end)
        return rows if self.timing is not None else [*rows, *self.events]

    def profile(self) -> Profile:
        start, end = self._ended or self._window()
        shared = self._shared
        labels: dict[str, str | bool | None] = {
            "operation": self._kind,
            "model": self._model,
            "backend": shared.backend,
            "soc": shared.soc,
            "emulated": shared.emulated,
            "cache": self.cache,
        }
        return profile_of_rows(CallRows(self._rows(), labels, elapsed=end - start))
