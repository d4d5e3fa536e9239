"""Reads EPContext models, which are ONNX files that hold or name compiled context binaries."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..._model.evidence import Evidence
from ..._model.interface import Floors, GraphInterface, InputLimits, Ops, refusing_nan
from ..._model.parts import PARTS_KEY, PartNotes, ops_from_json
from ..._model.report import AccuracyReport, report_from_dict
from ..._model.source import Source
from ..._qnn.system import BinaryInfo, GraphInfo
from ..._qnn.tensors import NativeTensor
from ..._words import quoted
from ...errors import ModelError
from .boundary import boundary_of
from .interface import Link, onnx_interface
from .reader import Node, OnnxModel, Value

#: The metadata under which an exported model keeps its ops' names, as versioned JSON.
OPS_KEY, OPS_VERSION = "aioqnn.ops", 1
#: The metadata that names the float inputs which its binary quantizes, one to a line.
QUANTIZED_KEY = "aioqnn.quantized_inputs"
#: The metadata that says whether a larger batch may run in slices, as versioned JSON.
ROWS_KEY = "aioqnn.rows"
#: The metadata that holds `CheckNotes`.
CHECK_KEY, CHECK_VERSION = "aioqnn.check", 1
MAX_OPS_TEXT = 32 << 20

_CAME_COMPILED = Evidence(None, "it came compiled, with no record of a check of that")


class CheckNotes(NamedTuple):
    """What the accuracy check found of a compiled model, kept in its EPContext file's metadata.

    `report` is the accuracy report, or None if there is none. `limits` has how large each input's
    peak may be before float16 spoils the answer, and how small, both alone and when all inputs are
    small. It also lists the inputs that may hold NaN, and those that may not hold an attention
    mask's -1e9. `is_unreadable` is True if the file has such notes, but they are damaged or of a
    later version. The other fields are then empty.
    """

    report: AccuracyReport | None = None
    limits: InputLimits = InputLimits()
    is_unreadable: bool = False

    def to_text(self) -> str:
        """Encode the accuracy report and the inputs' limits as JSON, for a model's metadata.

        An infinite limit is written as null.
        """
        largest, floors, takes_nan, not_masks = self.limits
        saved = {
            "version": CHECK_VERSION,
            "report": self.report and self.report.to_dict(),
            "limits": {name: None if math.isinf(one) else one for name, one in largest.items()},
            "floors": {**floors},
            "takes_nan": [*takes_nan],
            "not_masks": [*not_masks],
        }
        return json.dumps(saved)

    @classmethod
    def of(cls, model: OnnxModel) -> "CheckNotes":
        """Read the accuracy report and the inputs' limits from an EPContext model's metadata.

        The result is empty if another tool wrote the model. If that metadata is damaged or of a
        later version, the result is empty too, and has `is_unreadable` set.
        """
        try:
            if not (text := model.metadata(CHECK_KEY, MAX_OPS_TEXT)):
                return cls()
            if (saved := json.loads(text))["version"] == CHECK_VERSION:
                limits = InputLimits(
                    {k: math.inf if v is None else float(v) for k, v in saved["limits"].items()},
                    # Earlier files have none of these.
                    {k: Floors(*map(float, pair)) for k, pair in saved.get("floors", {}).items()},
                    [*saved.get("takes_nan", ())],
                    [*saved.get("not_masks", ())],
                )
                return cls(saved["report"] and report_from_dict(saved["report"]), limits)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
            pass
        return cls(is_unreadable=True)


class Binaries:
    """Collects the context binaries that an EPContext model embeds or names, each once.

    It is made from `wrapper`, the source of that model's file, and `label`, which names the model
    in errors. A binary that the model names is taken from `files`, an optional mapping by file
    name, and is otherwise looked for beside the model.

    As nodes are added, the attribute `found` lists every binary, and the attribute `files` maps the
    name of each one that is in a file of its own to its source.
    """

    def __init__(
        self, wrapper: Source, label: str, files: Mapping[str, Source] | None = None
    ) -> None:
        self.wrapper, self.label, self._given = wrapper, label, files
        self.files: dict[str, Source] = {}
        self.found: list[Source] = []

    def add(self, node: Node) -> int | None:
        """Add the context binary that an EPContext node embeds or names to the list `found`.

        Returns the binary's index in that list, which holds no binary twice. Returns None if the
        node has no binary, because its graph is in another node's.
        """
        attributes = node.attributes()
        payload = (
            attributes["ep_cache_context"].spans(4) if "ep_cache_context" in attributes else []
        )
        start, end = payload[-1] if payload else (0, 0)
        if start == end:
            return None
        if "embed_mode" not in attributes or attributes["embed_mode"].integer(3):
            binary = self.wrapper.part(start, end - start)
        else:
            name = attributes["ep_cache_context"].text(4)
            given = self._given and self._given.get(name)
            binary = self.files[name] = given or self.wrapper.beside(name, "context binary")
        for index, other in enumerate(self.found):
            if (other.path, other.start) == (binary.path, binary.start) and (
                other.data is binary.data
            ):
                return index
        self.found.append(binary)
        return len(self.found) - 1


class ContextNode(NamedTuple):
    """The attributes of an EPContext node, copied so that they outlive the mapped file.

    `name` is the node's name, and `partition` that of the QNN graph which it runs. `binary` is the
    index of its context binary among the model's, or None if its graph is in another node's binary.
    `inputs` and `outputs` have the ONNX names of its tensors.

    Two mappings lead from those names to QNN's. `renamed` has the pairs that the node itself lists.
    `aliases` gives the name of the model's input or output that a tensor stands for, which some
    binaries use instead. `spill_fill` is the size in bytes of the scratch buffer that the node asks
    for on the NPU, or 0.
    """

    name: str
    partition: str
    binary: int | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    renamed: Mapping[str, str]
    aliases: Mapping[str, str]
    spill_fill: int

    @classmethod
    def of(cls, node: Node, binaries: Binaries, aliases: Mapping[str, str]) -> "ContextNode":
        """Make a `ContextNode` from an EPContext `node`, and add its context binary to `binaries`.

        `aliases` maps an inner tensor of the ONNX model to the name of the model's input or output
        that it stands for. Some binaries know the node's tensors only by those names. It raises
        `ModelError` if the node was compiled for a provider other than QNN.
        """
        attributes = node.attributes()

        def text(name: str) -> str:
            return attributes[name].text(4, MAX_OPS_TEXT) if name in attributes else ""

        if (provider := text("source")) and "qnn" not in provider.lower():
            raise ModelError(
                f"{binaries.label} was compiled for {provider[:100]}, not for QNN. "
                "Load the original ONNX model."
            )
        pairs = (pair.split("=", 1) for pair in text("io_name_overrides").split(";") if "=" in pair)
        return cls(
            node.name,
            text("partition_name"),
            binaries.add(node),
            tuple(dict.fromkeys(filter(None, node.inputs))),
            tuple(filter(None, node.outputs)),
            dict(pairs),
            aliases,
            max(attributes["max_size"].integer(3), 0) if "max_size" in attributes else 0,
        )

    def find_graph(self, label: str, infos: Sequence[BinaryInfo]) -> tuple[int, GraphInfo]:
        """Find this EPContext node's QNN graph among `infos`, which describe the model's binaries.

        Returns the index of the binary and the graph. Models that share weights share a binary, and
        each names its own graph in it. The graph is looked for under the node's `partition` and
        then its `name`, in the node's own binary, or in all of them if it has none. If the node's
        own binary has just one graph, that is taken whatever its name. Otherwise a missing graph
        raises `ModelError`, in which `label` names the model.
        """
        places = range(len(infos)) if self.binary is None else [self.binary]
        graphs = [(index, graph) for index in places for graph in infos[index].graphs]
        for name in (self.partition, self.name):
            if found := [(index, graph) for index, graph in graphs if graph.name == name]:
                return found[0]
        if not infos:
            raise _has_no_binary(label)
        if len(graphs) != 1 or self.binary is None:
            raise ModelError(
                f'{label} needs graph "{self.partition or self.name}", and its context binary has '
                f"{quoted([graph.name for _, graph in graphs]) or 'none'}. "
                "Use the binary that was made with this model."
            )
        return graphs[0]

    def native_names(self, edges: Sequence[str], known: Collection[str]) -> list[str]:
        """Translate the ONNX names of this node's inputs or outputs, `edges`, to QNN's names.

        A name is kept unless the node lists another for it. `known` has the names that the QNN
        graph uses. If any translated name is not among them, each tensor that stands for an input
        or output of the whole model gets that one's name instead, as Qualcomm AI Hub's models need.
        Nothing is raised if the names are still unknown.
        """
        names = [self.renamed.get(edge, edge) for edge in edges]
        if all(name in known for name in names):
            return names
        return [self.aliases.get(name, name) for name in names]


class Wrapper(NamedTuple):
    """An EPContext model that is one QNN graph, with nothing left for the host to run.

    `label` names the model in errors, `binary` is its context binary, and `node` has the attributes
    of its EPContext node. `inputs` and `outputs` pair each of the model's with a link to the node's
    tensor that holds its data, or with None for an input that nothing reads.

    The rest is from metadata that aioqnn writes. `ops` maps each QNN node to its ONNX name and its
    op type, for profiles. `quantized_inputs` names the float inputs that the graph quantizes
    itself. `rows` is the verdict on whether a larger batch may be run a few rows at a time.
    """

    label: str
    binary: Source
    node: ContextNode
    inputs: Sequence[tuple[Value, Link | None]]
    outputs: Sequence[tuple[Value, Link | None]]
    ops: Ops
    quantized_inputs: Sequence[str]
    rows: Evidence

    def interface(self, info: BinaryInfo) -> GraphInterface:
        """Describe this model's QNN graph with the ONNX file's names, shapes and dtypes.

        `info` is QNN's description of the model's context binary. If that does not match the file,
        this raises `ModelError`.
        """
        _, graph = self.node.find_graph(self.label, [info])

        def native(
            pairs: Sequence[tuple[Value, Link | None]], tensors: Sequence[NativeTensor]
        ) -> list[tuple[Value, Link | None]]:
            edges = [link.native for _, link in pairs if link]
            names = iter(self.node.native_names(edges, {tensor.name for tensor in tensors}))
            return [(value, link and link._replace(native=next(names))) for value, link in pairs]

        inputs, outputs = native(self.inputs, graph.inputs), native(self.outputs, graph.outputs)
        found = onnx_interface(self.label, graph, inputs, outputs, self.ops)
        return found._replace(
            inputs=refusing_nan(found.inputs, self.quantized_inputs), rows=self.rows
        )


def contexts_in(model: OnnxModel) -> list[Node]:
    return [node for node in model.nodes if node.op_type == "EPContext"]


def read_wrapper(model: OnnxModel, binaries: Binaries) -> Wrapper | None:
    """Read an EPContext model that is one QNN graph, with nothing for the host to run.

    Returns None for any other ONNX `model`: one with several parts, one with nodes for the host,
    one with an output that the QNN graph does not compute, or a plain one with no EPContext node.
    In every case, the context binaries that it embeds or names are added to the collection
    `binaries`. It raises `ModelError` if there are EPContext nodes but no binary.
    """
    boundary = boundary_of(model)
    contexts = [ContextNode.of(node, binaries, boundary.aliases) for node in contexts_in(model)]
    if contexts and not binaries.found:
        raise _has_no_binary(binaries.label)
    if len(contexts) != 1 or len(boundary.nodes) != 1:
        return None
    [node] = contexts
    if any(link.native not in node.outputs for _, link in boundary.outputs):
        return None
    return Wrapper(
        binaries.label,
        binaries.found[0],
        node,
        boundary.inputs,
        boundary.outputs,
        _ops(model) or notes_in(model).ops.get(node.name, {}),
        quantized_inputs_in(model),
        rows_noted_in(model),
    )


def notes_in(model: OnnxModel) -> PartNotes:
    """Read aioqnn's notes on a model's parts, such as the nodes in each, from the file's metadata.

    They are empty for a file that another tool wrote.
    """
    return PartNotes.from_text(model.metadata(PARTS_KEY, MAX_OPS_TEXT))


def quantized_inputs_in(model: OnnxModel) -> list[str]:
    """The names of the float inputs that an EPContext model's context binary quantizes itself.

    They come from the metadata that aioqnn writes, so the list is empty for another tool's file.
    """
    return model.metadata(QUANTIZED_KEY, MAX_OPS_TEXT).splitlines()


def rows_noted_in(model: OnnxModel) -> Evidence:
    """Read from an EPContext model's metadata whether a larger batch may safely be split up.

    That means running a few of its rows at a time and joining the results, which is safe only if no
    row affects another. The verdict is "not known" for a file without that metadata.
    """
    return Evidence.from_text(model.metadata(ROWS_KEY, MAX_OPS_TEXT), _CAME_COMPILED)


def _has_no_binary(label: str) -> ModelError:
    return ModelError(
        f"{label} neither holds nor names a context binary: it relies on another model that "
        "was compiled with it. Load that model's context binary, which has both graphs."
    )


def _ops(model: OnnxModel) -> Ops:
    """Read the table that gives each QNN node's ONNX name and op type, from a model's metadata.

    It is empty if aioqnn did not write the model, or if the metadata is damaged.
    """
    try:
        saved = json.loads(model.metadata(OPS_KEY, MAX_OPS_TEXT))
        if saved["version"] == OPS_VERSION:
            return ops_from_json(saved["ops"], saved.get("details"))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass  # the model runs without them, under QNN's names
    return {}
