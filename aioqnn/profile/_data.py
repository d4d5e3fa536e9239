"""The data of a profile and the figures derived from it, which the reports are made from."""

import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar

from .._qnn.events import RawEvent
from ..errors import InputError
from . import _events as events
from . import _statistics as statistics
from ._details import table_of
from ._events import Event
from ._op import Op, OpStatistics, shown_type
from ._ops import Names, Run
from ._parts import PartRuns, has_parts
from ._timeline import Attributes

LABELS = ("model", "graph", "backend", "soc", "emulated", "operation", "cache")
PADDING = ("size", "padding")

_EVENTS_PER_STEP = 32
_Sorted = TypeVar("_Sorted", Run, PartRuns)


def identity(**labels: str | float | None) -> Attributes:
    """Turn labels such as ``model="resnet"`` into span attributes such as ``qnn.model``.

    Labels that are None are left out.
    """
    return {f"qnn.{name}": value for name, value in labels.items() if value is not None}


class CallRows(NamedTuple):
    """The data from which the `Profile` of one call is made.

    `rows` has the call's profiling events. `labels` has values for the profile's attributes, such
    as ``model`` and ``operation``. `names` maps each QNN node's name to the model's own name for it
    and its op type. `elapsed` is the call's time in microseconds if aioqnn measured it, and
    otherwise None.
    """

    rows: list[RawEvent]
    labels: Mapping[str, str | float | None]
    names: Names = MappingProxyType({})
    elapsed: int | None = None


