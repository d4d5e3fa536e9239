"""Writes a compiled model to a file of the user's."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._atomic import replacing
from .._model.interface import Port
from .._model.model import Model
from .._model.parts import NpuPart, SplitModel, binaries_of
from .._tasks.workers import check_wanted, offload
from .._words import quoted
from ..errors import InputError, ModelError, UnsupportedError
from ..profile._details import table_of

if TYPE_CHECKING:
    import onnx

# Beyond this the binary goes beside the model: protobuf ends at 2 GB, and copies all that it holds.
_MOST_EMBEDDED = 1 << 30


async def export(
    model: Model | SplitModel,
    path: str | os.PathLike[str],
    *,
    format: Literal["binary", "onnx"],
    embed: bool | None = None,
) -> tuple[Path, ...]:
    """Write the bare context binary, or an EPContext model, and give the files written.

    An EPContext model keeps the interface and the ops' names. Unless ``embed`` says otherwise,
    it holds a binary of up to 1 GB, and has a larger one beside it as ``<stem>_qnn.bin``. Those of
    further parts are ``<stem>_qnn_2.bin`` and so on.
    """
    return await offload(_export, model, Path(path), format, embed)


def _export(
    model: Model | SplitModel, path: Path, format: str, embed: bool | None
) -> tuple[Path, ...]:
    if isinstance(model, SplitModel) and format == "binary":
        raise InputError(
            f"{model.name} has several parts, or parts for the CPU, which a bare context binary "
            "cannot hold. Write an EPContext model: end the name in .onnx."
        )
    files: dict[Path, Iterable[Any]] = {}
    if isinstance(model, Model) and format == "binary":
        files[path] = model.binary.chunks()
    else:
        binaries = [one.binary for one in binaries_of(model)]
        size = sum(binary.size for binary in binaries)
        if embed is None or size >= 2 * _MOST_EMBEDDED - (64 << 20):
            embed = size <= _MOST_EMBEDDED
        payloads: list[str | bytes] = []
        for number, binary in enumerate(binaries, 1):
            if embed:
                payloads.append(b"".join(binary.chunks()))
            else:
                payloads.append(name := f"{path.stem}_qnn{f'_{number}' if number > 1 else ''}.bin")
                files[path.parent / name] = binary.chunks()
        files[path] = [_wrapper(model, payloads).SerializeToString()]
    for target in filter(os.path.exists, files):
        if any(origin.exists() and origin.samefile(target) for origin in model.origins):
            raise InputError(f"{target} is part of the model itself. Write to another name.")
    for target, chunks in files.items():
        try:
            with replacing(target) as file:
                for chunk in chunks:
                    check_wanted()
                    file.write(chunk)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{target} cannot be written: {getattr(error, 'strerror', error)}. "
                "Name a file in a folder that exists, is writable and has room."
            ) from None
    return tuple(reversed(files))


def _wrapper(model: Model | SplitModel, payloads: Sequence[str | bytes]) -> "onnx.ModelProto":
    """Each payload is a binary, or the name of its file."""
    try:
        import onnx
    except ImportError:
        raise UnsupportedError(
            "writing an ONNX file takes `pip install onnx` (aioqnn's onnx extra)."
        ) from None
    from .._formats.onnx.epcontext import QUANTIZED_KEY, ROWS_KEY

    if isinstance(model, SplitModel):
        proto, inputs, rows = _rewrap(model, payloads), model.inputs, model.rows
    else:
        proto, inputs = _wrap(model, payloads[0]), model.graphs[0].inputs
        rows = model.graphs[0].rows
    quantized = "\n".join(port.info.name for port in inputs if port.refuses_nan)
    known = {entry.key: entry.value for entry in proto.metadata_props}
    if rows:
        known[ROWS_KEY] = rows.to_text()
    onnx.helper.set_model_props(proto, known | {QUANTIZED_KEY: quantized})
    return proto


def _rewrap(model: SplitModel, payloads: Sequence[str | bytes]) -> "onnx.ModelProto":
    """The model's own wrapper, with each binary at the first node that needs it."""
    import onnx

    from .._compiler.graph.weights import embed_all

    proto = onnx.load_model_from_string(b"".join(model.wrapper.chunks()))
    if model.wrapper.path:
        embed_all(proto, model.wrapper)
    on_npu = (part for part in model.parts if isinstance(part, NpuPart))
    parts = {port.info.name: part for part in on_npu for port in part.graph.outputs}
    left = dict(enumerate(payloads))
    for node in (node for node in proto.graph.node if node.op_type == "EPContext"):
        part = parts[next(filter(None, node.output))]
        payload = left.pop(part.binary, "")
        ours = {
            "embed_mode": int(isinstance(payloads[part.binary], bytes)),
            "ep_cache_context": payload,
            "main_context": int(bool(payload)),
            "partition_name": part.graph.native_name,
        }
        kept = [attribute for attribute in node.attribute if attribute.name not in ours]
        del node.attribute[:]
        node.attribute.extend([*kept, *(onnx.helper.make_attribute(*one) for one in ours.items())])
    return proto


