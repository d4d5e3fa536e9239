"""Backpressure: where calls wait, holding no buffers, while the queue is full."""

from collections import OrderedDict
from typing import TYPE_CHECKING

from .core import PATIENCE, RANKS

if TYPE_CHECKING:
    from .call import Call


class Admission:
    """Admits `size` calls at a time: by rank, then arrival, with the queue's own patience.

    A call that outranks all those admitted gets in regardless, as it would get the extra lane.
    """

    def __init__(self, size: int) -> None:
        self._free = size
        self._admitted = [0] * RANKS
        self._lines: list[OrderedDict[Call, None]] = [OrderedDict() for _ in range(RANKS)]
        self._passed = [0] * RANKS
        self.waiting = 0

    def enter(self, call: "Call") -> bool:
        """Admit the call now, or line it up to be admitted and rung later."""
        if self._free > 0 or self._outranks_all(call.rank):
            self._admit(call)
        else:
            self._lines[call.rank][call] = None
            self.waiting += 1
        return call.admitted

    def leave(self, call: "Call") -> None:
        if call.admitted:
            self._free += 1
            self._admitted[call.rank] -= 1
            while self.waiting and self._admit_next():
                pass
        elif call in (line := self._lines[call.rank]):
            del line[call]
            self.waiting -= 1
            if not line:
                self._passed[call.rank] = 0

    def _outranks_all(self, rank: int) -> bool:
        return not any(self._admitted[rank:])

    def _admit(self, call: "Call") -> None:
        self._free -= 1
        self._admitted[call.rank] += 1
        call.admitted = True

    def _admit_next(self) -> bool:
        ranks = [rank for rank in range(RANKS) if self._lines[rank]]
        if self._free > 0:
            chosen = next((rank for rank in ranks if self._passed[rank] >= PATIENCE), ranks[-1])
        elif not self._outranks_all(chosen := ranks[-1]):
            return False
        for rank in ranks:
            self._passed[rank] += rank < chosen
        self._passed[chosen] = 0
        call, _ = self._lines[chosen].popitem(last=False)
        self.waiting -= 1
        self._admit(call)
        call.ring()
        return True
