"""`aioqnn.inspect`: describes a model without loading it."""

import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .._formats.binary import backend_name
from .._formats.onnx.dims import dimension_names, suggested
from .._formats.onnx.reader import Value, reading
from .._model.interface import Port
from .._model.model import Model, Stages
from .._model.parts import Part, SplitModel, binaries_of, parts_of
from .._model.source import ModelSource, Source
from .._qnn.discovery import find_system_library
from .._qnn.socs import soc_name
from .._subprocess.limit import in_turn
from .._tasks.workers import offload
from ..errors import ModelError
from ..tensor import TensorInfo
from .load import Found, Prepared, examine
from .locate import model_in

#: The ops that mark each quantization scheme. A model is said to use the first one that matches.
_SCHEMES = {
    "dynamic": {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"},
    "QOperator": {"QLinearConv", "QLinearMatMul", "QGemm", "MatMulInteger", "ConvInteger"},
    "QDQ": {"QuantizeLinear"},
    "weights": {"DequantizeLinear", "MatMulNBits", "GatherBlockQuantized"},
}


@dataclass(frozen=True)
class GraphInfo:
    """One graph of a `ModelInfo`: its name, its inputs and outputs, and the parts that it runs in.

    ``native_name`` is its name inside the context binary. That is empty for plain ONNX, and for a
    model of several parts. ``parts`` is empty for plain ONNX, which is not compiled yet.
    """

    name: str
    native_name: str
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class ModelInfo:
    """What `aioqnn.inspect` says of a model: its format, its graphs and what it was compiled for.

    ``graphs`` has each graph by name. ``size`` is that of its context binaries, in bytes.
    ``backend`` is the one that it is for, such as ``"htp"``. ``sdk`` is the version of Qualcomm's
    SDK that compiled it, and ``api_version`` that of QNN's API. ``soc`` (such as ``"SC8380XP"``)
    and ``architecture`` (the Hexagon version, such as 73) are ``None`` where the binary does not
    say.

    A plain ONNX model is not compiled for any backend yet, so the fields about the backend are
    empty, and ``size`` is that of its files. An open dimension appears in its shapes as a name.
    Four fields are filled only for plain ONNX: ``dims`` (a usual size for each open dimension),
    ``ops`` (the number of nodes of each type), ``quantization`` (the scheme, or ``None`` for a
    float model) and ``command`` (an ``aioqnn bench`` command line that would load it).
    """

    name: str
    format: Literal["context binary", "EPContext ONNX", "ONNX"]
    size: int
    backend: str
    sdk: str
    api_version: tuple[int, int, int]
    soc: str | None
    architecture: int | None
    graphs: Mapping[str, GraphInfo]
    dims: Mapping[str, int] = field(default_factory=dict)
    ops: Mapping[str, int] = field(default_factory=dict)
    quantization: str | None = None
    command: str | None = None


async def inspect(source: ModelSource) -> ModelInfo:
    """Describe a context binary or an ONNX model, compiled or not, without a device.

    ::

        info = await aioqnn.inspect("detector.bin")
        print(info.soc, list(info.graphs))

    `source` is anything that `Backend.load` takes, such as a path or bytes. A DLC file or a model
    library raises `ModelError`, since it has to be compiled first.
    """
    found, outcome = await offload(_examined, source)
    if isinstance(outcome, ModelInfo):
        return outcome
    return _described(found, await in_turn(outcome))


def _examined(given: ModelSource) -> tuple[Found, Prepared | ModelInfo]:
    source, _ = model_in(given, None, Stages())
    found = examine(source, None)
    found.check_finished(only_warn=True)
    if found.plain_onnx or not (found.compile_input or found.binaries):
        return found, plain_info(found.source)
    if found.compile_input:
        raise ModelError(
            f"{source.label} is not compiled yet (its format is {found.format}). Load it, or run "
            f"`aioqnn compile` on it and inspect the result."
        )
    return found, found.model(find_system_library(), None)


def plain_info(source: Source) -> ModelInfo:
    """Describe a plain ONNX model, without reading its weights. This blocks."""
    with source.open() as view, reading(view, source.label) as model:
        size = source.size + sum(model.weight_files().values())
        # The nodes of a function count once, however often it is called.
        ops = Counter(node.op_type for node in (*model.nodes, *model.function_nodes()))
        inputs, outputs = model.inputs, model.outputs
    dims = suggested(inputs)
    graph = GraphInfo(source.name, "", _infos([*map(_with_names, inputs)]), _infos(outputs))
    words = ["aioqnn", "bench", source.label if source.path and not source.member else "MODEL"]
    words += (word for name, size in dims.items() for word in ("--dim", f"{name}={size}"))
    return ModelInfo(
        name=source.name,
        format="ONNX",
        size=size,
        backend="",
        sdk="",
        api_version=(0, 0, 0),
        soc=None,
        architecture=None,
        graphs={source.name: graph},
        dims=dims,
        ops=dict(ops.most_common()),
        quantization=next((name for name, its in _SCHEMES.items() if its & ops.keys()), None),
        command=subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words),
    )


def _with_names(value: Value) -> Value:
    """Return the input `value` with each open axis under the name that ``dims=`` knows it by."""
    axes = zip(dimension_names(value), value.shape or (), strict=True)
    return value._replace(shape=tuple(name or size for name, size in axes))


def _infos(values: Sequence[Value]) -> dict[str, TensorInfo]:
    dtypes = (np.dtype(object) if value.dtype is None else value.dtype for value in values)
    return {
        value.name: TensorInfo(value.name, value.shape or (), dtype, dtype)
        for value, dtype in zip(values, dtypes, strict=True)
    }


def _described(found: Found, model: Model | SplitModel) -> ModelInfo:
    def by_name(ports: tuple[Port, ...]) -> dict[str, TensorInfo]:
        return {port.info.name: port.info for port in ports}

    binaries = binaries_of(model)
    info = binaries[0].info
    backend = backend_name(info.backend_id)
    graphs = {
        graph.name: GraphInfo(
            graph.name,
            "" if isinstance(graph, SplitModel) else graph.native_name,
            by_name(graph.inputs),
            by_name(graph.outputs),
            parts_of(graph, backend),
        )
        for graph in ([model] if isinstance(model, SplitModel) else model.graphs)
    }
    return ModelInfo(
        name=model.name,
        format="EPContext ONNX" if found.format == "ONNX" else "context binary",
        size=sum(one.binary.size for one in binaries),
        backend=backend,
        sdk=info.build_id,
        api_version=info.api_version,
        soc=soc_name(info.soc) if info.soc else None,
        architecture=info.architecture,
        graphs=graphs,
    )
