"""The parts of a call, as events and as intervals.

Each part is an event of ours, and under it is what the backend or the host has for that part.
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
    """The events of a host part. ONNX Runtime cannot time its nodes, so they get equal shares."""
    yield RawEvent(0, events.HOST_PART, events.MICROSECONDS, microseconds, 0, name)
    for node in nodes:
        yield RawEvent(1, events.NODE, events.MICROSECONDS, microseconds / len(nodes), 0, node)


def has_parts(rows: Sequence[RawEvent]) -> bool:
    return bool(rows) and _is_part(rows[0])


def _is_part(row: RawEvent) -> bool:
    return not row.depth and row.type in (events.PART, events.HOST_PART)


class PartRuns(list[tuple[RawEvent, Run]]):
    """The event and the `Run` of each part of a call. Cycles are turned into time part by part."""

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
        """Lay the parts out one after another in `window`, since a saved profile has no start
        times.
        """
        places = timeline.end_to_end([events.amount(row.value) for row, _ in self], window)
        runs = [run for _, run in self]
        quotas = share_out(runs, max_ops)
        return [
            interval(row.identifier, run, place, quota)
            for (row, run), place, quota in zip(self, places, quotas, strict=True)
        ]


def share_out(runs: Sequence[Run], spans: int) -> list[int]:
    """Divide a number of spans among runs, so that the heaviest ops and groups of all get them.

    Each run may need one more for the rest of its ops, and in all there are at most `spans` + 1.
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
