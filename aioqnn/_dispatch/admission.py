"""Backpressure: where calls wait, holding no buffers, while the queue is full."""

from collections import OrderedDict
from typing import Protocol

from .core import PATIENCE, RANKS

#: How many calls of each line get in however full it is: one to run, and one for the queue to
#: weigh against the other lines when that ends, since a lane does not wait for the loop.
_SHARE = 2

#: The calls of one model at one rank, as in the queue: the identity of their owner, and the rank.
Line = tuple[int, int]


class Entrant(Protocol):
    """What admission needs of a `Call`."""

    owner: object
    rank: int
    admitted: bool

    def ring(self) -> None: ...


def _by_line(calls: set[Entrant]) -> dict[Line, set[Entrant]]:
    lines: dict[Line, set[Entrant]] = {}
    for call in calls:
        lines.setdefault((id(call.owner), call.rank), set()).add(call)
    return lines


class Admission:
    """Admits `size` calls at a time: by rank, then arrival, with the queue's own patience.

    The queue chooses among the first calls of its lines, so every line's share gets in regardless.
    The queue then chooses as if nobody waited here, and no flood keeps another line from a lane.

    If an exception cuts `enter` or `leave` short, `leave` puts things right.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._admitted: set[Entrant] = set()
        # Kept from when it is first full until it is next empty, which spares the usual call.
        self._admitted_by_line: dict[Line, set[Entrant]] = {}
        self._waiting_by_line: dict[Line, OrderedDict[Entrant, None]] = {}
        self._waiting_by_rank: list[OrderedDict[Entrant, None]] = [
            OrderedDict() for _ in range(RANKS)
        ]
        self._passed = [0] * RANKS

    @property
    def waiting(self) -> int:
        """From any thread."""
        return sum(map(len, self._waiting_by_rank))

    def enter(self, call: Entrant) -> bool:
        """Admit the call now, or line it up to be admitted and rung later."""
        if not self._admitted_by_line:
            if len(self._admitted) < self._size:
                self._admitted.add(call)
                call.admitted = True
                return True
            self._admitted_by_line = _by_line(self._admitted)
        line = id(call.owner), call.rank
        if len(self._admitted) < self._size:
            self._admit(call, line)
        elif self._lacks_share(line):
            self._admit(call, line)
            if len(self._admitted_by_line) == 2:  # the other was alone until now
                for either in [*self._admitted_by_line]:
                    self._give_share(either)
        else:
            self._waiting_by_line.setdefault(line, OrderedDict())[call] = None
            self._waiting_by_rank[call.rank][call] = None
        return call.admitted

    def leave(self, call: Entrant) -> None:
        self._admitted.discard(call)
        if not (self._admitted_by_line or self._waiting_by_line):
            return
        line = id(call.owner), call.rank
        if (admitted := self._admitted_by_line.get(line)) is not None:
            admitted.discard(call)
            if not admitted:
                del self._admitted_by_line[line]
        if self._waiting_by_line:
            self._stop_waiting(call, line)
            self._give_share(line)
            while len(self._admitted) < self._size and (chosen := self._choose()):
                self._call_in(chosen)

    def _lacks_share(self, line: Line) -> bool:
        admitted = len(self._admitted_by_line.get(line, ()))
        # A line that is alone has nobody to lose its turn to, so it keeps to `size`.
        return not admitted or (admitted < _SHARE and len(self._admitted_by_line) > 1)

    def _give_share(self, line: Line) -> None:
        while (waiting := self._waiting_by_line.get(line)) and self._lacks_share(line):
            self._call_in(next(iter(waiting)))

    def _choose(self) -> Entrant | None:
        chosen = None
        for rank, waiting in enumerate(self._waiting_by_rank):
            if waiting:
                chosen = next(iter(waiting))
                if self._passed[rank] >= PATIENCE:
                    break
        return chosen

    def _call_in(self, call: Entrant) -> None:
        line = id(call.owner), call.rank
        for rank in range(call.rank):
            self._passed[rank] += bool(self._waiting_by_rank[rank])
        self._passed[call.rank] = 0
        call.admitted = True
        call.ring()  # before it counts, so that an exception cannot leave it asleep for good
        self._admit(call, line)
        self._stop_waiting(call, line)

    def _admit(self, call: Entrant, line: Line) -> None:
        self._admitted.add(call)
        self._admitted_by_line.setdefault(line, set()).add(call)
        call.admitted = True

    def _stop_waiting(self, call: Entrant, line: Line) -> None:
        self._waiting_by_rank[call.rank].pop(call, None)
        if not self._waiting_by_rank[call.rank]:
            self._passed[call.rank] = 0
        if (waiting := self._waiting_by_line.get(line)) is not None:
            waiting.pop(call, None)
            if not waiting:
                del self._waiting_by_line[line]
