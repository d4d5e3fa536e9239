"""Keeps track of what the composed graphs of one context have in common.

That is the names in use, the tensors that the graphs share, and the ops that the backend has.
"""

import itertools
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._qnn import packages, properties
from .._qnn.abi import CData
from .._qnn.library import Library
from .._qnn.nodes import Operand
from .._qnn.tensors import APP_READ, APP_READWRITE, APP_WRITE
from ..errors import GraphError, UnsupportedError
from ..tensor import Quantization, TensorInfo
from .hints import did_you_mean_op
from .operands import check_name, constant, declared, fits

_UNNAMED = "_aioqnn_"


class ContextScope:
    """The names, shared tensors and op types that one context's composed graphs have in common.

    A graph's name and its tensors' names are reserved only when it is finalized, so a builder that
    is abandoned leaves them free.
    """

    def __init__(self, library: Library, backend: CData) -> None:
        """Start a context's record with no graphs, and ask the backend which ops it has.

        `library` is the backend's loaded library, and `backend` is QNN's handle from it. This
        blocks and calls QNN, so it must run on a worker thread through `Engine.run`.
        """
        try:
            operations = packages.list_operations(library, backend)
        except UnsupportedError:
            operations = {}
        self._shares = library.supports(properties.CONTEXT_TENSORS)
        self.shared: dict[str, Operand] = {}
        self.library = library
        self._operations = {package: frozenset(ops) for package, ops in operations.items()}
        self._graphs: set[str] = set()
        #: Graphs that are in the context, and whose `finalize` was given up before it returned.
        self.interrupted: set[str] = set()
        self._owners: dict[str, list[str]] = {}
        self._ports: set[str] = set()  # names of inputs and outputs, which graphs may repeat
        self._numbers = itertools.count()

    def unused_name(self) -> str:
        return f"{_UNNAMED}{next(self._numbers)}"

    def owner_of(self, tensor: str) -> str | None:
        return next(iter(self._owners.get(tensor, ())), None)

    def check_graph(self, name: str) -> None:
        if check_name("a graph", name) in self.interrupted:
            raise _interrupted(name)
        if name in self._graphs:
            raise GraphError(f'the context already has a graph "{name}". Choose another name.')

    def check_none_interrupted(self) -> None:
        if self.interrupted:
            raise _interrupted(min(self.interrupted))

    def check_tensor(self, operand: Operand) -> None:
        self._check_free(operand)
        name = operand.tensor.name
        if name.startswith(_UNNAMED):
            raise GraphError(f'tensor "{name}" needs another name: "{_UNNAMED}" starts our own.')
        data = operand.data
        if not self.library.narrows_int64 or data is None:
            return
        if data.dtype.name in ("int64", "uint64") and not fits(data, np.int32):
            raise GraphError(
                f'constant "{name}" holds a value that does not fit int32, in which the HTP '
                f"backend computes {data.dtype}."
            )

    def _check_free(self, operand: Operand) -> None:
        name = operand.tensor.name
        if (owner := self.owner_of(name)) and not (_is_port(operand) and name in self._ports):
            raise GraphError(
                f'the name of tensor "{name}" is taken by a tensor of {owner}. A context\'s graphs '
                "can repeat only the names of inputs and outputs: rename one."
            )

    def check_op(self, what: str, package: str, op_type: str) -> None:
        # A backend need not list the ops of a package that was registered; it validates them later.
        known = self._operations.get(package)
        if known is None or op_type in known:
            return
        elsewhere = [other for other, ops in self._operations.items() if op_type in ops]
        hint = f' Pass package="{elsewhere[0]}".' if elsewhere else did_you_mean_op(op_type, known)
        raise GraphError(
            f'{what} cannot run: {self.library.who} has no op "{op_type}" in package '
            f'"{package}".{hint} `await backend.operations()` lists its ops, and a custom op '
            "needs its package=."
        )

    def share_tensor(
        self, name: str, shape: object, dtype: DTypeLike, quantization: Quantization | None
    ) -> TensorInfo:
        return self._share(declared(name, APP_READWRITE, shape, dtype, quantization))

    def share_constant(
        self, name: str, array: ArrayLike, quantization: Quantization | None
    ) -> TensorInfo:
        return self._share(constant(name, array, quantization))

    def _share(self, operand: Operand) -> TensorInfo:
        if not self._shares:
            raise UnsupportedError(
                f"{self.library.who} has no context tensors. Make the value an output of one "
                "graph and an input of the next, and give each graph its own constants."
            )
        self.check_tensor(operand)
        self.shared[operand.tensor.name] = operand
        self._owners[operand.tensor.name] = ["the context"]
        self._ports.discard(operand.tensor.name)
        return operand.tensor.info()

    def claim(self, graph: str, tensors: Mapping[str, Operand]) -> None:
        self.check_graph(graph)
        for operand in tensors.values():
            self._check_free(operand)
        self._graphs.add(graph)
        for name, operand in tensors.items():
            self._owners.setdefault(name, []).append(f'graph "{graph}"')
            (self._ports.add if _is_port(operand) else self._ports.discard)(name)

    def release(self, graph: str, tensors: Mapping[str, Operand]) -> None:
        """Free the name `graph` and the names of its `tensors`, for other graphs to use.

        It is for a graph whose finalize ended before the graph was created in QNN.
        """
        self._graphs.remove(graph)
        for name in tensors:
            self._owners[name].remove(f'graph "{graph}"')


def _is_port(operand: Operand) -> bool:
    return operand.tensor.type in (APP_READ, APP_WRITE)


def _interrupted(name: str) -> GraphError:
    return GraphError(
        f'the context holds graph "{name}", whose finalize() was cancelled or timed out. '
        "Await that builder's finalize() again first."
    )
