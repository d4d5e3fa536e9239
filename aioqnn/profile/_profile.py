"""`Profile`: the events of one call, or of many."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from .._qnn.events import RawEvent
from ..errors import InputError
from . import _events as events
from . import _statistics as statistics
from ._events import Event
from ._ops import Names, Op, Run
from ._statistics import OpStatistics
from ._timeline import Attributes
from ._tracing import Tracing

LABELS = ("model", "graph", "backend", "soc", "emulated", "operation", "cache")


def identity(**labels: str | bool | None) -> Attributes:
    """Labels as attributes, without those that are not known."""
    return {f"qnn.{name}": value for name, value in labels.items() if value is not None}


class Profile:
    """Where the time of a call went.

        outputs = await graph.execute(inputs, profile="detailed")
        print(outputs.profile)
        slowest = max(outputs.profile.ops, key=lambda op: op.duration)

    Profiles come from `Outputs.profile`, `Context.profile`, `Profile.aggregate` and
    `Profile.load`. A label that a file does not give, ``emulated`` included, is ``None``.
    """

    model: str | None = None
    graph: str | None = None
    backend: str | None = None
    soc: str | None = None
    emulated: bool | None = None
    operation: str = "execute"
    """``"execute"``, ``"load"``, ``"finalize"`` and so on."""
    cache: str | None = None
    """``"hit"`` or ``"miss"``, for a load that went through the compile cache."""

    _read: Callable[..., Iterable[RawEvent]] = list
    _names: Names = MappingProxyType({})
    _elapsed: int | None = None  # microseconds, where we timed the whole ourselves
    _members: tuple["Profile", ...] = ()  # of an aggregate

    @classmethod
    def _from_native(
        cls,
        read: Callable[..., Iterable[RawEvent]],
        *,
        model: str,
        graph: str,
        backend: str,
        soc: str | None,
        emulated: bool,
        ops: Names | None = None,
    ) -> Self:
        """On the path of every profiled call, so `read` runs only when events are wanted.

        ``read(True)`` may leave out all ops but the first.
        """
        self = cls()
        self._read = read
        self.model, self.graph, self.backend = model, graph, backend
        self.soc, self.emulated = soc, emulated
        if ops:
            self._names = ops
        return self

    @classmethod
    def _from_rows(
        cls,
        rows: list[RawEvent],
        *,
        names: Names | None = None,
        elapsed: int | None = None,
        **labels: str | bool | None,
    ) -> Self:
        self = cls()
        self._read, self._names, self._elapsed = rows.copy, names or {}, elapsed
        vars(self).update(labels)
        return self

    @classmethod
    def aggregate(cls, profiles: Iterable["Profile | None"]) -> Self:
        """Many runs of one graph as one profile, whose figures are medians.

        Profiles of loads may be among them, and are kept in `setup`. ``None``, which is what an
        unsampled call has for a profile, is skipped.
        """
        given = [profile for profile in profiles if profile is not None]
        if others := {type(each).__name__ for each in given if not isinstance(each, Profile)}:
            raise InputError(f"aggregate takes profiles, and got {others.pop()}. Use its .profile.")
        members = tuple(part for profile in given for part in profile._parts)
        if not members:
            raise InputError(
                'There is no profile to aggregate. Run the graph with profile="detailed".'
            )
        runs = [member for member in members if member.operation == "execute"]
        if len(graphs := {(run.model, run.graph) for run in runs}) > 1:
            listed = ", ".join(sorted(f"{model} ({graph})" for model, graph in graphs))
            raise InputError(f"These profiles are of different graphs: {listed}. Pick one.")
        first = (runs or members)[0]
        self = cls._from_rows([], **{label: getattr(first, label) for label in LABELS})
        if any(member.emulated for member in members):
            self.emulated = True
        self._members = members
        return self

    @property
    def _parts(self) -> tuple["Profile", ...]:
        return self._members or (self,)

    @property
    def runs(self) -> tuple["Profile", ...]:
        """The profile of each execute call that this one holds."""
        return tuple(part for part in self._parts if part.operation == "execute")

    @property
    def setup(self) -> tuple["Profile", ...]:
        """The profiles that it holds of other work: loading, finalizing, freeing."""
        return tuple(part for part in self._parts if part.operation != "execute")

    @cached_property
    def _rows(self) -> list[RawEvent]:
        return list(self._read())

    def _sorted(self) -> Run:
        return Run(self._names, self.backend).add(self._rows)

    @cached_property
    def events(self) -> tuple[Event, ...]:
        """Everything that the backend reported, as a tree; for an aggregate, call after call."""
        return tuple(event for part in self._parts for event in events.tree(part._rows))

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """Every op, in the backend's order. Empty unless the level was ``"detailed"``."""
        if self._members:
            return statistics.median_ops(self._ops_by_run())
        run = self._sorted()
        return tuple(map(run.op, range(len(run.nodes))))

    @property
    def duration(self) -> float | None:
        """Seconds that the call took, by the backend's account; for a load, by aioqnn's."""
        if self._members:
            return statistics.percentile((run.duration for run in self.runs or self.setup), 0.5)
        if self._elapsed is not None:
            return self._elapsed / 1e6
        times = [row for row in self._rows if row.unit == events.MICROSECONDS and row.depth == 0]
        whole = [row for row in times if row.type in events.OPERATIONS] or times
        return max(events.amount(row.value) for row in whole) / 1e6 if whole else None

    @property
    def cycles(self) -> int | None:
        """The accelerator's own total of cycles, where it gives one."""
        if self._members:
            return statistics.whole(statistics.percentile((run.cycles for run in self.runs), 0.5))
        totals = (row for row in self._rows if row.type == events.ACCELERATOR_CYCLES)
        return next((events.amount(row.value) for row in totals), None)

    def _ops_by_run(self) -> list[tuple[Op, ...]]:
        return [run.ops for run in self.runs]

    def by_op(self) -> tuple[OpStatistics, ...]:
        """Median and p95 of each op, heaviest first. Ops of one name and type are added up."""
        return statistics.group(self._ops_by_run(), lambda op: (op.name, op.type))

    def by_type(self) -> tuple[OpStatistics, ...]:
        """The same for each op type. Ops of unknown type are under ``"(unknown)"``."""
        return statistics.group(self._ops_by_run(), lambda op: (op.type or "(unknown)", op.type))

    def by_prefix(self, depth: int = 1) -> tuple[OpStatistics, ...]:
        """The same for the first `depth` parts of names like ``/encoder/layer.0/MatMul``."""
        if depth < 1:
            raise InputError(f"depth must be 1 or more, and is {depth}.")
        return statistics.group(
            self._ops_by_run(), lambda op: (statistics.prefix(op.name, depth), None)
        )

    # Reports import their modules when used: most programs never print a profile.

    def table(self, limit: int | None = 20) -> str:
        """The `limit` heaviest ops as text, which is also what ``print`` shows."""
        from ._reports.text import report

        return report(self, limit)

    def waterfall(self, limit: int | None = 20, *, width: int = 100) -> str:
        """The `limit` heaviest ops in the order that they ran, as bars for a terminal."""
        from ._reports.text import waterfall

        return waterfall(self, limit, width)

    def _repr_html_(self) -> str:
        from ._reports.html import fragment

        return fragment(self)

    def to_html(self) -> str:
        """One self-contained page, with a flame graph and tables that sort."""
        from ._reports.html import page

        return page(self)

    def to_csv(self) -> str:
        """The rows of `by_op`, for a spreadsheet."""
        from ._reports.exports import ops_csv

        return ops_csv(self)

    def to_chrome_trace(self) -> str:
        """Every call and op as JSON for Perfetto or ``chrome://tracing``."""
        from ._reports.exports import chrome_trace

        return chrome_trace(self)

    def emit_spans(self, tracing: Tracing | None = None) -> None:
        """Make spans of a profile from a file: a trace for each call, the last ending now.

        This waits for the exporter, so that no span is dropped.
        """
        from ._reports.exports import emit_spans

        emit_spans(self, tracing or Tracing())

    def to_json(self) -> str:
        """Everything in the profile, in the versioned form that `load` reads."""
        from ._reports.saved import dumps

        return dumps(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json` to a file, atomically."""
        from ._reports.files import write

        write(Path(path), self.to_json())

    def save_objects(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each opaque object, such as an optrace, to a new file, and give their paths."""
        from ._reports.files import save_objects

        return save_objects(self, Path(folder))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Profile":
        """Read a saved profile, or the profiling CSV of ONNX Runtime's QNN provider."""
        from ._reports.files import load

        return load(Path(path))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        runs = f", {len(self.runs)} runs" if self._members else ""
        return f"<Profile of {self.operation} {self.model!r}: {len(self.ops)} ops{runs}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": self._rows.copy, "_names": dict(self._names)}
