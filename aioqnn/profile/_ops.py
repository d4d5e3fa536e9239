"""The ops among one call's events, and what each of them cost."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._qnn.events import RawEvent
from . import _events as events

Names = Mapping[str, tuple[str, str | None]]
"""From a QNN node's name to the name that people know and the op's type."""

# A node's own name may hold ":OpId_", so only the last one counts.
HTP_IDENTIFIER = re.compile(r"(.*)[: ]OpId_\d+(?: \(\w+\))?", re.DOTALL)


class Op(NamedTuple):
    """One op of a run.

    ``name`` and ``type`` are the model's own where aioqnn compiled or composed it; otherwise
    ``name`` is ``node``, QNN's name for the op, and ``type`` is ``None``. ``duration`` is in
    seconds. It is ``estimated`` when it is the op's share, by cycles, of the accelerator's time.
    """

    name: str
    type: str | None
    cycles: int | None
    duration: float | None
    estimated: bool
    node: str


class Run:
    """One call's events, sorted into ops and the rest.

    Names are worked out one op at a time, since spans need only the heaviest few.
    """

    def __init__(self, rows: Sequence[RawEvent], names: Names, backend: str | None) -> None:
        self._names = names
        self._node_prefix = "_" if backend == "cpu" else ""
        self.nodes: list[RawEvent] = []
        self.details: dict[int, list[RawEvent]] = {}  # what is nested in the node at an index
        self.others: list[RawEvent] = []
        self._timed: dict[int, RawEvent] = {}  # a second report of that node, in microseconds
        self._sort(rows)
        self.cycles = int(sum([row.value for row in self.nodes if row.unit == events.CYCLES]))
        if self.cycles and any(row.unit == events.MICROSECONDS for row in self.nodes):
            self._pair_units()

        timed = (row for row in self.others if row.unit == events.MICROSECONDS)
        times = {row.type: events.amount(row.value) for row in timed}
        self.accelerator_time = (
            times.get(events.ACCELERATOR_TIME)
            or times.get(events.EXECUTE_DEVICE)
            or times.get(events.ACCELERATOR_BUSY_TIME)
            or times.get(events.EXECUTE)
        )
        self.busy_time = times.get(events.ACCELERATOR_BUSY_TIME) or self.accelerator_time
        # Cycles add up over units that work in parallel, so no clock rate turns them into time.
        totals = (row.value for row in self.others if row.type == events.ACCELERATOR_CYCLES)
        all_cycles = max(self.cycles, events.amount(next(totals, 0)), 1)
        self._cycle_time = (self.busy_time or 1) / all_cycles

    def _sort(self, rows: Sequence[RawEvent]) -> None:
        node_depth = None
        for row in rows:
            if node_depth is not None and row.depth > node_depth:
                self.details.setdefault(len(self.nodes) - 1, []).append(row)
            elif row.type == events.NODE and row.unit in (events.CYCLES, events.MICROSECONDS):
                sound = 0 <= row.value < 2**64
                self.nodes.append(row if sound else row._replace(value=0))
                node_depth = row.depth
            else:
                self.others.append(row)
                node_depth = None

    def _pair_units(self) -> None:
        """HTP may list each node twice, in cycles and in microseconds: that is one op."""
        counted = {
            row.identifier.removesuffix(" (cycles)")
            for row in self.nodes
            if row.unit == events.CYCLES
        }
        timed, kept = {}, []
        for index, row in enumerate(self.nodes):
            key = row.identifier.removesuffix(" (us)")
            if row.unit == events.MICROSECONDS and key in counted and key not in timed:
                timed[key] = row
            else:
                kept.append((row, self.details.get(index)))
        self.nodes = [row for row, _ in kept]
        self.details = {index: nested for index, (_, nested) in enumerate(kept) if nested}
        for index, row in enumerate(self.nodes):
            if twin := timed.pop(row.identifier.removesuffix(" (cycles)"), None):
                self._timed[index] = twin

    def weights(self) -> list[float]:
        """Each op's microseconds, or its share of the cycles where no time is known."""
        weights = [
            row.value * self._cycle_time if row.unit == events.CYCLES else row.value
            for row in self.nodes
        ]
        for index, row in self._timed.items():
            weights[index] = row.value
        return weights

    def timestamp(self, index: int) -> int:
        row = self.nodes[index]
        return self._timed.get(index, row).timestamp or row.timestamp

    def op(self, index: int) -> Op:
        row = self.nodes[index]
        match = HTP_IDENTIFIER.fullmatch(row.identifier)
        node = match[1] if match else row.identifier.removeprefix(self._node_prefix)
        name, op_type = self._names.get(node) or (node, None)
        cycles = round(row.value) if row.unit == events.CYCLES else None
        timed = self._timed.get(index, row)
        if timed.unit == events.MICROSECONDS:
            return Op(name, op_type, cycles, timed.value / 1e6, False, node)
        duration = row.value * self._cycle_time / 1e6 if self.busy_time else None
        return Op(name, op_type, cycles, duration, True, node)
