"""Marks the inputs of an already compiled model with the magnitudes that float16 allows them."""

from .._model.floats import FLOAT16_MAX
from .._model.interface import GraphInterface, InputLimits, Port
from .._model.model import Model
from .._model.parts import NpuPart, SplitModel
from .._qnn.discovery import BACKEND_IDS
from .._qnn.socs import architecture_of
from .._qnn.system import BinaryInfo

#: The HTP's first version that has floats. It computes all of them as float16.
_FIRST_WITH_FLOATS = 69


def limited(model: Model | SplitModel, measured: InputLimits) -> Model | SplitModel:
    """Return `model` with limits on the values of its inputs, which a call must then keep to.

    `measured` has the limits that were found when the model was compiled. Any other input that the
    NPU holds in float16 is limited to float16's largest value.
    """

    def with_limit(port: Port, is_in_float16: bool) -> Port:
        name = port.info.name
        port = port._replace(
            floors=measured.floors.get(name),
            takes_nan=name in measured.takes_nan,
            is_not_mask=name in measured.not_masks,
        )
        if name in measured.largest:
            return port._replace(limit=measured.largest[name])
        is_real = port.info.storage_dtype.kind == "f" and not port.refuses_nan
        return port._replace(limit=FLOAT16_MAX) if is_in_float16 and is_real else port

    if isinstance(model, SplitModel):
        edges = {
            port.info.name
            for part in model.parts
            if isinstance(part, NpuPart) and uses_float16(model.binaries[part.binary].info)
            for port in part.graph.inputs
        }
        inputs = (with_limit(port, port.native in edges) for port in model.inputs)
        return model._replace(inputs=tuple(inputs))

    def each(graph: GraphInterface, in_float16: bool) -> GraphInterface:
        inputs = (with_limit(port, in_float16 and port.native is not None) for port in graph.inputs)
        return graph._replace(inputs=tuple(inputs))

    return model._replace(graphs=tuple(each(one, uses_float16(model.info)) for one in model.graphs))


def uses_float16(info: BinaryInfo) -> bool:
    """Whether a context binary is for an NPU that has floats, which it computes as float16."""
    architecture = info.architecture or architecture_of(info.soc or 0)
    return info.backend_id == BACKEND_IDS["htp"] and (architecture or 0) >= _FIRST_WITH_FLOATS
