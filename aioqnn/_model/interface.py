"""A graph as its user sees it, and how that maps onto what QNN holds."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._qnn.system import BinaryInfo
from ..tensor import TensorInfo
from .agreement import OutputRule
from .evidence import Evidence

#: For each QNN node, as profiles name it: the name that people know it by, and its op type.
Ops: TypeAlias = Mapping[str, tuple[str, str | None]]

_GENERATED = "QNNExecutionProvider_"


class Floors(NamedTuple):
    """The magnitudes of an input under which float16 loses a model's answer, or 0 for none."""

    alone: float = 0.0
    #: This one holds when all the inputs that have one are under it, as both terms of a sum may be.
    together: float = 0.0


class InputLimits(NamedTuple):
    """The values that a compiled model's float inputs may have, as found when it was compiled."""

    #: By input, the largest magnitude. An input that has one refuses NaN, unless it `takes_nan`.
    largest: Mapping[str, float] = {}
    floors: Mapping[str, Floors] = {}
    #: The inputs whose NaN never gets to the NPU, because only the host reads it or removes it.
    takes_nan: Collection[str] = ()


class Port(NamedTuple):
    """An input or output. ``native`` is QNN's name for it, or None if the graph ignores it."""

    info: TensorInfo
    native: str | None
    refuses_nan: bool = False  # it is given as floats, which the graph itself quantizes
    limit: float | None = None  # for a model that came compiled: the largest magnitude it takes
    floors: Floors | None = None  # and the smallest, other than zero
    takes_nan: bool = False  # in spite of those, since its NaN never gets past the host


class GraphInterface(NamedTuple):
    """A graph's inputs, outputs and ops. ``native_name`` is its name inside the context binary."""

    name: str
    native_name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ops: Ops
    #: Whether a larger batch may run in slices. None unless the graph is from an ONNX model.
    rows: Evidence | None = None
    #: How to compare each output with the CPU's. None unless the compiler's check has done so.
    rules: Mapping[str, OutputRule] | None = None


def native_interfaces(info: BinaryInfo, ops: Mapping[str, Ops]) -> tuple[GraphInterface, ...]:
    """Describe each graph of a binary under QNN's own names, for a model with no ONNX file."""
    return tuple(
        GraphInterface(
            graph.name,
            graph.name,
            tuple(Port(tensor.info(), tensor.name) for tensor in graph.inputs),
            tuple(Port(tensor.info(), tensor.name) for tensor in graph.outputs),
            ops.get(graph.name, {}),
        )
        for graph in info.graphs
    )


def named(graphs: Sequence[GraphInterface], name: str) -> tuple[GraphInterface, ...]:
    """Give a lone graph its model's name, if it has no name or one that ONNX Runtime generated."""
    if len(graphs) == 1 and (not graphs[0].name or graphs[0].name.startswith(_GENERATED)):
        return (graphs[0]._replace(name=name),)
    return tuple(graphs)


def refusing_nan(inputs: Sequence[Port], names: Collection[str]) -> tuple[Port, ...]:
    """Mark the inputs in `names` as refusing NaN, which their quantization would hide."""
    return tuple(port._replace(refuses_nan=port.info.name in names) for port in inputs)
