"""Backpressure: where calls wait, holding no buffers, while the queue is full."""

from collections import OrderedDict
from typing import Protocol

from .core import PRIORITIES, STARVATION_LIMIT

#: The limit never locks a model out: each model may always queue two calls at each priority. One
#: runs, and the other is there for the lane to choose next, since a lane never waits for the loop.
_RESERVED = 2

#: Names the FIFO of one model's calls at one priority: the `id` of the model, and the priority.
FifoKey = tuple[int, int]


class QueuedCall(Protocol):
    """The attributes of a call that admission uses.

    `owner` is the model that the call is for, and `priority` is higher for a more urgent call.
    Admission sets `admitted` when it lets the call into the queue, and calls `wake` if the call had
    to wait for that.
    """

    owner: object
    priority: int
    admitted: bool

    def wake(self) -> None: ...


def _by_fifo(calls: set[QueuedCall]) -> dict[FifoKey, set[QueuedCall]]:
    fifos: dict[FifoKey, set[QueuedCall]] = {}
    for call in calls:
        fifos.setdefault((id(call.owner), call.priority), set()).add(call)
    return fifos


class Admission:
    """Lets at most `size` calls into the core's queue. The rest wait, by priority and arrival.

    The limit never locks a model out: each model may queue two calls at each priority even past
    `size`, unless calls to that model at that priority fill the queue alone. So the queue picks the
    same next call as if nobody waited here, and a flood of calls to one model cannot keep another
    model from the device.

    If an exception interrupts `enter` or `leave`, calling `leave` restores a consistent state.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._admitted: set[QueuedCall] = set()
        # Empty until admission is first full, so that the usual call does not pay for it.
        self._admitted_by_fifo: dict[FifoKey, set[QueuedCall]] = {}
        self._waiting_by_fifo: dict[FifoKey, OrderedDict[QueuedCall, None]] = {}
        self._waiting_by_priority: list[OrderedDict[QueuedCall, None]] = [
            OrderedDict() for _ in range(PRIORITIES)
        ]
        self._overtaken = [0] * PRIORITIES

    @property
    def waiting(self) -> int:
        """How many calls wait to be let into the queue. Any thread may ask."""
        return sum(map(len, self._waiting_by_priority))

    def enter(self, call: QueuedCall) -> bool:
        """Admit a call to the queue and return True, or return False if it has to wait.

        A call waits if the queue is full and its model has used up the room that is reserved for it
        at that priority. It is woken once it has been admitted.
        """
        if not self._admitted_by_fifo:
            if len(self._admitted) < self._size:
                self._admitted.add(call)
                call.admitted = True
                return True
            self._admitted_by_fifo = _by_fifo(self._admitted)
        fifo = id(call.owner), call.priority
        if len(self._admitted) < self._size:
            self._admit(call, fifo)
        elif self._has_reserved_room(fifo):
            self._admit(call, fifo)
            if len(self._admitted_by_fifo) == 2:  # the other FIFO had no reserved room until now
                for either in [*self._admitted_by_fifo]:
                    self._fill_reserved(either)
        else:
            self._waiting_by_fifo.setdefault(fifo, OrderedDict())[call] = None
            self._waiting_by_priority[call.priority][call] = None
        return call.admitted

    def leave(self, call: QueuedCall) -> None:
        """Remove a call that has ended, admitted or not, and admit waiting calls in its place."""
        self._admitted.discard(call)
        if not (self._admitted_by_fifo or self._waiting_by_fifo):
            return
        fifo = id(call.owner), call.priority
        if (admitted := self._admitted_by_fifo.get(fifo)) is not None:
            admitted.discard(call)
            if not admitted:
                del self._admitted_by_fifo[fifo]
        if self._waiting_by_fifo:
            self._stop_waiting(call, fifo)
            self._fill_reserved(fifo)
            while len(self._admitted) < self._size and (chosen := self._choose()):
                self._admit_waiting(chosen)

    def _has_reserved_room(self, fifo: FifoKey) -> bool:
        admitted = len(self._admitted_by_fifo.get(fifo, ()))
        # Room is reserved only against other FIFOs, so one that is alone keeps to `size`.
        return not admitted or (admitted < _RESERVED and len(self._admitted_by_fifo) > 1)

    def _fill_reserved(self, fifo: FifoKey) -> None:
        while (waiting := self._waiting_by_fifo.get(fifo)) and self._has_reserved_room(fifo):
            self._admit_waiting(next(iter(waiting)))

    def _choose(self) -> QueuedCall | None:
        """The waiting call to admit next, or None if none waits.

        It is the oldest of the highest priority, unless a lower priority has been overtaken too
        often.
        """
        chosen = None
        for priority, waiting in enumerate(self._waiting_by_priority):
            if waiting:
                chosen = next(iter(waiting))
                if self._overtaken[priority] >= STARVATION_LIMIT:
                    break
        return chosen

    def _admit_waiting(self, call: QueuedCall) -> None:
        fifo = id(call.owner), call.priority
        for priority in range(call.priority):
            self._overtaken[priority] += bool(self._waiting_by_priority[priority])
        self._overtaken[call.priority] = 0
        call.admitted = True
        call.wake()  # first, so that an exception below cannot leave it asleep for ever
        self._admit(call, fifo)
        self._stop_waiting(call, fifo)

    def _admit(self, call: QueuedCall, fifo: FifoKey) -> None:
        self._admitted.add(call)
        self._admitted_by_fifo.setdefault(fifo, set()).add(call)
        call.admitted = True

    def _stop_waiting(self, call: QueuedCall, fifo: FifoKey) -> None:
        self._waiting_by_priority[call.priority].pop(call, None)
        if not self._waiting_by_priority[call.priority]:
            self._overtaken[call.priority] = 0
        if (waiting := self._waiting_by_fifo.get(fifo)) is not None:
            waiting.pop(call, None)
            if not waiting:
                del self._waiting_by_fifo[fifo]
