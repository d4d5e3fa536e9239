"""`Context`: the graphs of one loaded model, or a place to compose graphs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

from numpy.typing import ArrayLike, DTypeLike

from ._execute.runner import Runner
from ._execute.runners import runner_for
from ._model.interface import GraphInterface
from ._model.report import AccuracyReport
from ._model.source import ModelSource
from ._runtime import adapters, binaries
from ._runtime.closing import Lease
from ._runtime.native_context import NativeGraph
from ._runtime.native_model import NativeModel
from ._runtime.placing import Placed, PlacedGraph
from ._tasks.workers import offload
from .errors import GraphError, InputError, QnnError, UnsupportedError
from .graph import Graph
from .profile import Profile
from .tensor import Quantization, TensorInfo

if TYPE_CHECKING:
    from ._compose.scope import ContextScope
    from ._runtime.jit import Jit
    from .builder import GraphBuilder


__all__ = ["Context"]


class Context:
    """The graphs that were loaded or composed together, of which `graph` gives one to run.

    It comes from `Backend.load` or `Backend.create_context`. It is freed when it or its backend is
    closed, or when it and all its graphs are garbage collected.
    """

    def __init__(
        self,
        lease: Lease,
        level: int,
        graphs: Iterable[Placed] = (),
        scope: "ContextScope | None" = None,
        accuracy: AccuracyReport | None = None,
        onnx: "tuple[Jit, Runner] | None" = None,
    ) -> None:
        self._accuracy = accuracy
        self._jit: Jit | None = None
        self._lease, self._level, self._scope = lease, level, scope
        self._engine, self._model = lease.engine, lease.model
        self._graphs: dict[str, Graph] = {}
        self._native_graphs: dict[str, NativeGraph] = {}
        if onnx is not None:
            self._add_onnx(*onnx, [*graphs])
        else:
            for placed in graphs:
                self._add(placed)

    def _add_onnx(self, jit: "Jit", runner: Runner, placed: Sequence[Placed]) -> None:
        """Add to this context the one graph of a plain ONNX model, whose calls go to `runner`.

        `jit` holds the original model and its session on the CPU, for checks and later compiles.
        `placed` holds what its load has put on the device, and is empty if nothing is compiled yet.
        """
        self._jit, name = jit, jit.original.onnx.source.name
        if placed and isinstance(placed[0], PlacedGraph):
            name = placed[0].interface.name
            self._native_graphs[name] = placed[0].native
        self._graphs[name] = Graph(self._lease, name, runner, self._level, jit)

    def _add_composed(self, interface: GraphInterface, native: NativeGraph) -> Graph:
        return self._add(PlacedGraph(interface, native))

    def _add(self, placed: Placed) -> Graph:
        name, runner = runner_for(self._engine, self.name, placed)
        if isinstance(placed, PlacedGraph):
            self._native_graphs[name] = placed.native
        self._graphs[name] = graph = Graph(self._lease, name, runner, self._level)
        return graph

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def graphs(self) -> Mapping[str, Graph]:
        return MappingProxyType(self._graphs)

    @property
    def profile(self) -> Profile | None:
        """The profile of this context's load, or of its latest graph's finalize.

        It is None if profiling was off for the `Backend`, and in a new context until a graph is
        finalized.
        """
        return self._model.profile

    @property
    def accuracy(self) -> AccuracyReport | None:
        """How the model's results compared with the CPU's at its latest compile.

        It is None if checks are off, nothing is compiled yet, or the model has no report, as a bare
        context binary has none. A check that could not run gives a report whose ``checked`` is
        False.
        """
        return (self._jit and self._jit.accuracy) or self._accuracy

    def graph(self, name: str | None = None) -> Graph:
        """Return the graph called `name`. With no name, the context must have exactly one."""
        if name is None and len(self._graphs) == 1:
            return next(iter(self._graphs.values()))
        if name in self._graphs:
            return self._graphs[name]
        if not self._graphs:
            raise InputError(f"{self.name} holds no graph yet. Compose one with .builder(name).")
        problem = "holds several graphs" if name is None else f'has no graph "{name}"'
        raise InputError(f"{self.name} {problem}. Name one of {list(self._graphs)}.")

    def _composing(self) -> "ContextScope":
        self._lease.check()
        if self._scope is None:
            raise GraphError(
                f"{self.name} was loaded, and QNN cannot add to it. "
                "Compose in a context from `await backend.create_context()`."
            )
        return self._scope

    def builder(self, name: str) -> "GraphBuilder":
        """Start to compose a graph called `name` in this context, and return its builder.

        The context must come from `Backend.create_context`. One that was loaded raises
        `GraphError`.
        """
        from .builder import GraphBuilder

        return GraphBuilder(name, self._composing(), self._lease, self._level, self._add_composed)

    def tensor(
        self,
        name: str,
        shape: int | Iterable[int],
        dtype: DTypeLike,
        *,
        quantization: Quantization | None = None,
    ) -> TensorInfo:
        """Declare a tensor that all the graphs composed in this context can use, and return it.

        It is an output of each graph that writes it, and an input of each graph that only reads it.
        With `quantization`, `dtype` is that of the integers that store it.

        It raises `GraphError` in a context that was loaded, and `UnsupportedError` if the backend's
        graphs cannot share tensors.
        """
        return self._composing().share_tensor(name, shape, dtype, quantization)

    def constant(
        self, name: str, array: ArrayLike, *, quantization: Quantization | None = None
    ) -> TensorInfo:
        """Add `array` as a constant that all this context's graphs can use, and return it.

        With `quantization`, `array` must hold the stored integers, and not the real values. It
        raises `GraphError` in a context that was loaded, and `UnsupportedError` if the backend's
        graphs cannot share tensors.
        """
        return self._composing().share_constant(name, array, quantization)

    def _check_one_binary(self, remedy: str) -> None:
        self._lease.check()
        if not self._model.is_one_binary:
            raise UnsupportedError(
                f"{self.name} runs as several parts or sizes, and is not one context binary. "
                f"{remedy}"
            )

    def _check_saveable(self) -> None:
        self._check_one_binary("Write it to a file with `aioqnn compile`.")
        if self._scope is not None:
            self._scope.check_none_interrupted()
        if not self._graphs:
            raise GraphError(f"{self.name} holds no graph to save. Finalize one first.")

    async def to_bytes(self) -> bytes:
        """Return the context as a bare QNN context binary.

        For a context that was loaded, this is the binary that it was loaded from, without any
        weights from `apply_section`. A model that runs in parts, has several sizes, or is compiled
        after its load, is not one binary and raises `UnsupportedError`.
        """
        self._check_saveable()
        return await offload(binaries.to_bytes, self._engine, self._model.contexts[0])

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write the context to `path` as a bare QNN context binary.

        The file is replaced whole, or left as it was. Weights from `apply_section` are not saved
        for a context that was loaded. A model that runs in parts, has several sizes, or is compiled
        after its load, is not one binary and raises `UnsupportedError`.
        """
        self._check_saveable()
        await offload(binaries.save, self._engine, self._model.contexts[0], path)

    async def apply_section(self, source: ModelSource, *, graph: str | None = None) -> None:
        """Give a graph new weights, such as a LoRA adapter's, from a QNN binary section.

        `source` is the section's path or bytes. `graph` is the graph's name, and may be left out if
        the context has only one. The section is applied between calls, and replaces any earlier
        one.

        Calls are then no longer compared with the CPU, whose copy has the old weights. It raises
        `UnsupportedError` if the backend has no binary sections, or the model runs as several parts
        or sizes.
        """
        self._check_one_binary("Build the new weights in, with `aioqnn compile`.")
        driver = self._engine.driver
        if not driver.capabilities().binary_sections:
            raise UnsupportedError(
                f"{driver.library.who} has no binary sections. Load a model that has the new "
                "weights built in."
            )
        native = self._native_graphs[self.graph(graph).name]
        jit, was_checking = self._jit, False
        if jit is not None:  # the CPU's copy keeps the old weights
            was_checking, jit.checks_calls = jit.checks_calls, False
        try:
            await offload(adapters.apply, self._engine, native, source)
        except QnnError:
            if jit is not None and was_checking and native.reapply is None:
                jit.checks_calls = True  # no section has been applied
            raise
        if jit is not None:  # again, in case another section was refused meanwhile
            jit.checks_calls = False

    async def aclose(self) -> None:
        """Close the context. Its unfinished calls fail with `ClosedError`.

        It is freed once its calls that are running on the device have ended. This waits up to 10
        seconds for that, and then warns and returns.
        """
        await self._lease.teardown.close_model(self._model)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Context {self.name!r}: {', '.join(self._graphs)}>"


def native_graphs(context: Context) -> list[NativeGraph]:
    return [*context._native_graphs.values()]


def joined(contexts: Sequence[Context], graphs: Iterable[Placed]) -> Context:
    """Merge several loaded `contexts` into one `Context`, whose closing frees them all.

    The caller has built its `graphs`, each of which runs graphs of the old contexts back to back.
    Its name and priority are those of the first context.
    """
    first = contexts[0]
    model = NativeModel(first.name, first._model.priority)
    model.contexts = [native for context in contexts for native in context._model.contexts]
    model.is_one_binary = False
    lease = Lease(contexts, first._engine, first._lease.teardown, model)
    return Context(lease, first._level, graphs)
