"""Backpressure: where calls wait, holding no buffers, while the queue is full."""

from collections import OrderedDict
from typing import TYPE_CHECKING

from .core import PATIENCE, RANKS

if TYPE_CHECKING:
    from .call import Call


class Room:
    """Admits `size` calls at a time: by rank, then arrival, with the queue's own patience."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._lines: list[OrderedDict[Call, None]] = [OrderedDict() for _ in range(RANKS)]
        self._passed = [0] * RANKS
        self.waiting = 0

    def enter(self, call: "Call") -> bool:
        """Admit the call now, or line it up to be admitted and rung later."""
        if self._free:
            self._free -= 1
            call.admitted = True
        else:
            self._lines[call.rank][call] = None
            self.waiting += 1
        return call.admitted

    def leave(self, call: "Call") -> None:
        if not call.admitted:
            if call in self._lines[call.rank]:
                del self._lines[call.rank][call]
                self.waiting -= 1
                if not self._lines[call.rank]:
                    self._passed[call.rank] = 0
        elif self.waiting:
            self._admit_next()
        else:
            self._free += 1

    def _admit_next(self) -> None:
        ranks = [rank for rank in range(RANKS) if self._lines[rank]]
        chosen = next((rank for rank in ranks if self._passed[rank] >= PATIENCE), ranks[-1])
        for rank in ranks:
            self._passed[rank] += rank < chosen
        self._passed[chosen] = 0
        call, _ = self._lines[chosen].popitem(last=False)
        self.waiting -= 1
        call.admitted = True
        call.ring()
