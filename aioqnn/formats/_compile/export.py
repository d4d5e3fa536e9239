"""Writes a compiled model to a file of the user's."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..._atomic import replacing
from ..._tasks.workers import check_wanted, offload
from ..._words import quoted
from ...errors import InputError, ModelError, UnsupportedError
from .._model.interface import Port
from .._model.model import Model

if TYPE_CHECKING:
    import onnx

# Beyond this the binary goes beside the model: protobuf ends at 2 GB, and copies all that it holds.
_MOST_EMBEDDED = 1 << 30


async def export(
    model: Model,
    path: str | os.PathLike[str],
    *,
    format: Literal["binary", "onnx"],
    embed: bool | None = None,
) -> tuple[Path, ...]:
    """Write the bare context binary, or an EPContext model, and give the files written.

    An EPContext model keeps the interface and the ops' names. Unless ``embed`` says otherwise,
    it holds a binary of up to 1 GB, and has a larger one beside it as ``<stem>_qnn.bin``.
    """
    return await offload(_export, model, Path(path), format, embed)


def _export(model: Model, path: Path, format: str, embed: bool | None) -> tuple[Path, ...]:
    beside = path.with_name(f"{path.stem}_qnn.bin") if path.name else path
    if embed is None or model.binary.size >= 2 * _MOST_EMBEDDED - (64 << 20):
        embed = model.binary.size <= _MOST_EMBEDDED
    files: dict[Path, Any] = {path: model.binary.chunks()}
    if format == "onnx":
        files = {} if embed else {beside: model.binary.chunks()}
        files[path] = [_wrap(model, None if embed else beside.name).SerializeToString()]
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


def _wrap(model: Model, binary_name: str | None) -> "onnx.ModelProto":
    import json

    try:
        from onnx import helper, numpy_helper
    except ImportError:
        raise UnsupportedError(
            "writing an ONNX file takes `pip install onnx` (aioqnn's onnx extra)."
        ) from None
    from .._onnx.epcontext import OPS_KEY, OPS_VERSION, QUANTIZED_KEY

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
        embed_mode=int(binary_name is None),
        ep_cache_context=binary_name or b"".join(model.binary.chunks()),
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
    ops = json.dumps({"version": OPS_VERSION, "ops": graph.ops})
    quantized = "\n".join(port.info.name for port in graph.inputs if port.refuses_nan)
    helper.set_model_props(wrapper, {OPS_KEY: ops, QUANTIZED_KEY: quantized})
    return wrapper
