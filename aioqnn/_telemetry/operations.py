"""The span and the metrics of one load or finalize."""

from collections.abc import Sequence
from types import TracebackType
from typing import Self

from .._qnn.events import RawEvent
from ..profile import _events as events
from ..profile import _timeline as timeline
from ..profile._data import CallRows, identity
from ..profile._profile import Profile, profile_of_rows
from ..profile._spans import write
from ..profile._timeline import Window
from .budgets import logger
from .failures import Failure
from .records import Record, Telemetry


class Operation(Record):
    """A context manager that records the span and the metrics of a load, a finalize or a compile.

    `kind` says which of those it is, `model` is the model's name, and `shared` has the backend's
    tracer and instruments. The code that does the work sets this object's attributes as it learns
    them: whether the cache was hit, the start and end of each stage of the work and of the QNN
    call, and QNN's profiling events. The stages become child spans.
    """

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
            outcome = self._outcome(None if error is None else Failure.of(error))
            labels = outcome | identity(operation=self._kind, cache=self.cache)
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
        """List the profiling events of this load or finalize, each followed by its children.

        Each stage of the work that aioqnn timed, such as compiling, is an event, nested under the
        stage whose time contains it. The backend's own events go under the event for the QNN call,
        or at the end if that call was not timed.
        """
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
