"""The few changes that an ONNX model may need before ONNX Runtime compiles it correctly."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...errors import UnsupportedError
from .._model.source import Source
from .dims import dimension_names
from .rewrites import Hazard
from .names import ADDED, name_nodes
from .reader import OnnxModel, Value

if TYPE_CHECKING:
    import onnx

#: Ends the name of a Cast that is added here.
ADDED_CAST = f"{ADDED}0"

_FLOAT, _UINT8, _INT32 = 1, 2, 6
_MOST_IN_A_SHAPE = 1024
_SHAPES_FLOW = 14  # the first opset in which a computed shape is followed through a Reshape


class Prepared(NamedTuple):
    """A model as the compiler gets it. Tensors that a rewrite leaves keep their names and values."""

    proto: "onnx.ModelProto"
    #: What the locations of its external weights start from.
    folder: Path
    #: The user's nodes that each rewrite replaced, by the rewrite's name.
    applied: dict[str, list[str]]
    hazards: Sequence[Hazard] = ()

    @property
    def outdates_release(self) -> bool:
        """Whether a cache entry from before the rewrites lacks one. It has the cast of bytes."""
        return bool(self.applied.keys() - {"bytes_to_float"})


def prepared(
    source: Source,
    model: OnnxModel,
    dims: Mapping[str, int],
    backend: str,
    *,
    rewrite: bool = True,
    stale: bool = False,
) -> Prepared:
    """The model with its dims fixed, its functions inlined and a name of its own for each node.

    With `stale`, the sizes that the file notes for all but its inputs are not believed.
    """
    try:
        import onnx.inliner

        from .rewrites.apply import apply_rewrites
        from .rewrites.remaining import remaining_hazards
        from .rewrites.table import HTP
        from .rewrites.tensors import Tensors
    except ImportError:
        raise UnsupportedError(
            f"{source.label} has to be compiled, which takes `pip install onnx` "
            "(aioqnn's qnn extra)."
        ) from None
    proto = onnx.ModelProto()
    with source.open() as view:
        proto.ParseFromString(view)
    _fix_inputs(proto.graph, model, dims)
    if stale:
        _forget_shapes(proto.graph)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    name_nodes(proto.graph)
    folder = _weights_folder(source, model)
    if backend != "htp":
        return Prepared(proto, folder, {})
    tensors = Tensors(proto, folder)
    applied = apply_rewrites(proto.graph, tensors, HTP if rewrite else {})
    tensors.note_in(proto.graph)
    return Prepared(proto, folder, applied, list(remaining_hazards(proto.graph, tensors)))


def _weights_folder(source: Source, model: OnnxModel) -> Path:
    path = source.path or Path()
    if all((path.parent / name).exists() for name in model.weight_files()):
        return path.parent
    return path.resolve().parent  # the model is a link, and its weights are beside its target


def reason_to_edit(model: OnnxModel) -> str | None:
    """Why `edited` is needed, if it is. Most models go to the compiler as they are."""
    nodes = *model.nodes, *model.function_nodes()
    casts = (node.attributes().get("to") for node in nodes if node.op_type == "Cast")
    cast_to = {attribute.integer(3) for attribute in casts if attribute}
    has_bytes = _UINT8 in cast_to or any(value.dtype == "uint8" for value in model.inputs)
    if has_bytes and (_FLOAT in cast_to or any(node.op_type == "CastLike" for node in nodes)):
        return "casts uint8 to float32"
    if any(None in (value.shape or ()) for value in model.inputs):
        return "has open dimensions with no name"
    return "lists weights as inputs" if model.has_default_inputs else None


def edited(data: bytes, why: str, model: OnnxModel, dims: Mapping[str, int], stale: bool) -> bytes:
    try:
        import onnx.inliner
    except ImportError:
        raise UnsupportedError(
            f"{why}, and must be edited to be compiled. "
            "That takes `pip install onnx` (aioqnn's onnx extra)."
        ) from None
    proto = onnx.load_model_from_string(data)
    _fix_inputs(proto.graph, model, dims)
    if stale:
        _forget_shapes(proto.graph)
    if proto.functions:  # or the casts in them would be missed
        proto = onnx.inliner.inline_local_functions(proto)
    _cast_bytes_through_int32(proto)
    return bytes(proto.SerializeToString())


def inferred_values(data: memoryview, model: OnnxModel, dims: Mapping[str, int]) -> list[Value]:
    """The inner tensors and outputs, with the shapes that ONNX can tell from these dims."""
    try:
        import onnx.version_converter

        proto = onnx.load_model_from_string(bytes(data))
        _fix_inputs(proto.graph, model, dims)
        _forget_shapes(proto.graph)
        for weight in proto.graph.initializer:
            if math.prod(weight.dims) > _MOST_IN_A_SHAPE:
                weight.ClearField("raw_data")  # or each step would copy it
        if any(not one.domain and one.version < _SHAPES_FLOW for one in proto.opset_import):
            with suppress(RuntimeError):
                proto = onnx.version_converter.convert_version(proto, _SHAPES_FLOW)
        typed = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        inferred = OnnxModel(memoryview(typed.SerializeToString()))
        return inferred.inner_values() + inferred.outputs
    except Exception:  # no onnx extra, or a model that the compiler will say more about
        return []


def _fix_inputs(graph: "onnx.GraphProto", model: OnnxModel, dims: Mapping[str, int]) -> None:
    """ONNX Runtime fixes dimensions by name only, and a weight that is an input is no constant."""
    real = {value.name: value for value in model.inputs}
    kept = [info for info in graph.input if info.name in real or not model.has_default_inputs]
    for info in kept:
        names = dimension_names(real[info.name]) if info.name in real else []
        for dim, key in zip(info.type.tensor_type.shape.dim, names, strict=False):
            if key:
                dim.dim_value = dims[key]
    del graph.input[:]
    graph.input.extend(kept)


def _forget_shapes(graph: "onnx.GraphProto") -> None:
    """A model whose inputs were opened up after export still notes the sizes it was traced at."""
    del graph.value_info[:]
    for info in graph.output:
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("value")


def _cast_bytes_through_int32(proto: "onnx.ModelProto") -> None:
    """Where the HTP computes in float16, it casts uint8 to float32 as if it were bool.

    QAIRT 2.47 and 2.51 both do, with no error, and an image comes out all ones.
    """
    from onnx import helper, shape_inference

    typed = shape_inference.infer_shapes(proto).graph
    values = (*typed.input, *typed.value_info, *typed.output)
    types = {info.name: info.type.tensor_type.elem_type for info in values}
    for index, node in reversed(list(enumerate(proto.graph.node))):
        if node.op_type not in ("Cast", "CastLike"):
            continue
        if (types.get(node.input[0]), types.get(node.output[0])) == (_UINT8, _FLOAT):
            wide, name = node.output[0] + ADDED_CAST, (node.name or node.output[0]) + ADDED_CAST
            added = helper.make_node("Cast", [node.input[0]], [wide], name=name, to=_INT32)
            node.input[0] = wide
            proto.graph.node.insert(index, added)
