"""EPContext models: ONNX files that wrap a context binary."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._qnn.system import BinaryInfo
from ..._words import listed, quoted
from ...errors import ModelError
from ...tensor import Quantization
from .._model.interface import GraphInterface, Ops, refusing_nan
from .._model.source import Source
from .interface import Link, onnx_interface
from .reader import Node, OnnxModel, Value
from .wire import DamagedError

#: The metadata under which an exported model keeps its ops' names, as versioned JSON.
OPS_KEY, OPS_VERSION = "aioqnn.ops", 1
#: The metadata that names the float inputs which its binary quantizes, one to a line.
QUANTIZED_KEY = "aioqnn.quantized_inputs"
MAX_OPS_TEXT = 32 << 20

_DATA_SIZED = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_FOR_CPUS = {"ConvInteger", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulInteger"}


class Wrapper(NamedTuple):
    """All that an EPContext model says, free of the file's mapping."""

    label: str
    binary: Source
    graph: str
    inputs: Sequence[tuple[Value, Link | None]]
    outputs: Sequence[tuple[Value, Link | None]]
    ops: Ops
    quantized_inputs: Sequence[str]

    def interface(self, info: BinaryInfo) -> GraphInterface:
        # Models that share weights share a binary, and each names its own graph in it.
        graphs = [graph for graph in info.graphs if graph.name == self.graph] or info.graphs
        if len(graphs) != 1:
            raise ModelError(
                f'{self.label} needs graph "{self.graph}", and its context binary has '
                f"{quoted([graph.name for graph in graphs]) or 'none'}. "
                "Use the binary that was made with this model."
            )
        graph = onnx_interface(self.label, graphs[0], self.inputs, self.outputs, self.ops)
        return refusing_nan(graph, self.quantized_inputs)


def contexts_in(model: OnnxModel) -> list[Node]:
    return [node for node in model.nodes if node.op_type == "EPContext"]


def check_whole(label: str, parts: Sequence[str], cpu_nodes: Sequence[str]) -> None:
    """Refuse a model that is not one QNN graph."""
    if len(parts) == 1 and not cpu_nodes:
        return
    causes = []
    if cpu_nodes:
        causes.append(f"has nodes that would run on the CPU: {listed(cpu_nodes)}")
    if len(parts) > 1:
        causes.append(f"is split into {len(parts)} parts: {quoted(parts)}")
    remedy = (
        "Replace those nodes or move them out of the model, or run it with ONNX Runtime"
        if cpu_nodes
        else "Load each part's context binary if it is a file, or else compile the source model"
    )
    types = {node.partition(" ")[0] for node in cpu_nodes}
    if types & _FOR_CPUS:
        remedy = "It is quantized dynamically, for CPUs: take the model's float or QDQ variant"
    if roots := sorted(types & _DATA_SIZED):
        remedy = (
            f"The size of what {listed(roots)} gives depends on the data, and QNN needs fixed "
            f"shapes, so no node after it can run either. {remedy}"
        )
    raise ModelError(
        f"{label} {', and '.join(causes) or 'computes nothing'}. "
        f"aioqnn runs a model wholly on its backend, as one graph. {remedy}."
    )


