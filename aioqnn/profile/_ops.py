"""Picks out the ops from one call's profiling events, and works out what each of them cost."""

import math
import re
from array import array
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .._qnn.events import RawEvent
from . import _events as events
from . import _fused as fused
from ._details import NO_DETAIL, OpTable
from ._op import Op

Names = Mapping[str, tuple[str, str | None]]
"""From a QNN node's name to the name that people know and the op's type."""

# A node's own name may hold ":OpId_", so only the last one counts.
HTP_IDENTIFIER = re.compile(r"(.*)[: ]OpId_\d+(?: \(\w+\))?", re.DOTALL)

_LOOK_BACK = 4  # how many earlier ops are searched for a fused group


class Run:
    """One call's profiling events, sorted into ops and the rest, with each op's cycles and time.

    It starts empty, and `add` gives it the events. `names` maps each QNN node's name to the model's
    own name for it and its op type. `backend` is the name of the backend, such as "htp", since each
    spells node names in its own way. `host` is true for a part that ran in ONNX Runtime.

    Spans are built from it on the event loop, for graphs of any size. To keep each step short, it
    takes its events in batches, computes the ops' costs with NumPy, and builds an `Op` only when
    one is asked for.
    """

    def __init__(self, names: Names, backend: str | None, *, host: bool = False) -> None:
        self._names, self.host = names, host
        self._details = names.details if isinstance(names, OpTable) else None
        self._node_prefix = "_" if backend == "cpu" else ""
        self.nodes: list[RawEvent] = []
        self.details: dict[int, list[RawEvent]] = {}  # what is nested in the node at an index
        self.others: list[RawEvent] = []
        self.has_timestamps = False  # on any node
        self.cycles = 0  # the sum over all nodes
        self._microseconds = array("d")  # each node's time: NaN until the backend gives it
        self._cycles = array("d")  # each node's cycles: NaN until the backend gives them
        self._unpaired: dict[int, dict[str, int]] = {events.CYCLES: {}, events.MICROSECONDS: {}}
        self._open_node: tuple[int, int] | None = None  # the depth and index of the node being read

    def add(self, rows: Iterable[RawEvent]) -> Self:
        for row in rows:
            if self._open_node is not None and row.depth > self._open_node[0]:
                self.details.setdefault(self._open_node[1], []).append(row)
            elif row.type == events.NODE and row.unit in self._unpaired:
                self._open_node = row.depth, self._add_node(row)
            else:
                self.others.append(row)
                self._open_node = None
        return self

    def _add_node(self, row: RawEvent) -> int:
        # HTP may list each node twice, in cycles and in microseconds: that is one op.
        counted = row.unit == events.CYCLES
        key = row.identifier.removesuffix(" (cycles)" if counted else " (us)")
        index = self._unpaired[events.MICROSECONDS if counted else events.CYCLES].pop(key, None)
        if index is None:
            index = self._unpaired[row.unit][key] = len(self.nodes)
            self.nodes.append(row)
            self._cycles.append(math.nan)
            self._microseconds.append(math.nan)
        if row.timestamp:
            self.has_timestamps = True
            self.nodes[index] = row
        value = row.value if 0 <= row.value < 2**64 else 0
        if counted:
            self._cycles[index] = value = round(value)
            self.cycles += value
        else:
            self._microseconds[index] = value
        return index

    def _total(self, *kinds: int, unit: int = events.MICROSECONDS) -> int | None:
        """Look up a figure for the whole call, such as its time on the accelerator.

        `kinds` are QNN event types, in order of preference. The result is the value of the first of
        them that the call has in `unit` and that is not zero, or None if there is none.
        """
        found = {row.type: events.amount(row.value) for row in self.others if row.unit == unit}
        return next(filter(None, map(found.get, kinds)), None)

    @cached_property
    def accelerator_time(self) -> int | None:
        return self._total(
            events.ACCELERATOR_TIME,
            events.EXECUTE_DEVICE,
            events.ACCELERATOR_BUSY_TIME,
            events.EXECUTE,
        )

    @cached_property
    def busy_time(self) -> int | None:
        return self._total(events.ACCELERATOR_BUSY_TIME) or self.accelerator_time

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """The cost of each op in microseconds.

        An op that was not timed gets its share, by cycles, of the accelerator's time. If the
        backend gave no time for the call as a whole, such an op's cost is that share itself, from 0
        to 1.
        """
        # Cycles add up over units that work in parallel, so no clock rate turns them into time.
        total = max(self.cycles, self._total(events.ACCELERATOR_CYCLES, unit=events.CYCLES) or 1)
        estimates = np.array(self._cycles) * ((self.busy_time or 1) / total)
        measured = np.array(self._microseconds)
        return np.where(np.isnan(measured), estimates, measured)

    def cycles_of(self, indices: NDArray[np.intp]) -> int:
        """The sum of the cycles of the ops at these `indices` in the call's list of ops."""
        return int(np.nansum(np.frombuffer(self._cycles)[indices]))

    def op(self, index: int) -> Op:
        row = self.nodes[index]
        if self.host:
            name, op_type = self._names.get(row.identifier) or (row.identifier, None)
            seconds, shared = self.weights.item(index) / 1e6, len(self.nodes) > 1
            op = Op(name, op_type, None, seconds, shared, row.identifier, host=True)
            return self._described(op)
        match = None if self._node_prefix else HTP_IDENTIFIER.fullmatch(row.identifier)
        node = match[1] if match else row.identifier.removeprefix(self._node_prefix)
        # HTP's own ops have a space before the id, and a model's node may have the same name.
        own = match and row.identifier[match.end(1)] == " "
        name, op_type = (None if own else self._names.get(node)) or (node, None)
        cycles = None if math.isnan(self._cycles[index]) else int(self._cycles[index])
        estimated = math.isnan(self._microseconds[index])
        known = self.busy_time or not estimated
        duration = self.weights.item(index) / 1e6 if known else None
        op = Op(name, op_type, cycles, duration, estimated, node)
        return op if own else self._described(op)

    def _described(self, op: Op) -> Op:
        detail = self._details.get(op.node) if self._details else NO_DETAIL
        return op if detail is NO_DETAIL else op._replace(**detail._asdict())

    def reading_details(self) -> Iterable[None]:
        """Return an iterable that parses the details of a batch of ops at each step.

        The details are JSON from the compiler, with facts such as each op's tensor shapes and the
        module of the user's model that it came from. They are stored for `op` to use, and the
        iterable yields only None, so that the event loop can run in between. Without this method,
        the first call of `op` parses them all at once.
        """
        return self._details.reading() if self._details else ()

    def fused_with(self, index: int) -> list[Op]:
        """List the ops that the backend fused with the op at `index`, such as a Conv and its Relu.

        The backend counts a fused group's cycles on its last op. If the op at `index` is that one,
        the list has the group and ends with it, and otherwise it is empty. Only the `_LOOK_BACK`
        ops before it are examined, and only if the one just before it has next to no cycles.
        """
        if not (index and self._cycles[index - 1] < self._cycles[index] * fused.NEXT_TO_NONE):
            return []
        ops = [self.op(at) for at in range(max(index - _LOOK_BACK, 0), index + 1)]
        ending_here = (group for group in fused.groups_in(ops) if group[-1] == len(ops) - 1)
        return [ops[at] for at in next(ending_here, ())]
