"""`Context`: one loaded binary, or a place to compose graphs."""

import os
import weakref
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

from numpy.typing import ArrayLike, DTypeLike

from ._runtime import adapters, binaries
from ._runtime.native_context import NativeContext, NativeGraph
from ._tasks.workers import offload
from .errors import GraphError, InputError, UnsupportedError
from .formats import GraphInterface, ModelSource
from .graph import Graph
from .profile import Profile
from .tensor import Quantization, TensorInfo

if TYPE_CHECKING:
    from ._compose.scope import Scope
    from .builder import GraphBuilder


class Context:
    """Graphs that were loaded or composed together. It comes from a `Backend`.

    Closing it, or its backend, frees it; so does dropping it and all its graphs.
    """

    def __init__(
        self,
        backend: object,
        resident: NativeContext,
        level: int,
        profile: Profile | None = None,
        scope: "Scope | None" = None,
    ) -> None:
        self._backend, self._resident, self._level = backend, resident, level
        self._profile, self._scope = profile, scope
        self._graphs: dict[str, Graph] = {}
        weakref.finalize(self, resident.engine.closer.dropped, resident).atexit = False

    def _add(self, interface: GraphInterface, program: NativeGraph) -> Graph:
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
        """The profile of the load, or of the last graph's finalize, if the backend profiles."""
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

    def _check(self) -> None:
        self._resident.engine.check()
        self._resident.check()

    def _composing(self) -> "Scope":
        self._check()
        if self._scope is None:
            raise GraphError(
                f"{self.name} was loaded, and QNN cannot add to it. "
                "Compose in a context from `await backend.create_context()`."
            )
        return self._scope

    def builder(self, name: str) -> "GraphBuilder":
        """Start to compose a graph of that name."""
        from .builder import GraphBuilder

        return GraphBuilder(self, name)

    def tensor(
        self,
        name: str,
        shape: int | Iterable[int],
        dtype: DTypeLike,
        *,
        quantization: Quantization | None = None,
    ) -> TensorInfo:
        """A tensor for all its graphs: an output of those that write it, an input of the rest."""
        return self._composing().share_tensor(name, shape, dtype, quantization)

    def constant(
        self, name: str, array: ArrayLike, *, quantization: Quantization | None = None
    ) -> TensorInfo:
        """A constant for all its graphs."""
        return self._composing().share_constant(name, array, quantization)

    def _check_saveable(self) -> None:
        self._check()
        if self._scope is not None:
            self._scope.check_none_interrupted()
        if not self._graphs:
            raise GraphError(f"{self.name} holds no graph to save. Finalize one first.")

    async def to_bytes(self) -> bytes:
        """The bare QNN context binary. For a loaded context it is the one that was loaded."""
        self._check_saveable()
        return await offload(binaries.to_bytes, self._resident)

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write what `to_bytes` gives. The file is replaced whole, or left as it was."""
        self._check_saveable()
        await offload(binaries.save, self._resident, path)

    async def apply_section(self, source: ModelSource, *, graph: str | None = None) -> None:
        """Give a graph new weights, such as a LoRA adapter's, from a binary section.

        It is applied between calls and replaces the last one. `source` is a path or bytes, and
        `graph` is as for `graph()`.
        """
        self._check()
        driver = self._resident.engine.driver
        if not driver.capabilities().binary_sections:
            raise UnsupportedError(
                f"{driver.library.who} has no binary sections. Load a model that has the new "
                "weights built in."
            )
        await offload(adapters.apply, self.graph(graph)._program, source)

    async def aclose(self) -> None:
        """Fail its unfinished calls with `ClosedError`, and free it once the device lets go."""
        await self._resident.engine.closer.close_context(self._resident)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Context {self.name!r}: {', '.join(self._graphs)}>"
