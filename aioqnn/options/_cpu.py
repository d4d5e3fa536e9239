"""Options of the CPU backend."""

from collections.abc import Iterator
from dataclasses import dataclass

from ._base import Level, Options, setting
from ._checks import flag
from ._structs import tagged

_USE_QMX = 2


@dataclass(frozen=True, kw_only=True, repr=False)
class CpuOptions(Options):
    """Options of the CPU backend. ``use_qmx`` lets a graph use the CPU's matrix extension."""

    use_qmx: bool | None = setting("graph", flag)

    _backend = "cpu"

    def _structs(self, level: Level) -> Iterator[bytes]:
        if level == "graph" and self.use_qmx is not None:
            yield tagged(_USE_QMX, 8, "?", self.use_qmx)
