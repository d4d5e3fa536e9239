"""Records a graph's tensors and nodes as the user composes it, with checks that QNN lacks."""

from collections.abc import Iterable, Mapping

from .._qnn.nodes import Node, Operand
from .._qnn.tensors import APP_READ, APP_READWRITE, APP_WRITE, NATIVE, STATIC
from .._words import did_you_mean
from ..errors import GraphError
from ..tensor import TensorInfo
from . import operands
from .faults import check_faults
from .scope import ContextScope

#: A tensor, its name, or ``None`` for an optional one that is left out.
Reference = TensorInfo | str | None

# QNN documents these defaults, but without them its CPU backend fails to finalize at random.
_DEFAULTS = {"Argmax": {"keep_dims": False}, "Argmin": {"keep_dims": False}}


class GraphSpec:
    """The tensors and nodes that a `GraphBuilder` has recorded for the graph called `name`.

    Nothing here reaches QNN yet. `scope` holds what all the graphs of the context have in common:
    the names in use, shared tensors and the backend's ops. Each change is checked before it is
    made, so a refused one raises and changes nothing.
    """

    def __init__(self, name: str, scope: ContextScope) -> None:
        scope.check_graph(name)
        self.name = name
        self.scope = scope
        #: The graph's own tensors, by name.
        self.tensors: dict[str, Operand] = {}
        self.nodes: dict[str, Node] = {}
        #: Tensor parameters and absent operands, which QNN wants created and named too.
        self.unnamed: list[Operand] = []
        self._writers: dict[str, Node] = {}
        self._read: dict[str, Operand] = {}

    def add_tensor(self, operand: Operand) -> TensorInfo:
        name = operand.tensor.name
        if name in self.tensors:
            raise GraphError(f'graph "{self.name}" already has a tensor "{name}". Rename one.')
        self.scope.check_tensor(operand)
        self.tensors[name] = operand
        return operand.tensor.info()

    def add_node(
        self,
        op_type: str,
        inputs: Reference | Iterable[Reference],
        outputs: Reference | Iterable[Reference],
        name: str | None,
        package: str,
        params: Mapping[str, object] | None,
    ) -> None:
        operands.check_name("an op type", op_type)
        name = self._node_name(op_type) if name is None else operands.check_name("a node", name)
        what = f'node "{name}" ({op_type})'
        if name in self.nodes:
            raise GraphError(f"{what} has the name of {self.nodes[name]}. Rename one.")
        self.scope.check_op(what, operands.check_name("an op package", package), op_type)
        if not isinstance(params, Mapping | None):
            raise GraphError(f"{what} needs a dict of names and values as params, not {params!r}.")
        unnamed: list[Operand] = []
        node = Node(
            name,
            package,
            op_type,
            self._find(what, inputs, unnamed),
            self._find(what, outputs, unnamed),
            {},
        )
        for key, value in {**_DEFAULTS.get(op_type, {}), **(params or {})}.items():
            parameter = operands.parameter(node, key, value, self.scope.unused_name())
            node.params[key] = parameter
            if isinstance(parameter, Operand):
                unnamed.append(parameter)
        self._check_flow(node)
        check_faults(self.scope.library.name, node)
        self.nodes[name] = node
        self.unnamed += unnamed
        self._read.update((one.tensor.name, one) for one in node.inputs)
        self._writers.update((one.tensor.name, node) for one in node.outputs)

    def _node_name(self, op_type: str) -> str:
        number = len(self.nodes)
        while f"{op_type}_{number}" in self.nodes:
            number += 1
        return f"{op_type}_{number}"

    def _find(
        self, what: str, given: Reference | Iterable[Reference], unnamed: list[Operand]
    ) -> list[Operand]:
        many = isinstance(given, Iterable) and not isinstance(given, str)
        found = []
        for reference in given if many else [given]:  # type: ignore[union-attr]
            if reference is None:
                unnamed.append(operands.absent(self.scope.unused_name()))
                found.append(unnamed[-1])
            else:
                found.append(self._find_one(what, reference))
        return found

    def _find_one(self, what: str, reference: object) -> Operand:
        name = reference.name if isinstance(reference, TensorInfo) else reference
        if not isinstance(name, str):
            raise GraphError(
                f"{what} takes tensors or their names, not {type(name).__name__}. "
                "Make a tensor of an array with constant()."
            )
        if operand := self.tensors.get(name) or self.scope.shared.get(name):
            return operand
        if owner := self.scope.owner_of(name):
            raise GraphError(
                f'{what} uses tensor "{name}", which belongs to {owner}. '
                "Graphs can share only what context.tensor() and context.constant() make."
            )
        hint = did_you_mean(name, [*self.tensors, *self.scope.shared])
        raise GraphError(
            f'{what} uses tensor "{name}", which graph "{self.name}" does not have.{hint} '
            "Declare it first, with input(), constant(), tensor() or output()."
        )

    def _check_flow(self, node: Node) -> None:
        for tensor in (one.tensor for one in node.inputs):
            if tensor.type in (NATIVE, APP_READ) and tensor.name not in self._writers:
                raise GraphError(
                    f'{node} reads tensor "{tensor.name}", which no node has written yet. '
                    "Add nodes in the order in which they run."
                )
            if tensor.type == APP_READWRITE and tensor.name in self._writers:
                raise GraphError(
                    f'{node} reads context tensor "{tensor.name}", which this graph writes, and '
                    "QNN would ask each call for it as an input too. Read it in another graph, or "
                    "compute it in a tensor() and Reshape that into the context's."
                )
        read = {one.tensor.name for one in node.inputs}
        written = set()
        for tensor in (one.tensor for one in node.outputs):
            name = tensor.name
            if tensor.type in (APP_WRITE, STATIC):
                cause = "is an input" if tensor.type == APP_WRITE else "is a constant"
            elif name in self._writers or name in written:
                cause = f"{self._writers.get(name, node)} already writes"
            elif name in self._read or name in read:
                cause = "this graph takes as an input"
            else:
                written.add(name)
                continue
            raise GraphError(
                f'{node} writes tensor "{name}", which {cause}. Give it a tensor of its own.'
            )
        if not written:
            raise GraphError(f"{node} has no outputs. Give it a tensor to write.")

    def used(self) -> list[Operand]:
        """List the tensors that must be created in QNN for this graph.

        They are those that some node reads or writes, tensor parameters, and placeholders for
        omitted operands. Tensors that the context's graphs share are not included.
        """
        touched = self._read.keys() | self._writers.keys()
        return [one for name, one in self.tensors.items() if name in touched] + self.unnamed

    def interface(self) -> tuple[list[Operand], list[Operand]]:
        """The graph's input tensors and its output tensors, each in the order of declaration.

        An input that no node reads, or an output that none writes, is left out. A tensor that the
        context's graphs share comes after the graph's own. It is an output if this graph writes it,
        and an input if this graph reads it and it is no constant.
        """
        inputs, outputs = [], []
        for name, operand in (self.tensors | self.scope.shared).items():
            kind = operand.tensor.type
            if kind in (APP_READ, APP_READWRITE) and name in self._writers:
                outputs.append(operand)
            elif kind in (APP_WRITE, APP_READWRITE) and name in self._read:
                inputs.append(operand)
        return inputs, outputs

    def check_whole(self) -> None:
        """Raise `GraphError` if the finished graph is incomplete.

        It must have inputs and outputs, some node must read each input, and some node must write
        each output.
        """
        what = f'graph "{self.name}"'
        for name, operand in self.tensors.items():
            if operand.tensor.type == APP_READ and name not in self._writers:
                raise GraphError(
                    f'no node of {what} writes its output "{name}". Add one that does.'
                )
            # One backend drops such an input and another keeps it.
            if operand.tensor.type == APP_WRITE and name not in self._read:
                raise GraphError(f'no node of {what} reads its input "{name}". Add one that does.')
        inputs, outputs = self.interface()
        if not outputs:
            raise GraphError(f"{what} has no outputs. Declare one with output(), and write it.")
        if not inputs:
            raise GraphError(f"{what} has no inputs, so QNN could not save it. Add an input().")
