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
    """A run of a model's nodes that executes in one place: on the NPU, or on the host.

    `backend` names that place, such as ``"htp"`` for the NPU, or ``"onnxruntime"`` for the host.
    `nodes` has the nodes' names, and is empty where a compiled model does not give them. `reason`
    says why a part is on the host. `multiplications` is the part's work for one call, in which a
    node that is no convolution or matrix product counts one for each value. It is None for a model
    of one graph, which has all the work, and for a model that another tool compiled.
    """

    backend: str
    nodes: tuple[str, ...]
    reason: str | None = None
    multiplications: int | None = field(default=None, compare=False)


class NpuPart(NamedTuple):
    """A part of a model that runs on the backend, as one graph of a context binary.

    `binary` is the index of that binary among the model's. The graph's inputs and outputs have the
    names of the ONNX tensors that pass between the parts. `nodes` names the ONNX nodes in the part.
    """

    binary: int
    graph: GraphInterface
    nodes: tuple[str, ...]
    multiplications: int | None = None


class HostPart(NamedTuple):
    """A part of a model that runs on the host, as an ONNX model of its own for ONNX Runtime.

    `inputs` and `outputs` name the tensors that pass between it and the rest of the model. `reason`
    says why its nodes are not on the backend.
    """

    onnx: Source
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...]
    ops: Ops
    reason: str
    weights_folder: Path | None = None  # where the files of its external weights are
    multiplications: int | None = None


class SplitModel(NamedTuple):
    """A compiled model of several parts, on the backend and on the host, that is ready to load.

    The `native` name of each input and output is that of the tensor which the parts read or write.
    Its values may be quantized on the way in and dequantized on the way out, as for a single graph.
    An output's shape has None for an axis that depends on the data. Each of `binaries` has the
    graphs of its own parts. `spill_fill` is the size of the NPU's scratch (spill-fill) buffer that
    they can share, or 0.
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
    """List where a model's nodes run, as the public `Part` values that `Graph.parts` gives.

    `graph` is a single graph, which gives one part, or a model of several parts. `backend` is the
    name for the parts that are not on the host, such as "htp".
    """
    if isinstance(graph, GraphInterface):
        return (Part(backend, tuple(dict.fromkeys(name for name, _ in graph.ops.values()))),)
    return tuple(
        Part("onnxruntime", part.nodes, part.reason, part.multiplications)
        if isinstance(part, HostPart)
        else Part(backend, part.nodes, None, part.multiplications)
        for part in graph.parts
    )


class PartNotes(NamedTuple):
    """What the compiler knows of a model's parts, kept in the metadata of its EPContext file.

    The notes say which ONNX nodes and ops each part has, how much work it does, and why nodes run
    on the host.
    """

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
        """Read the compiler's notes on a model's parts, from the JSON that `to_text` wrote.

        The notes are empty if the text is damaged or of another version. The model runs without
        them.
        """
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
    """Read a graph's table of ops from parsed JSON, for profiles to name the ops by.

    `saved` maps each QNN node to its name in the user's model and its op type, and so does the
    result. `details` is the saved text with further facts on the ops, and is ignored unless it is a
    string.
    """
    names = {key: (str(name), str(kind) if kind else None) for key, (name, kind) in saved.items()}
    return OpTable(names, Details(details if isinstance(details, str) else ""))
