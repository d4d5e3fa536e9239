"""A model that runs as several parts: graphs on the backend, and nodes on the host between them.

Parts pass *edges* to each other: tensors known by their ONNX names, in the ONNX model's shapes
and types. A quantized edge holds stored codes, and is never converted.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..profile._details import Details, OpTable, table_of
from .agreement import OutputRule
from .evidence import Evidence
from .interface import GraphInterface, Ops, Port
from .model import Model, Stage
from .report import AccuracyReport
from .source import Source


@dataclass(frozen=True)
class Part:
    """Nodes that run together: on a backend such as ``"htp"``, or in ``"onnxruntime"`` on the host.

    `nodes` is empty where a compiled model does not name them. `reason` is why it is on the host.
    `multiplications` is its work for one call, in which a node that is no convolution or matrix
    product counts one for each value. It is None for a model of one graph, which has all the work,
    and for a model that another tool compiled.
    """

    backend: str
    nodes: tuple[str, ...]
    reason: str | None = None
    multiplications: int | None = field(default=None, compare=False)


class NpuPart(NamedTuple):
    """A part that runs on the backend: a graph of the binary whose index is `binary`.

    Its inputs and outputs are named after the edges that they carry.
    """

    binary: int
    graph: GraphInterface
    nodes: tuple[str, ...]
    multiplications: int | None = None


class HostPart(NamedTuple):
    """Nodes for ONNX Runtime's CPU, as a model of their own whose inputs and outputs are edges."""

    onnx: Source
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...]
    ops: Ops
    reason: str
    weights_folder: Path | None = None  # where the files of its external weights are
    multiplications: int | None = None


class SplitModel(NamedTuple):
    """A model of several parts that is ready to load.

    The `native` name of each input and output is an edge, and its values may be quantized on the
    way, as for a single graph. An output's shape has None for an axis that depends on the data.
    Each of `binaries` has the graphs of its own parts. `spill_fill` is the size of the spill-fill
    buffer that they can share, or 0.
    """

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    binaries: tuple[Model, ...]
    parts: tuple[NpuPart | HostPart, ...]  # in the order of running
    wrapper: Source  # the EPContext model that all this was read from
    spill_fill: int = 0
    cache: Literal["hit", "miss"] | None = None
    stages: tuple[Stage, ...] = ()
    origins: tuple[Path, ...] = ()
    accuracy: AccuracyReport | None = None
    rows: Evidence | None = None  # whether a larger batch may run in slices
    #: How to compare each output with the CPU's. None unless the compiler's check has done so.
    rules: Mapping[str, OutputRule] | None = None


def binaries_of(model: Model | SplitModel) -> tuple[Model, ...]:
    """The context binaries of a model, whether it has one part or several."""
    return model.binaries if isinstance(model, SplitModel) else (model,)


def parts_of(graph: GraphInterface | SplitModel, backend: str) -> tuple[Part, ...]:
    """The public description of where a graph's nodes run."""
    if isinstance(graph, GraphInterface):
        return (Part(backend, tuple(dict.fromkeys(name for name, _ in graph.ops.values()))),)
    return tuple(
        Part("onnxruntime", part.nodes, part.reason, part.multiplications)
        if isinstance(part, HostPart)
        else Part(backend, part.nodes, None, part.multiplications)
        for part in graph.parts
    )


class PartNotes(NamedTuple):
    """What the compiler knows of a model's parts, kept in its EPContext file's metadata."""

    nodes: Mapping[str, Sequence[str]] = {}  # for each EPContext node, the user's nodes in it
    ops: Mapping[str, Ops] = {}  # for each EPContext node; under HOST, the host ops' details
    reasons: Mapping[str, str] = {}  # for each node that forced a part onto the host, why
    multiplications: Mapping[str, int] = {}  # for each EPContext node and each host node

    def to_text(self) -> str:
        details = {part: table_of(ops).details.text for part, ops in self.ops.items()}
        saved = {"version": PARTS_VERSION, **self._asdict()}
        return json.dumps(saved | {"details": details} if details else saved)

    @classmethod
    def from_text(cls, text: str) -> "PartNotes":
        """Read what `to_text` wrote. Damaged notes come back empty: the model runs without them."""
        try:
            saved = json.loads(text)
            if saved["version"] == PARTS_VERSION:
                details = saved.get("details", {})
                return cls(
                    {part: list(map(str, names)) for part, names in saved["nodes"].items()},
                    {at: ops_from_json(ops, details.get(at)) for at, ops in saved["ops"].items()},
                    {node: str(reason) for node, reason in saved["reasons"].items()},
                    {at: int(count) for at, count in saved.get("multiplications", {}).items()},
                )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            pass
        return cls()


#: The metadata that holds `PartNotes`.
PARTS_KEY, PARTS_VERSION = "aioqnn.parts", 1
HOST = "(host)"


def ops_from_json(saved: Any, details: object = None) -> Ops:
    """Read a saved table of ops: each QNN node's name in the model, and its type."""
    names = {key: (str(name), str(kind) if kind else None) for key, (name, kind) in saved.items()}
    return OpTable(names, Details(details if isinstance(details, str) else ""))
