"""Prepares an ONNX model for compiling: fixes its dims, names its nodes, and rewrites it."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import onnx.inliner
import onnx.version_converter

from .._formats.onnx.dims import dimension_names
from .._formats.onnx.names import GIVES
from .._formats.onnx.reader import OnnxModel, Value
from .._formats.onnx.weights import with_weights_in_place
from .._model.source import Source
from .graph.model import replace_items
from .graph.shapes import TensorFacts, forget_shapes
from .graph.weights import locate
from .partition.assign import forget_sizes_by_data
from .rewrites import Hazard
from .rewrites.apply import apply_rewrites
from .rewrites.hazards import remaining_hazards
from .rewrites.table import CPU, HTP

_MOST_IN_A_SHAPE = 1024
_LARGE_MODEL, _LARGE_WEIGHT = 16 << 20, 64 << 10  # bytes
_SHAPES_FLOW = 14  # the first opset in which a computed shape is followed through a Reshape


class Prepared(NamedTuple):
    """An ONNX model that is ready to compile, with its dimensions fixed and its rewrites applied.

    `proto` is the model, and `folder` holds its external weights. `applied` has the names of the
    user's nodes that each rewrite replaced, by the rewrite's name. `hazards` are those that remain.
    A tensor that kept its name has the same value as in the user's model.
    """

    proto: onnx.ModelProto
    folder: Path
    applied: dict[str, list[str]]
    hazards: Sequence[Hazard] = ()


def prepared(
    source: Source,
    model: OnnxModel,
    dims: Mapping[str, int],
    backend: str,
    *,
    rewrite: bool = True,
    stale: bool = False,
) -> Prepared:
    """Read an ONNX model and make it ready to compile for `backend`, such as "htp" or "cpu".

    `model` is the parsed view of the file `source`. Open dimensions are fixed to `dims`, functions
    are inlined, and every node of the top-level graph gets a unique name. The backend's rewrites
    are applied unless `rewrite` is False. Only "htp" and "cpu" have any. With `stale`, the shapes
    that the file declares are ignored, except those of its inputs. Returns the edited model with
    its weights' folder, the rewrites that were applied and, for the HTP, the hazards that remain.
    """
    proto, file = onnx.ModelProto(), _file_to_refer_to(source, model)
    with source.open() as view:
        proto.ParseFromString(
            with_weights_in_place(model, file.name, _LARGE_WEIGHT) if file else view
        )
    _fix_inputs(proto.graph, model, dims)
    if stale:
        forget_shapes(proto.graph)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    _name_nodes(proto.graph)
    _drop_absent_inputs(proto.graph)
    forget_sizes_by_data(proto)
    folder = file.parent if file else locate(proto, source)
    if backend == "cpu" and rewrite and any(node.op_type in CPU for node in proto.graph.node):
        return Prepared(proto, folder, apply_rewrites(proto.graph, TensorFacts(proto, folder), CPU))
    if backend != "htp":
        return Prepared(proto, folder, {})
    tensors = TensorFacts(proto, folder)
    applied = apply_rewrites(proto.graph, tensors, HTP if rewrite else {})
    tensors.declare_types_in(proto.graph)
    return Prepared(proto, folder, applied, list(remaining_hazards(proto.graph, tensors)))


def _file_to_refer_to(source: Source, model: OnnxModel) -> Path | None:
    """The path of a large model's own file, if its weights can be read from it as external data.

    `model` is the parsed view of `source`. Each compile and each session on the CPU would otherwise
    copy the weights several times. Returns None for a model that is under 16 MB, is in memory or in
    an archive, or has external weights already. It is also None for a file with hard links or an
    unusual name, in which ONNX refuses external data.
    """
    if source.size < _LARGE_MODEL or not source.path or source.member or model.weight_files():
        return None
    file = source.path.resolve()
    is_plain = re.fullmatch(r"[\w-]+(\.\w+)*", file.name) and str(file).isascii()
    found = file.stat()
    return file if is_plain and (found.st_nlink, found.st_size) == (1, source.size) else None


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Name each unnamed or duplicate node after its op and first output, as in ``Relu->y``.

    The first node with a given name keeps it. Nodes inside an If or a Loop are left alone.
    """
    taken, seen = {node.name for node in graph.node}, {""}
    for node in graph.node:
        if node.name in seen:
            name = f"{node.op_type}{GIVES}{next(filter(None, node.output), '')}"
            while name in taken:
                name += "_"
            node.name = name
            taken.add(name)
        seen.add(node.name)


def _drop_absent_inputs(graph: onnx.GraphProto) -> None:
    """Remove empty names from the end of each node's inputs, except inside an If or a Loop.

    An empty name is ONNX's way to leave an optional input out, but ONNX Runtime's QNN provider
    refuses a Conv whose bias is left out that way.
    """
    for node in graph.node:
        while node.input and not node.input[-1]:
            node.input.pop()


def inferred_values(data: memoryview, model: OnnxModel, dims: Mapping[str, int]) -> list[Value]:
    """Infer the types and shapes of a model's inner tensors and outputs.

    Its open dimensions are set to `dims`. `data` is the ONNX file's bytes, and `model` is the
    parsed view of them. The list is empty if ONNX's shape inference fails.
    """
    try:
        proto = onnx.load_model_from_string(bytes(data))
        _fix_inputs(proto.graph, model, dims)
        forget_shapes(proto.graph)
        for weight in proto.graph.initializer:
            if math.prod(weight.dims) > _MOST_IN_A_SHAPE:
                weight.ClearField("raw_data")  # otherwise each conversion would copy it
        if any(not one.domain and one.version < _SHAPES_FLOW for one in proto.opset_import):
            with suppress(RuntimeError):
                proto = onnx.version_converter.convert_version(proto, _SHAPES_FLOW)
        typed = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        inferred = OnnxModel(memoryview(typed.SerializeToString()))
        return inferred.inner_values() + inferred.outputs
    except Exception:  # a model that the compiler will say more about
        return []


def _fix_inputs(graph: onnx.GraphProto, model: OnnxModel, dims: Mapping[str, int]) -> None:
    """Fix each open axis of the inputs of `graph` to its length in `dims`.

    Inputs that have a default value are dropped. `model` is the parsed view of the same file, which
    supplies the dimensions' names. This is done here since ONNX Runtime can only fix axes that have
    names, and does not fold a weight that is also an input.
    """
    real = {value.name: value for value in model.inputs}
    kept = [info for info in graph.input if info.name in real or not model.has_default_inputs]
    for info in kept:
        names = dimension_names(real[info.name]) if info.name in real else []
        for dim, key in zip(info.type.tensor_type.shape.dim, names, strict=False):
            if key:
                dim.dim_value = dims[key]
    replace_items(graph.input, kept)
