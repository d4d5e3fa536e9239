"""The profiling events of a model that runs in several parts, and each part's place on a timeline.

aioqnn adds a top-level event for each part. The backend's events for that part, or the host's
nodes, are nested under it.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .._qnn.events import RawEvent
from . import _events as events
from . import _timeline as timeline
from ._details import OpTable
from ._groups import nesting_of
from ._ops import Names, Run
from ._timeline import Interval, Window


def backend_part(name: str, microseconds: int, rows: Iterable[RawEvent]) -> Iterator[RawEvent]:
    yield RawEvent(0, events.PART, events.MICROSECONDS, microseconds, 0, name)
    for row in rows:
        yield row._replace(depth=row.depth + 1)


def host_part(name: str, microseconds: int, nodes: Sequence[str]) -> Iterator[RawEvent]:
    """Yield the profiling events for a part that ran on the host.

    The first is for the part, which is called `name` and took `microseconds`. Under it is one for
    each of the named `nodes`. ONNX Runtime cannot time the nodes, so each gets an equal share of
    the time.
    """
    yield RawEvent(0, events.HOST_PART, events.MICROSECONDS, microseconds, 0, name)
    for node in nodes:
        yield RawEvent(1, events.NODE, events.MICROSECONDS, microseconds / len(nodes), 0, node)


def has_parts(rows: Sequence[RawEvent]) -> bool:
    return bool(rows) and _is_part(rows[0])


def _is_part(row: RawEvent) -> bool:
    return not row.depth and row.type in (events.PART, events.HOST_PART)


class PartRuns(list[tuple[RawEvent, Run]]):
    """The profile of a call that ran in parts, as a list with a pair for each part.

    A pair is the event that gives the part's name and time, and a `Run`, which holds the part's
    ops. The parts are kept apart because each has its own ratio of cycles to time.

    The list starts empty, and `add` gives it the call's events. `names` maps each QNN node's name
    to the model's own name for it and its op type, and `backend` is the backend's name.
    """

    def __init__(self, names: Names, backend: str | None) -> None:
        self._names, self._backend = names, backend
        self._own = names.parts if isinstance(names, OpTable) else {}

    def add(self, rows: Iterable[RawEvent]) -> "PartRuns":
        for row in rows:
            if _is_part(row):
                host = row.type == events.HOST_PART
                names = self._own.get(row.identifier, self._names)
                self.append((row, Run(names, self._backend, host=host)))
            else:
                self[-1][1].add((row,))
        return self

    def end_to_end(self, window: Window, max_ops: int) -> list[Interval]:
        """Lay a call's parts one after another on a timeline, and return an interval for each.

        This is for saved profiles, which have no start times. `window` is the call's start and end
        in microseconds. The costliest ops get intervals inside their parts, about `max_ops` in all.
        """
        places = timeline.end_to_end([events.amount(row.value) for row, _ in self], window)
        runs = [run for _, run in self]
        quotas = share_out(runs, max_ops)
        return [
            interval(row.identifier, run, place, quota)
            for (row, run), place, quota in zip(self, places, quotas, strict=True)
        ]


def share_out(runs: Sequence[Run], spans: int) -> list[int]:
    """Decide how many trace spans the ops of each part of a call get, out of a budget of `spans`.

    `runs` has the profiled ops of each part, and the result has a number for each part. The spans
    go to the costliest ops of the whole call, and to the costliest groups of ops that share a
    module or a prefix of their names. If some ops get none, each part may add one span that sums up
    its remaining ops. Those are not in the result, but room is left for them, so that there are at
    most `spans` + 1 in all. If the parts that have ops are more than `spans`, every number is 0.
    """
    each = [nesting_of(run).weights for run in runs]
    counts = [len(weights) for weights in each]
    if sum(counts) <= spans:
        return counts
    room = max(spans + 1 - sum(map(bool, counts)), 0)
    weights = np.concatenate(each)
    owners = np.repeat(np.arange(len(runs)), counts)
    return list(np.bincount(owners[np.argsort(-weights)[:room]], minlength=len(runs)).tolist())


def interval(
    name: str, run: Run, window: Window, max_ops: int, clocks: Iterable[int] = ()
) -> Interval:
    if not run.host:
        return timeline.device(run, window, max_ops, clocks)._replace(name=name)
    ops = timeline.ops(run, window, max_ops, None) if max_ops else ()
    return Interval(name, *window, {}, ops)