def unwrap(model: OnnxModel, source: Source, label: str) -> Wrapper:
    contexts = contexts_in(model)
    taken = {name for node in contexts for name in node.inputs}
    given = {name for node in contexts for name in node.outputs}
    public_inputs = {value.name for value in model.inputs}
    public_outputs = {value.name for value in model.outputs}
    # A public tensor -> the EPContext node's tensor behind it, and the node between the two.
    feeds: dict[str, tuple[str, Node | None]] = {name: (name, None) for name in taken}
    results: dict[str, tuple[str, Node | None]] = {name: (name, None) for name in given}
    others = []
    for node in model.nodes:
        first, out = "".join(node.inputs[:1]), "".join(node.outputs[:1])
        entering = first in public_inputs and first not in feeds and out in taken
        leaving = first in given and first not in public_outputs and out in public_outputs
        if node.op_type == "QuantizeLinear" and entering:
            feeds[first] = out, node
        elif node.op_type == "DequantizeLinear" and leaving:
            results[out] = first, node
        elif node.op_type not in ("EPContext", "Constant"):
            others.append(str(node))
    for node in contexts:
        _check_provider(node, label)
    check_whole(label, [node.name for node in contexts], others)

    attributes = contexts[0].attributes()

    def text(name: str) -> str:
        return attributes[name].text(4) if name in attributes else ""

    renamed = dict(
        pair.split("=", 1) for pair in text("io_name_overrides").split(";") if "=" in pair
    )

    def link(value: Value, ends: dict[str, tuple[str, Node | None]]) -> tuple[Value, Link | None]:
        if value.name not in ends:
            return value, None
        name, edge = ends[value.name]
        quantization = _quantization(model, edge, value, label) if edge else None
        return value, Link(renamed.get(name, name), quantization)

    payload = attributes["ep_cache_context"].spans(4) if "ep_cache_context" in attributes else []
    start, end = payload[-1] if payload else (0, 0)
    if start == end:
        raise ModelError(
            f"{label} neither holds nor names a context binary: it relies on another model that "
            "was compiled with it. Load that model's context binary, which has both graphs."
        )
    if "embed_mode" not in attributes or attributes["embed_mode"].integer(3):
        binary = source.part(start, end - start)
    else:
        binary = source.beside(text("ep_cache_context"), "context binary")
    inputs = [link(value, feeds) for value in model.inputs]
    outputs = [link(value, results) for value in model.outputs]
    quantized = model.metadata(QUANTIZED_KEY, MAX_OPS_TEXT).splitlines()
    return Wrapper(label, binary, text("partition_name"), inputs, outputs, _ops(model), quantized)


def _check_provider(node: Node, label: str) -> None:
    attribute = node.attributes().get("source")
    provider = attribute.text(4) if attribute else ""
    if provider and "qnn" not in provider.lower():
        raise ModelError(
            f"{label} was compiled for {provider}, not for QNN. Load the original ONNX model."
        )


def _quantization(model: OnnxModel, node: Node, value: Value, label: str) -> Quantization:
    _, scale_name, zero_name, *_ = *node.inputs, "", ""
    scale = model.constant(scale_name)
    zero = model.constant(zero_name) if zero_name else np.zeros((), np.uint8)
    if scale is None or zero is None or scale.ndim > 1:
        raise ModelError(
            f"{node} of {label} does not have a constant scale and zero point, for the tensor or "
            "along one axis. Load the model's context binary instead."
        )
    usable = scale.dtype.kind == "f" and np.all(np.isfinite(scale) & (scale > 0))
    if not usable or zero.dtype.kind not in "iu" or zero.size not in (1, scale.size):
        raise DamagedError(f"{node} has no valid scale and zero point")
    if scale.size == 1:
        return Quantization(scale.item(), zero.item())
    attribute, shape = node.attributes().get("axis"), value.shape or ()
    axis = attribute.integer(3) if attribute else 1
    if not -len(shape) <= axis < len(shape) or shape[axis] != scale.size:
        raise DamagedError(f"the scales of {node} do not match its axis")
    zeros = np.broadcast_to(zero.ravel(), scale.shape)
    return Quantization(tuple(scale.tolist()), tuple(zeros.tolist()), axis % len(shape))


def _ops(model: OnnxModel) -> Ops:
    try:
        saved = json.loads(model.metadata(OPS_KEY, MAX_OPS_TEXT))
        if saved["version"] == OPS_VERSION:
            pairs = saved["ops"].items()
            return {key: (str(name), str(kind) if kind else None) for key, (name, kind) in pairs}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass  # the model runs without them, under QNN's names
    return {}