def _wrap(model: Model, payload: str | bytes) -> "onnx.ModelProto":
    from onnx import helper, numpy_helper

    from .._formats.onnx.epcontext import OPS_KEY, OPS_VERSION

    if len(model.graphs) != 1:
        raise InputError(
            f"an ONNX file holds one graph, and {model.name} has "
            f"{quoted([graph.name for graph in model.graphs])}. Write a context binary instead."
        )
    graph = model.graphs[0]
    edges: dict[str, list[onnx.NodeProto]] = {"QuantizeLinear": [], "DequantizeLinear": []}
    constants: list[onnx.TensorProto] = []
    values, overrides = [], {}

    def declare(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> "onnx.ValueInfoProto":
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    def connect(port: Port, op_type: str) -> str:
        """The EPContext node's tensor for a port, behind a Quantize or Dequantize if need be."""
        info, inner = port.info, port.info.name
        if (quantization := info.quantization) and info.dtype.kind == "f":
            inner = f"{info.name}/quantized"
            scale = np.array(quantization.scale, info.dtype)
            zero = np.array(quantization.zero_point, info.storage_dtype)
            names = [f"{info.name}/scale", f"{info.name}/zero_point"]
            constants.extend(map(numpy_helper.from_array, (scale, zero), names))
            values.append(declare(inner, info.storage_dtype, info.shape))
            first, last = (info.name, inner) if op_type == "QuantizeLinear" else (inner, info.name)
            node = helper.make_node(op_type, [first, *names], [last], axis=quantization.axis)
            edges[op_type].append(node)
        if inner != port.native:
            overrides[inner] = port.native
        return inner

    context = helper.make_node(
        "EPContext",
        [connect(port, "QuantizeLinear") for port in graph.inputs if port.native is not None],
        [connect(port, "DequantizeLinear") for port in graph.outputs],
        name=graph.native_name,
        domain="com.microsoft",
        embed_mode=int(isinstance(payload, bytes)),
        ep_cache_context=payload,
        ep_sdk_version=model.info.build_id,
        io_name_overrides="".join(f"{ours}={its};" for ours, its in overrides.items()) or None,
        main_context=1,
        partition_name=graph.native_name,
        source="QNNExecutionProvider",
    )
    inputs, outputs = (
        [declare(port.info.name, port.info.dtype, port.info.shape) for port in ports]
        for ports in (graph.inputs, graph.outputs)
    )
    nodes = [*edges["QuantizeLinear"], context, *edges["DequantizeLinear"]]
    wrapper = helper.make_model(
        helper.make_graph(nodes, graph.name, inputs, outputs, constants, value_info=values),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
        producer_name="aioqnn",
    )
    details = table_of(graph.ops).details.text
    ops = json.dumps({"version": OPS_VERSION, "ops": graph.ops, "details": details})
    helper.set_model_props(wrapper, {OPS_KEY: ops})
    return wrapper
