"""`Context`: one loaded binary, or a place to compose graphs."""

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Self

from ._runtime.resident import Program, Resident
from .errors import InputError
from .formats import GraphInterface
from .graph import Graph
from .profile import Profile


class Context:
    """Graphs that were loaded or composed together. It comes from a `Backend`.

    Closing it, or its backend, frees it; so does dropping it and all its graphs.
    """

    def __init__(
        self, backend: object, resident: Resident, level: int, profile: Profile | None = None
    ) -> None:
        self._backend, self._resident, self._level = backend, resident, level
        self._profile = profile
        self._graphs: dict[str, Graph] = {}
        weakref.finalize(self, resident.engine.dropped, resident).atexit = False

    def _add(self, interface: GraphInterface, program: Program) -> Graph:
        self._graphs[interface.name] = graph = Graph(self, program, interface, self._level)
        return graph

    @property
    def name(self) -> str:
        return self._resident.name

    @property
    def graphs(self) -> Mapping[str, Graph]:
        return MappingProxyType(self._graphs)

    @property
    def profile(self) -> Profile | None:
        """The profile of the load, if the backend profiles."""
        return self._profile

    def graph(self, name: str | None = None) -> Graph:
        """The graph of that name, or with no name the only one."""
        if name is None and len(self._graphs) == 1:
            return next(iter(self._graphs.values()))
        if name in self._graphs:
            return self._graphs[name]
        if not self._graphs:
            raise InputError(f"{self.name} holds no graph yet. Compose one with .builder(name).")
        problem = "holds several graphs" if name is None else f'has no graph "{name}"'
        raise InputError(f"{self.name} {problem}. Name one of {list(self._graphs)}.")

    async def aclose(self) -> None:
        """Fail its unfinished calls with `ClosedError`, and free it once the device lets go."""
        await self._resident.engine.close_context(self._resident)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Context {self.name!r}: {', '.join(self._graphs)}>"
