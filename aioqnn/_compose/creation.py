"""Creates a recorded graph in QNN: validates its nodes, adds them, and finalizes it."""

import threading
from collections.abc import Sequence

import numpy as np

from .._dispatch import logs
from .._model.interface import GraphInterface, Port
from .._qnn import handles, nodes
from .._qnn.abi import CData
from .._qnn.nodes import Node, Operand, Parameter
from .._qnn.status import (
    BACKEND_NOT_SUPPORTED,
    NO_SUCH_OP,
    NOT_SUPPORTED,
    SAVER_HAS_NO_ANSWER,
    code_of,
    error_for,
)
from .._qnn.tensors import type_name
from .._runtime.native_context import NativeContext, NativeGraph
from ..errors import AbortedError, GraphError, QnnError, UnsupportedError
from ..profile._details import Detail, Details, OpTable
from .graph_spec import GraphSpec

_NO_VERDICT = (NOT_SUPPORTED, BACKEND_NOT_SUPPORTED, SAVER_HAS_NO_ANSWER)
_SPOILED = "QNN cannot take a graph back, so this context can no longer be saved."


class GraphCreation:
    """Creates in QNN a graph that a user has built from ops, and finalizes it.

    `spec` holds the recorded tensors and nodes, and `context` is the QNN context that gets the
    graph. `run` does the work, and can resume it after a cancellation.

    A graph that is created and then fails leaves its context unable to save, so every node is
    validated first. Until the graph is created, `withdraw` calls the work off, and leaves the
    context as it was.
    """

    def __init__(self, spec: GraphSpec, context: NativeContext) -> None:
        # These are copies, since the user may change a withdrawn graph while the worker is still
        # validating.
        self._name, self._nodes, self._tensors = spec.name, [*spec.nodes.values()], spec.used()
        self._shared = [*spec.scope.shared.values()]
        self._inputs, self._outputs = spec.interface()
        self._context, self._library = context, context.driver.library
        self._lock = threading.Lock()
        self._begun = self._withdrawn = self._finalized = False
        self._handle: CData = None
        self._failure: str | None = None

    @property
    def refused(self) -> bool:
        return self._failure is not None

    def withdraw(self) -> bool:
        """Call off the creation of the graph, if nothing has been added to the QNN context yet.

        Returns True if it was called off, and False if it is too late.
        """
        with self._lock:
            self._withdrawn = not self._begun
        return self._withdrawn

    def run(self, profile: CData | None, signal: CData | None) -> None:
        """Create the graph in QNN and finalize it, or resume an earlier attempt that was cancelled.

        `profile` and `signal` are optional QNN handles, which time the finalize and can abort it.
        It raises `GraphError` if the backend refuses the graph, and `AbortedError` if the work was
        called off. This blocks, so it runs on a worker thread.
        """
        if self._failure is not None:
            raise GraphError(self._failure)
        if self._handle is None:
            self._validate()
            with self._lock:
                if self._withdrawn:
                    raise AbortedError(f'graph "{self._name}" was given up before it was created.')
                self._begun = True
        try:
            with logs.attached():
                self._handle = self._handle or self._build()
                if not self._finalized:
                    self._finalize(profile, signal)
        except QnnError as error:
            if not isinstance(error, GraphError) and self._handle:
                raise  # it was interrupted, not refused, and can be resumed
            self._failure = f"{error.args[0]}{self._suspect(error.log)}\n{_SPOILED}"
            raise type(error)(self._failure, code=error.code, log=error.log) from None

    def _validate(self) -> None:
        for node in self._nodes:
            if self._withdrawn:
                return
            status = nodes.validate_node(self._library, self._context.driver.backend, node)
            if status and code_of(status) not in _NO_VERDICT:
                raise self._refusal(node, status)

    def _build(self) -> CData:
        library, context = self._library, self._context.handle
        for operand in self._shared:
            if not operand.created:
                operand.create(library, context, shared=True)
        configs = self._context.settings.graph_configs()
        graph = nodes.create_graph(library, context, self._name, configs)
        for operand in self._tensors:
            operand.create(library, graph)
        for node in self._nodes:
            if status := nodes.add_node(library, graph, node):
                raise self._refusal(node, status)
        return graph

    def _finalize(self, profile: CData | None, signal: CData | None) -> None:
        what = f'graph "{self._name}"'
        handles.finalize_graph(self._library, self._handle, what, profile=profile, signal=signal)
        self._finalized = True

    def _refusal(self, node: Node, status: int) -> QnnError:
        who = self._library.who
        if code_of(status) == NO_SUCH_OP:
            return GraphError(
                f'{node} cannot run: {who} has no op "{node.op_type}" in package '
                f'"{node.package}". Check both names, and give the package in '
                "Backend(op_packages=[...]).",
                code=NO_SUCH_OP,
            )
        error = error_for(status, who=who, doing=f"take {node}", error=GraphError)
        kind = GraphError if isinstance(error, UnsupportedError) else type(error)
        return kind(f"{error.args[0]}\n{_signature(node)}", code=error.code)

    def _suspect(self, log: Sequence[str]) -> str:
        """After a failed finalize, find the first node that the backend's `log` names.

        Returns text that describes that node, to add to the error's message, or "" if the log names
        none.
        """
        if self._handle is None:
            return ""
        lines = "\n".join(log)
        named = (node for node in self._nodes if f'"{node.name}"' in lines)
        return next((f"\nThe log names {node}.\n{_signature(node)}" for node in named), "")

    def result(self) -> tuple[GraphInterface, NativeGraph]:
        inputs, outputs = ([one.tensor for one in side] for side in (self._inputs, self._outputs))
        interface = GraphInterface(
            self._name,
            self._name,
            tuple(Port(tensor.info(), tensor.name) for tensor in inputs),
            tuple(Port(tensor.info(), tensor.name) for tensor in outputs),
            _op_table(self._nodes),
        )
        return interface, NativeGraph(self._context, self._name, inputs, outputs, self._handle)


