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
    """A part of a model that runs on the backend, as one `graph` of a context binary.

    `binary` is the index of that binary among the model's. The graph's inputs and outputs have the
    names of the ONNX tensors that pass between the parts. `nodes` names the ONNX nodes in the part.
    `multiplications` is its work for one call, or None if that is not known.
    """

    binary: int
    graph: GraphInterface
    nodes: tuple[str, ...]
    multiplications: int | None = None


class HostPart(NamedTuple):
    """A part of a model that runs on the host, as an ONNX model of its own (`onnx`).

    `inputs` and `outputs` name the tensors that pass between it and the rest of the model. `nodes`
    has the user's names for its nodes, and `ops` maps each node to that name and its op type, for
    profiles. `reason` says why they are not on the backend. `weights_folder` is where the files of
    its external weights are, if it has any. `multiplications` is its work for one call, or None if
    that is not known.
    """

    onnx: Source
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...]
    ops: Ops
    reason: str
    weights_folder: Path | None = None
    multiplications: int | None = None


class SplitModel(NamedTuple):
    """A compiled model of several parts, on the backend and on the host, that is ready to load.

    `parts` are in the order of running. Each of `binaries` is a context binary with the graphs of
    its own parts, and `spill_fill` is the size of the NPU's scratch (spill-fill) buffer that they
    can share, or 0. `wrapper` is the EPContext file that all this was read from.

    The `native` name of each of the `inputs` and `outputs` is that of the tensor which the parts
    read or write. Its values may be quantized on the way in and dequantized on the way out, as for
    a single graph. An output's shape has None for an axis that depends on the data.

    `cache` is whether the model was found in the cache, or None if it came compiled. `stages` has
    the timed steps of preparing it, `origins` the files that it was made from, and `accuracy` its
    accuracy report, if any. `rows` is the verdict on whether a larger batch may be run a few rows
    at a time. `rules` says how to compare each output with the CPU's, and is None unless the
    compiler's check has done so.
    """

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    binaries: tuple[Model, ...]
    parts: tuple[NpuPart | HostPart, ...]
    wrapper: Source
    spill_fill: int = 0
    cache: Literal["hit", "miss"] | None = None
    stages: tuple[Stage, ...] = ()
    origins: tuple[Path, ...] = ()
    accuracy: AccuracyReport | None = None
    rows: Evidence | None = None
    rules: Mapping[str, OutputRule] | None = None


def binaries_of(model: Model | SplitModel) -> tuple[Model, ...]:
    """The context binaries of a model, each as a `Model`.

    A model that is one context binary gives a tuple of only itself.
    """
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

    For each EPContext node by name, `nodes` has the user's nodes in it, and `ops` has its table of
    ops for profiles. `ops` also has the details of the host's ops, under the key `HOST`. `reasons`
    says why, for each node that forced a part onto the host. `multiplications` has the work for one
    call of each EPContext node and each host node.
    """

    nodes: Mapping[str, Sequence[str]] = {}
    ops: Mapping[str, Ops] = {}
    reasons: Mapping[str, str] = {}
    multiplications: Mapping[str, int] = {}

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
