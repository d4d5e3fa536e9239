"""`GraphBuilder`: a graph made of QNN's own ops."""

from collections.abc import Callable, Iterable, Mapping

from numpy.typing import ArrayLike, DTypeLike

from ._compose import operands
from ._compose.creation import GraphCreation
from ._compose.graph_spec import GraphSpec, Reference
from ._compose.scope import ContextScope
from ._model.interface import GraphInterface
from ._qnn.packages import BUILT_IN
from ._qnn.properties import FINALIZE_SIGNAL
from ._qnn.tensors import APP_READ, APP_WRITE, NATIVE
from ._runtime import operations
from ._runtime.closing import Lease
from ._runtime.native_context import NativeGraph
from .errors import GraphError
from .graph import Graph
from .signal import CancelToken
from .tensor import Quantization, TensorInfo


class GraphBuilder:
    """Composes one graph from QNN's ops. It comes from `Context.builder`.

        builder = context.builder("scale")
        x = builder.input("x", (1, 8), np.float32)
        y = builder.output("y", (1, 8), np.float32)
        builder.node("ElementWiseMultiply", [x, builder.constant("two", 2.0)], y)
        graph = await builder.finalize()

    Only `finalize` calls QNN. Any other method that raises `GraphError` changes nothing. For a
    quantized tensor, `dtype` is that of the integers that store it.
    """

    def __init__(
        self,
        name: str,
        scope: ContextScope,
        lease: Lease,
        level: int,
        on_finalized: Callable[[GraphInterface, NativeGraph], Graph],
    ) -> None:
        self._name, self._lease, self._level, self._on_finalized = name, lease, level, on_finalized
        self._spec: GraphSpec | None = GraphSpec(name, scope)
        self._creation: GraphCreation | None = None
        self._finalizing = False

    def _open_spec(self) -> GraphSpec:
        self._lease.check()
        if self._spec is None or self._creation is not None:
            state = "finalized" if self._spec is None else "being finalized"
            raise GraphError(
                f'graph "{self._name}" is {state} and cannot change. Compose another with '
                "context.builder()."
            )
        return self._spec

    def input(
        self,
        name: str,
        shape: operands.Shape,
        dtype: DTypeLike,
        *,
        quantization: Quantization | None = None,
    ) -> TensorInfo:
        """Declare an input, which every call must supply, and return it for use in nodes.

        With `quantization`, `dtype` is that of the integers that store it.
        """
        spec = self._open_spec()
        return spec.add_tensor(operands.declared(name, APP_WRITE, shape, dtype, quantization))

    def output(
        self,
        name: str,
        shape: operands.Shape,
        dtype: DTypeLike,
        *,
        quantization: Quantization | None = None,
    ) -> TensorInfo:
        """Declare an output of the graph, which every call returns. Later nodes may read it too.

        The result is for use in nodes. With `quantization`, `dtype` is that of the integers that
        store it.
        """
        spec = self._open_spec()
        return spec.add_tensor(operands.declared(name, APP_READ, shape, dtype, quantization))

    def tensor(
        self,
        name: str,
        shape: operands.Shape,
        dtype: DTypeLike,
        *,
        quantization: Quantization | None = None,
    ) -> TensorInfo:
        """Declare a tensor that only passes between nodes, and return it for use in them.

        With `quantization`, `dtype` is that of the integers that store it.
        """
        spec = self._open_spec()
        return spec.add_tensor(operands.declared(name, NATIVE, shape, dtype, quantization))

    def constant(
        self, name: str, array: ArrayLike, *, quantization: Quantization | None = None
    ) -> TensorInfo:
        """Add a copy of `array` to the graph as a constant, and return it for use in nodes.

        With `quantization`, `array` must hold the stored integers, and not the real values.
        Python's floats and float64 become float32, and Python's integers become int32.
        """
        return self._open_spec().add_tensor(operands.constant(name, array, quantization))

    def node(
        self,
        op_type: str,
        inputs: Reference | Iterable[Reference],
        outputs: Reference | Iterable[Reference],
        *,
        name: str | None = None,
        package: str = BUILT_IN,
        params: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Add a node of `op_type` to the graph. Add it after the nodes that write its inputs.

        `inputs` and `outputs` hold tensors or their names, and None for an optional one that is
        left out. `name` labels the node, and `package` is the op package that has the op, by
        default QNN's own.

        `params` has the op's parameters by name, and lists and arrays there become tensors. NumPy's
        values keep their type, except that float64 becomes float32. Python's become bool, float32
        or uint32, or int32 if they are negative or QNN's op needs that. For QNN's own ops, int64
        and any signed axis count as Python's int, and a negative axis counts from the end.
        """
        self._open_spec().add_node(op_type, inputs, outputs, name, package, params)

    async def finalize(
        self, *, timeout: float | None = None, cancel: CancelToken | None = None
    ) -> Graph:
        """Have the backend check each node and compile the graph, and return the graph.

        The graph also joins its context's `graphs`. If `timeout`, in seconds, or `cancel` ends the
        wait, call this again to get the graph.

        It raises `GraphError` if the graph is incomplete or the backend refuses it. If QNN had
        already begun to create the graph by then, the context can no longer be saved.
        """
        engine, model, level = self._lease.engine, self._lease.model, self._level
        [context] = model.contexts
        creation, spec = self._creation, self._spec
        if creation is None or spec is None or self._finalizing:
            spec = self._open_spec()
            spec.check_whole()
            spec.scope.claim(spec.name, spec.tensors)
            self._creation = creation = GraphCreation(spec, context)
        self._finalizing = True
        spec.scope.interrupted.discard(self._name)
        try:
            span = operations.operation(engine, "finalize", model.name, timeout, cancel, model)
            with span as (call, record):
                await operations.perform(
                    engine,
                    call,
                    record,
                    creation.run,
                    level=level,
                    takes_signal=FINALIZE_SIGNAL,
                    context=context,
                )
        except BaseException:
            if creation.withdraw():
                spec.scope.release(spec.name, spec.tensors)
                self._creation = None
            elif not creation.refused:
                spec.scope.interrupted.add(self._name)
            raise
        finally:
            self._finalizing = False
        self._spec = self._creation = None  # QNN has its own copy of the constants
        model.profile = record.profile() if level else None
        return self._on_finalized(*creation.result())

    def __repr__(self) -> str:
        state = "finalized" if self._spec is None else f"{len(self._spec.nodes)} nodes"
        return f"<GraphBuilder {self._name!r}, {state}>"