def _op_table(made: Sequence[Node]) -> OpTable:
    readers: dict[str, list[str]] = {}
    for node in made:
        for operand in node.inputs:
            readers.setdefault(operand.tensor.name, []).append(node.name)

    def detail(node: Node) -> Detail:
        inputs = [one.tensor for one in node.inputs if one.tensor.type != nodes.NULL]
        outputs = [one.tensor for one in node.outputs if one.tensor.type != nodes.NULL]
        return Detail(
            input_shapes=tuple(tensor.shape for tensor in inputs),
            output_shapes=tuple(tensor.shape for tensor in outputs),
            dtype=type_name(outputs[0].data_type) if outputs else None,
            readers=tuple(name for tensor in outputs for name in readers.get(tensor.name, ())),
        )

    names = {node.name: (node.name, node.op_type) for node in made}
    return OpTable(names, Details.of({node.name: detail(node) for node in made}))


def _signature(node: Node) -> str:
    """Describe a node's inputs, outputs and parameters as text, for an error message.

    The backend's log refers to them only by position.
    """
    parts = {
        "inputs": map(_tensor_text, node.inputs),
        "outputs": map(_tensor_text, node.outputs),
        "params": (f"{name}={_parameter_text(value)}" for name, value in node.params.items()),
    }
    return "\n".join(f"  {title}: {', '.join(texts) or 'none'}" for title, texts in parts.items())


def _tensor_text(operand: Operand) -> str:
    tensor = operand.tensor
    if tensor.type == nodes.NULL:
        return "None"
    quantized = "quantized " if tensor.quantization else ""
    return f'"{tensor.name}" {quantized}{tensor.storage_dtype} {tensor.shape}'


def _parameter_text(value: Parameter) -> str:
    if isinstance(value, Operand):
        return f"{value.tensor.storage_dtype} {value.tensor.shape}"
    return f"{value.dtype}({value})" if isinstance(value, np.generic) else repr(value)