class ProfileData:
    """The profiling events of one call, or of many, and the figures that are computed from them.

    The figures are the total time and cycles, and the cost of each op. Attributes such as
    ``model``, ``backend`` and ``soc`` say what ran and where. This is the base class of `Profile`,
    which adds the reports.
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
    size: str | None = None
    """The size that ran, such as ``"sequence_length=64"``, for a model that has several."""
    padding: float | None = None
    """The share of that size, from 0 to 1, that was padding."""
    queued: float | None = None
    """Seconds from the call until the backend took it."""

    _read: Callable[..., Iterable[RawEvent]] = list
    _names: Names = MappingProxyType({})
    _elapsed: int | None = None  # microseconds, where we timed the whole ourselves
    _members: tuple[Self, ...] = ()  # the profiles that an aggregate combines

    @classmethod
    def aggregate(cls, profiles: Iterable[Self | None]) -> Self:
        """Combine the `profiles` of many runs of one graph into one whose figures are medians.

        Profiles of loads may be among them, and are kept in `setup`. ``None``, which is what a call
        that was not profiled has for a profile, is skipped. Raises `InputError` if no profile is
        left, or if the runs are of different graphs.
        """
        given = [profile for profile in profiles if profile is not None]
        if others := {type(each).__name__ for each in given if not isinstance(each, ProfileData)}:
            raise InputError(f"aggregate takes profiles, and got {others.pop()}. Use its .profile.")
        members = tuple(call for profile in given for call in profile._calls)
        if not members:
            raise InputError(
                'There is no profile to aggregate. Run the graph with profile="detailed".'
            )
        runs = [member for member in members if member.operation == "execute"]
        if len(graphs := {(run.model, run.graph) for run in runs}) > 1:
            listed = ", ".join(sorted(f"{model} ({graph})" for model, graph in graphs))
            raise InputError(f"These profiles are of different graphs: {listed}. Pick one.")
        first = (runs or members)[0]
        self = cls()
        vars(self).update({label: getattr(first, label) for label in LABELS})
        if any(member.emulated for member in members):
            self.emulated = True
        if len({run.size for run in runs}) == 1:
            self.size = first.size
        self.padding = statistics.percentile((run.padding for run in runs), 0.5)
        self.queued = statistics.percentile((run.queued for run in runs), 0.5)
        self._members = members
        return self

    @property
    def _calls(self) -> tuple[Self, ...]:
        return self._members or (self,)

    @property
    def runs(self) -> tuple[Self, ...]:
        """The profile of each execute call that this profile holds.

        An aggregate may hold many, the profile of one execute call holds only itself, and that of a
        load holds none.
        """
        return tuple(call for call in self._calls if call.operation == "execute")

    @property
    def setup(self) -> tuple[Self, ...]:
        """The profiles in this one that are not of execute calls: loads, finalizes and frees."""
        return tuple(call for call in self._calls if call.operation != "execute")

    @cached_property
    def _rows(self) -> list[RawEvent]:
        return list(self._read())

    def _as_run(self) -> Run:
        return Run(self._names, self.backend).add(self._rows)

    def _part_runs(self) -> PartRuns:
        """List a pair for each part of the model: the event that timed it, and a `Run` of its ops.

        The list is empty unless this call ran as several parts.
        """
        return PartRuns(self._names, self.backend).add(self._rows if has_parts(self._rows) else ())

    @cached_property
    def events(self) -> tuple[Event, ...]:
        """Every profiling event that the backend reported, as top-level events with their children.

        For an aggregate of several calls, the events of each call follow those of the one before.
        """
        return tuple(event for call in self._calls for event in events.tree(call._rows))

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        """Every op that ran, with its cost, in the order in which the backend lists them.

        If this profile combines several calls, the costs are medians over its execute calls. Ops on
        the backend are listed only if it reported each one, which ``profile="detailed"`` asks for.
        """
        if self._members:
            return statistics.median_ops(self._ops_by_run())
        runs = [run for _, run in self._part_runs()] or [self._as_run()]
        return tuple(run.op(index) for run in runs for index in range(len(run.nodes)))

    @property
    def duration(self) -> float | None:
        """The seconds that the call took, or None if no time was reported.

        The backend times an execute call, and aioqnn times a load. For a call that ran in parts, it
        is the sum of the parts' times. For an aggregate, it is the median over the execute calls,
        or over the other calls, such as loads, if there is no execute call.
        """
        if self._members:
            return statistics.percentile((run.duration for run in self.runs or self.setup), 0.5)
        if self._elapsed is not None:
            return self._elapsed / 1e6
        times = [row for row in self._rows if row.unit == events.MICROSECONDS and row.depth == 0]
        if has_parts(times):
            return sum(events.amount(row.value) for row in times) / 1e6
        whole = [row for row in times if row.type in events.OPERATIONS] or times
        return max(events.amount(row.value) for row in whole) / 1e6 if whole else None

    @property
    def cycles(self) -> int | None:
        """The total of cycles that the accelerator reported for the call, or None if it did not.

        For an aggregate, it is the median over the execute calls.
        """
        if self._members:
            return statistics.whole(statistics.percentile((run.cycles for run in self.runs), 0.5))
        totals = [events.amount(r.value) for r in self._rows if r.type == events.ACCELERATOR_CYCLES]
        return sum(totals if has_parts(self._rows) else totals[:1]) if totals else None

    def _ops_by_run(self) -> list[tuple[Op, ...]]:
        return [run.ops for run in self.runs]

    @cached_property
    def _fused_by_run(self) -> statistics.Runs:
        return statistics.as_fused(self._ops_by_run(), self.ops)

    def _by_run(self, fused: bool) -> statistics.Runs:
        return self._fused_by_run if fused else self._ops_by_run()

    def by_op(self, *, fused: bool = True) -> tuple[OpStatistics, ...]:
        """A row for each op, with its median and p95 cost over the runs, costliest first.

        Ops of one name and type are added up. Ops that the backend fused are one row, such as
        ``Conv2d+Relu``. With ``fused=False`` each has its own row, and the last of them has the
        cycles of all, as the backend reports them.
        """
        runs, unfused = self._by_run(fused), self._ops_by_run()
        return statistics.group(runs, lambda op: (op.name, shown_type(op)), unfused=unfused)

    def by_type(self, *, fused: bool = True) -> tuple[OpStatistics, ...]:
        """A row for each op type, with the median and p95 of its ops' total cost, costliest first.

        The percentiles are taken over the execute calls. Ops of unknown type are under
        ``"(unknown)"``, and those that ran on the host have rows of their own, such as ``"Relu
        (host)"``. Ops that the backend fused count under one type, such as ``Conv2d+Relu``. With
        ``fused=False`` each counts under its own.
        """
        return statistics.group(
            self._by_run(fused), lambda op: (shown_type(op) or "(unknown)", shown_type(op))
        )

    def by_prefix(self, depth: int = 1, *, fused: bool = True) -> tuple[OpStatistics, ...]:
        """The median and p95 cost of the ops under each name prefix, costliest prefix first.

        A prefix's ops are added up within each execute call, and the percentiles are taken over the
        calls. A prefix has `depth` components: with 2, ``/encoder/layer.0/MatMul`` counts under
        ``/encoder/layer.0``. Ops that the backend fused all count under the name of their main op,
        such as the Conv of a Conv and a Relu. With ``fused=False`` each counts under its own name.
        """
        _check_depth(depth)
        return statistics.group(
            self._by_run(fused), lambda op: (statistics.prefix(op.name, depth), None)
        )

    def by_module(self, depth: int | None = None) -> tuple[OpStatistics, ...]:
        """The median and p95 cost of the ops in each PyTorch module, costliest module first.

        A module's ops are added up within each execute call, and the percentiles are taken over the
        calls. With `depth`, only that many components of a module's dotted name count: with 1,
        ``encoder.layer.0`` counts under ``encoder``. Ops that the backend fused all count under the
        module of their main op, such as the Conv. Ops whose module is unknown are under
        ``"(none)"``.
        """
        _check_depth(depth)
        return statistics.group(
            self._fused_by_run,
            lambda op: (".".join((op.module or "(none)").split(".")[:depth]), None),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_read": self._rows.copy, "_names": table_of(self._names)}


def _check_depth(depth: int | None) -> None:
    if depth is not None and depth < 1:
        raise InputError(f"depth must be 1 or more, and is {depth}.")


def read_in_steps(
    profile: ProfileData, kind: type[_Sorted], *, first_op_only: bool
) -> Generator[None, None, _Sorted]:
    """Read the events of `profile` in batches, yielding after each so that the event loop can run.

    The generator returns an object of class `kind`, in which the events of ops are set apart from
    the others. `kind` is `Run` for a call of one graph, or `PartRuns` for a call of several parts.
    With `first_op_only`, which is quicker, all ops but the first may be left out.
    """
    read = kind(profile._names, profile.backend)
    rows = iter(profile._read(True) if first_op_only else profile._read())
    while batch := list(itertools.islice(rows, _EVENTS_PER_STEP)):
        read.add(batch)
        yield
    return read
