"""Records the span and the metrics of one call.

The span has children for the call's time in the queue, on the device and in each op. The child
spans for the queue, the device, the accelerator and the parts are called its stages.
"""

import contextvars
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import context, trace

from .._dispatch.delays import Delay
from .._dispatch.history import CallLog
from .._tasks.loops import current_loop
from ..profile import _timeline as timeline
from ..profile._data import identity, read_in_steps
from ..profile._groups import nesting_in_steps
from ..profile._ops import Run
from ..profile._profile import Profile
from ..profile._spans import Steps, write
from ..profile._timeline import Attributes, Interval, Window
from ..profile._tracing import Tracing
from . import parts
from .budgets import Backlog, Budget, logger
from .failures import Failure
from .metrics import Instruments

_MAX_LINKS = 8
_OK: Attributes = {"qnn.outcome": "ok"}


class Telemetry:
    """The state that all of one backend's spans and metrics share.

    That is the tracer, the instruments, the limits on spans per second, and the queue of spans that
    are still to be written. The limits come from `tracing`, and `backend`, `soc` and `emulated`
    become attributes of spans and metrics. The tracer and the instruments are None until a provider
    has been found.
    """

    def __init__(self, tracing: Tracing, backend: str, soc: str | None, emulated: bool) -> None:
        self.tracer: trace.Tracer | None = None
        self.instruments: Instruments | None = None
        self.call_soon = current_loop().call_soon
        self.backlog = Backlog(self.call_soon)
        self.backend, self.soc, self.emulated = backend, soc, emulated
        self.attributes = identity(backend=backend, soc=soc, emulated=emulated)
        self.stage_budget = Budget(tracing.stage_spans_per_second)
        #: A second budget that only failed calls may use, so that a flood of other calls cannot
        #: take their spans.
        self.failure_budget = Budget(tracing.stage_spans_per_second // 3)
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
        # The op spans to reserve, until a call shows the real number.
        self.op_spans = shared.max_ops + 1
        self.op_count = 0  # the graph's number of ops, once known, if none of them has a timestamp


class Record:
    """The base class of the objects that record one span, which starts when the object is created.

    The span has the given `name` and `attributes`, and `shared` has the backend's tracer. Child
    spans are written afterwards, from times that were measured on the monotonic clock.
    """

    def __init__(self, shared: Telemetry, name: str, attributes: Attributes) -> None:
        self._shared, self._name, self._attributes = shared, name, attributes
        self._start = time.time_ns() // 1000
        self._started_ns = time.perf_counter_ns()
        self._caller = contextvars.copy_context()
        self._made: trace.Span | None = None

    def _open(self) -> trace.Span:
        """Return this object's span, and start it if that has not been done yet.

        However late it is started, the span has the start time and the parent that it would have
        had when this object was created. If there is no tracer, or the tracer fails, the result is
        a span that records nothing.
        """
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
        """Convert a time in ``perf_counter_ns`` to microseconds since the Unix epoch."""
        return self._start + (perf_counter_ns - self._started_ns) // 1000

    def _window(self) -> Window:
        """The span's start and the present time, both in microseconds since the Unix epoch."""
        return self._start, max(self._wall(time.perf_counter_ns()), self._start + 2)

    def _parent(self) -> context.Context:
        return trace.set_span_in_context(self._open(), self._caller.run(context.get_current))

    def _outcome(self, failure: Failure | None) -> Attributes:
        """Mark the span with how the work ended, and return the same as attributes for metrics.

        `failure` is the error, timeout or cancellation, or None for a success.
        """
        outcome = _OK
        if failure is not None:
            failure.mark(self._open())
            outcome = failure.labels()
        self._open().set_attributes(outcome)
        return outcome


class CallRecord(Record):
    """Records the span and the metrics of one call of `Graph.execute`."""

    _parts: Sequence[tuple[parts.PartLike, int, int]] = ()

    def __init__(
        self, graph: GraphTelemetry, priority: str, look: Callable[[], object], log: CallLog | None
    ) -> None:
        """Start recording a call with the given `priority`.

        `graph` holds the span name and the attributes that all calls of that graph share. `look` is
        a function that checks for a meter provider that was set since the last call. `log` is the
        call's entry in the history of calls, if it has one.
        """
        attributes = graph.attributes | {"qnn.priority": priority}
        super().__init__(graph.shared, graph.span_name, attributes)
        self._graph, self._log = graph, log
        self._reserved = 0
        self._prepared, self._look = False, look
        if graph.shared.tracer is not None:
            graph.shared.call_soon(self._prepare)  # by then the device is at work, so this is free

    def _prepare(self) -> None:
        """Start the call's span, unless that has been done.

        It also notes the span in the history of calls, so that other calls can link to it, and
        checks for a meter provider that has been set meanwhile. This normally runs while the device
        works on the call, so that the caller does not have to wait for it afterwards.
        """
        if not self._prepared:
            self._prepared = True
            span = self._open()
            span.set_attributes(_OK)
            if self._log is not None and span.get_span_context().trace_flags.sampled:
                self._log.span = span.get_span_context()
            if self._shared.tracer is not None:
                self._look()

    def wants_detail(self) -> bool:
        """Whether this call should be profiled op by op, so that its ops can get spans.

        It should if its span is being recorded, and the limits on spans per second leave room for
        its ops. If so, that room is reserved for the call.
        """
        shared = self._shared
        wanted = self._open().is_recording() and self._has_room(3) and shared.has_room_for_ops()
        if wanted and not self._reserved:
            self._reserved = self._graph.op_spans
            shared.op_budget.spend(self._reserved)
        return self._reserved > 0

    def note_size(self, size: str, padding: float) -> None:
        """Note on the call's span which `size` of the model ran, such as "sequence_length=64".

        `padding` is the share of that size that was padding, from 0 to 1.
        """
        self._open().set_attributes({"qnn.size": size, "qnn.padding": padding})

    def _has_room(self, stages: int) -> bool:
        return self._shared.backlog.has_room() and self._shared.stage_budget.has(stages)

    def _take_stages(self, stages: int, *, is_failure: bool) -> bool:
        """Charge child spans to the limit on spans per second, and return whether there was room.

        `stages` is the number of those spans, such as the ones for the queue and the device.
        Nothing is charged if there is no room. A call that failed, as `is_failure` says, may also
        use a reserve that is kept for failures.
        """
        shared = self._shared
        for budget in (shared.stage_budget, shared.failure_budget)[: 1 + is_failure]:
            if shared.backlog.has_room() and budget.has(stages):
                budget.spend(stages)
                return True
        return False

    def had_parts(self, described: Sequence[parts.PartLike], ran: Sequence[Sequence[Any]]) -> None:
        """Note that the call ran in parts, so that each part gets a span.

        Call it before the call's span is ended. `described` lists the model's parts. `ran` has the
        core's result for each part that ran, whose items 2 and 3 are its start and end in
        ``perf_counter_ns``.
        """
        each = itertools.cycle(described)  # each slice of a batch runs them all
        self._parts = [(part, one[2], one[3]) for part, one in zip(each, ran, strict=False)]
        backends = tuple(dict.fromkeys(part.backend for part in described))
        self._open().set_attributes(
            {"qnn.parts.count": max(len(described), len(ran)), "qnn.parts.backends": backends}
        )

    def succeeded(
        self,
        timing: tuple[int, int] | None,
        profile: Profile | None,
        delay_of: Callable[[CallLog], Delay],
    ) -> None:
        """End the span of a call that succeeded, and record its metrics.

        `timing` is the start and end of the call on the device, in ``perf_counter_ns``, and
        `profile` has its ops. Either is None if there is none. `delay_of` takes the call's entry in
        the history of calls, and works out which other models delayed it. It is called only if the
        span is being recorded.

        Past the limit on spans per second, the span gets no children, and is ended later, while the
        device runs the next call.
        """
        shared, log = self._shared, self._log
        try:
            self._prepare()
            if log is None or not self._open().is_recording():
                self.finish(None, timing, profile)
            elif (
                timing is None
                or self._reserved
                or not shared.backlog.has_room()
                or shared.stage_budget.has(stages := self._stage_count(profile))
            ):
                self.finish(None, timing, profile, delay_of(log))
            else:
                window = self._window()
                if log.span is not None:
                    log.model.traced.append(log)
                shared.backlog.add(self._end_without_stages(window, timing, stages, delay_of))
                if shared.instruments is not None:
                    self._measure(shared.instruments, window, timing, _OK)
        except Exception:
            logger.exception("Could not record a call")

    def _end_without_stages(
        self,
        window: Window,
        timing: tuple[int, int],
        stages: int,
        delay_of: Callable[[CallLog], Delay],
    ) -> Steps:
        assert self._log is not None
        self._note_blockers(delay_of(self._log), is_failure=False)
        durations = _durations(window, self._native(window, timing))
        self._open().set_attributes({"qnn.stages.omitted": stages, **durations})
        self._open().end(window[1] * 1000)
        yield

    def finish(
        self,
        error: BaseException | None,
        timing: tuple[int, int] | None,
        profile: Profile | None,
        delay: Delay | None = None,
    ) -> None:
        """End the call's span, queue its child spans to be written, and record its metrics.

        Call it once, on the event loop. `error` is what the call raised, or None if it succeeded.
        `timing` is its start and end on the device, in ``perf_counter_ns``, or None if it has none.
        `profile`, if given, has the ops to make spans of. `delay`, if given, says how long the call
        waited, and for which models. If it shows that the call's job is still on the device, its
        times replace `timing`. A failure to record is logged, and not raised.
        """
        try:
            window = self._window()
            self._prepare()
            outcome = _OK if error is None else self._outcome(Failure.of(error))
            if delay is not None and delay.running_since:
                # The caller has gone, and its job is still on the device.
                timing = delay.log.started or delay.running_since, delay.end
            is_recording = self._open().is_recording()
            if delay is not None and is_recording:
                if delay.log.span is not None and (delay.log.started or delay.running_since):
                    delay.log.model.traced.append(delay.log)
                self._note_blockers(delay, is_failure=error is not None)
            if timing is not None and is_recording:
                self._plan_children(window, timing, profile, is_failure=error is not None)
            else:
                self._shared.op_budget.spend(-self._reserved)
                if is_recording and delay is not None and outcome["qnn.outcome"] != "error":
                    self._plan_unstarted(window, delay)
            self._open().end(window[1] * 1000)
            if self._shared.instruments is not None:
                self._measure(self._shared.instruments, window, timing, outcome)
        except Exception:
            logger.exception("Could not record a call")

    def _note_blockers(self, delay: Delay, *, is_failure: bool) -> None:
        """Name on the call's span the models that held the device while the call waited.

        `delay` lists those models. The span also gets links to the spans of up to `_MAX_LINKS` of
        their calls. Past the limit on spans per second, a call that waited only for its own model
        gets no links, unless `is_failure` says that it failed.
        """
        span, log = self._open(), delay.log
        if not delay.blockers:
            return
        span.set_attribute("qnn.blocked_by", delay.blocked_by)
        # In a flood every call waits for the one before, and links would cost more than they tell.
        is_own_model = len(delay.blockers) == 1 and delay.blockers[0].model is log.model
        if is_failure or not is_own_model or self._has_room(1):
            for other in delay.traced_blockers(_MAX_LINKS):
                span.add_link(other.span, {"qnn.model": other.model.name})

    def _plan_unstarted(self, window: Window, delay: Delay) -> None:
        """Add a "queue" child span to a call that timed out or was cancelled before it ran.

        `window` is the call's start and end in microseconds, and `delay` says how long it waited.
        The wait is also noted on the call's own span. Past the limit on spans per second, only that
        is done.
        """
        waited = min(delay.waited // 1000, window[1] - window[0])
        self._open().set_attributes(
            {"qnn.queue.duration": waited / 1e6, "qnn.device.duration": 0.0}
        )
        if not self._take_stages(1, is_failure=True):
            self._open().set_attribute("qnn.stages.omitted", 1)
        elif self._shared.tracer is not None:
            queue = Interval("queue", window[0], window[0] + max(waited, 1), {})
            self._shared.backlog.add(write(self._shared.tracer, self._parent(), [queue]))

    def _native(self, window: Window, timing: tuple[int, int]) -> Window:
        after_queue = window[0] + 1, window[1]
        return timeline.clamp(self._wall(timing[0]), self._wall(timing[1]), after_queue)

    def _stage_count(self, profile: Profile | None) -> int:
        shown = min(len(self._parts), parts.MAX_PARTS) or 1
        return 1 + shown * (1 if profile is None else 2)

    def _plan_children(
        self, window: Window, timing: tuple[int, int], profile: Profile | None, *, is_failure: bool
    ) -> None:
        native, stages = self._native(window, timing), self._stage_count(profile)
        if self._reserved and not self._parts:  # `wants_detail` has already found room
            self._shared.stage_budget.spend(stages)
            has_room = True
        else:
            has_room = self._take_stages(stages, is_failure=is_failure)
        if has_room:
            write_them = self._write_parts if self._parts else self._write_children
            self._shared.backlog.add(write_them(native, profile))
        else:
            self._shared.op_budget.spend(-self._reserved)
            self._open().set_attribute("qnn.stages.omitted", stages)
        if is_failure or not has_room:
            self._open().set_attributes(_durations(window, native))

    def _write_children(self, native: Window, profile: Profile | None) -> Steps:
        shared = self._shared
        assert shared.tracer is not None
        device = Interval("device", *native, {})
        shared.op_budget.spend(-self._reserved)
        if profile is not None:
            graph = self._graph
            with_ops = self._reserved or shared.has_room_for_ops()
            # Reading ops is most of the work, and without their spans only their number is used.
            first_op_only = not with_ops and graph.op_count > 0
            run = yield from read_in_steps(profile, Run, first_op_only=first_op_only)
            if run.nodes and not first_op_only:
                graph.op_count = 0 if run.has_timestamps else len(run.nodes)
            max_ops = shared.max_ops if run.nodes and with_ops else 0
            if max_ops:
                yield from nesting_in_steps(run)
                graph.op_spans = timeline.span_count(run, max_ops)
                shared.op_budget.spend(graph.op_spans)
            count = graph.op_count if first_op_only else None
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


def _durations(window: Window, native: Window) -> Attributes:
    return {
        "qnn.queue.duration": (native[0] - window[0]) / 1e6,
        "qnn.device.duration": (native[1] - native[0]) / 1e6,
    }
