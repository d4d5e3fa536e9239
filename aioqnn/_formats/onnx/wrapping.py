"""Encodes a compiled model as an EPContext model, the ONNX file that ONNX Runtime can load too."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from ..._model.interface import InputLimits, Port
from ..._model.model import Model
from ..._model.parts import NpuPart, SplitModel
from ..._words import quoted
from ...errors import InputError
from ...profile._details import table_of
from . import writer
from .epcontext import CHECK_KEY, OPS_KEY, OPS_VERSION, QUANTIZED_KEY, ROWS_KEY, CheckNotes
from .reader import reading
from .weights import with_embedded_weights
from .wire import Message, field
from .writer import Pieces


def wrapper_of(model: Model | SplitModel, payloads: Sequence[str | Pieces]) -> Pieces:
    """Encode a compiled model as an EPContext ONNX file, in pieces of bytes to be written in turn.

    `payloads` has an item for each of the model's context binaries: its bytes in pieces, to embed
    it, or the name of the file that will hold it. The accuracy report and the inputs' limits go in
    the file's metadata. It raises `InputError` for a context binary of several independent graphs,
    which one ONNX file cannot stand for.
    """
    if isinstance(model, Model) and len(model.graphs) != 1:
        raise InputError(
            f"an ONNX file holds one graph, and {model.name} has "
            f"{quoted([graph.name for graph in model.graphs])}. Write a context binary instead."
        )
    graph = model if isinstance(model, SplitModel) else model.graphs[0]
    notes = {QUANTIZED_KEY: "\n".join(one.info.name for one in graph.inputs if one.refuses_nan)}
    if graph.rows:
        notes[ROWS_KEY] = graph.rows.to_text()
    limits = InputLimits(
        {one.info.name: one.limit for one in graph.inputs if one.limit is not None},
        {one.info.name: one.floors for one in graph.inputs if one.floors},
        [one.info.name for one in graph.inputs if one.takes_nan],
        [one.info.name for one in graph.inputs if one.is_not_mask],
    )
    notes[CHECK_KEY] = CheckNotes(model.accuracy, limits).to_text()
    if isinstance(model, SplitModel):
        return _rewrapped(model, payloads, notes)
    return _wrapped(model, payloads[0], notes)


def _rewrapped(
    model: SplitModel, payloads: Sequence[str | Pieces], notes: Mapping[str, str]
) -> Pieces:
    """Encode the EPContext file of a model of several parts again, for saving, as pieces of bytes.

    `payloads` has each context binary's bytes to embed, or its file's name. Each goes in the first
    node that needs it. `notes` are entries of metadata to add or replace. Any external weights of
    the host parts are copied into the result.
    """
    on_npu = (part for part in model.parts if isinstance(part, NpuPart))
    parts = {port.info.name: part for part in on_npu for port in part.graph.outputs}
    left, source = dict(enumerate(payloads)), model.wrapper

    def rewritten(node: Message) -> Pieces:
        if node.text(4) != "EPContext":
            return [node.whole()]
        part = parts[next(filter(None, node.texts(2)))]
        ours: dict[str, writer.Attribute] = {
            "embed_mode": int(not isinstance(payloads[part.binary], str)),
            "main_context": int(part.binary in left),
            "ep_cache_context": left.pop(part.binary, ""),
            "partition_name": part.graph.native_name,
        }
        kept: list[Pieces] = [[one.whole()] for one in node.messages(5) if one.text(1) not in ours]
        return [*node.without([5]), *writer.repeated(5, kept), *writer.attributes(ours)]

    with reading(memoryview(with_embedded_weights(source)), source.label) as read:
        whole, graph = read.message, read.graph
        nodes = writer.repeated(1, map(rewritten, graph.messages(1)))
        kept: list[Pieces] = [[e.whole()] for e in whole.messages(14) if e.text(1) not in notes]
        return [
            *whole.without([7, 14]),
            *field(7, *nodes, *graph.without([1])),
            *writer.repeated(14, kept),
            *writer.metadata(notes),
        ]


def _wrapped(model: Model, payload: str | Pieces, notes: Mapping[str, str]) -> Pieces:
    """Encode a compiled model of one graph as an EPContext ONNX file, in pieces of bytes.

    `payload` is the context binary's bytes to embed, or its file's name. `notes` are entries for
    the model's metadata.
    """
    graph = model.graphs[0]
    edges: dict[str, list[Pieces]] = {"QuantizeLinear": [], "DequantizeLinear": []}
    constants: list[Pieces] = []
    values, overrides = [], {}

    def connect(port: Port, op_type: str) -> str:
        """Return the name that the EPContext node uses for `port`, an input or output of the model.

        If the user's floats are quantized there, this adds a node of `op_type` between the two,
        which is QuantizeLinear for an input and DequantizeLinear for an output. The name is then
        that of the quantized tensor, and otherwise the port's own.
        """
        info, inner = port.info, port.info.name
        if (quantization := info.quantization) and info.dtype.kind == "f":
            inner = f"{info.name}/quantized"
            scale = np.array(quantization.scale, info.dtype)
            zero = np.array(quantization.zero_point, info.storage_dtype)
            names = [f"{info.name}/scale", f"{info.name}/zero_point"]
            constants.extend(map(writer.tensor, names, (scale, zero)))
            values.append(writer.value_info(inner, info.storage_dtype, info.shape))
            first, last = (info.name, inner) if op_type == "QuantizeLinear" else (inner, info.name)
            node = writer.node(op_type, [first, *names], [last])
            edges[op_type].append(node + writer.attributes({"axis": quantization.axis}))
        if inner != port.native:
            overrides[inner] = port.native
        return inner

    context = writer.node(
        "EPContext",
        [connect(port, "QuantizeLinear") for port in graph.inputs if port.native is not None],
        [connect(port, "DequantizeLinear") for port in graph.outputs],
        graph.native_name,
        "com.microsoft",
    )
    renamed = "".join(f"{ours}={its};" for ours, its in overrides.items())
    context += writer.attributes(
        {
            "embed_mode": int(not isinstance(payload, str)),
            "ep_cache_context": payload,
            "ep_sdk_version": model.info.build_id,
            "io_name_overrides": renamed or None,
            "main_context": 1,
            "partition_name": graph.native_name,
            "source": "QNNExecutionProvider",
        }
    )
    inputs, outputs = (
        [writer.value_info(port.info.name, port.info.dtype, port.info.shape) for port in ports]
        for ports in (graph.inputs, graph.outputs)
    )
    nodes = [*edges["QuantizeLinear"], context, *edges["DequantizeLinear"]]
    written = writer.graph(
        graph.name, nodes=nodes, constants=constants, inputs=inputs, outputs=outputs, inner=values
    )
    details = table_of(graph.ops).details.text
    ops = json.dumps({"version": OPS_VERSION, "ops": graph.ops, "details": details})
    wrapper = writer.model(written, 10, {"": 21, "com.microsoft": 1})
    return wrapper + writer.metadata({OPS_KEY: ops, **notes})
