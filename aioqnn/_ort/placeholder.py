"""Builds a placeholder ONNX model, which has a compiled model's inputs and outputs but cannot run.

ONNX Runtime's CPU cannot load a compiled model. But `aioqnn.InferenceSession` needs one of ONNX
Runtime's own sessions underneath: to describe the model, to refuse wrong inputs in ONNX Runtime's
words, and for libraries that reach inside it. The field numbers are those of onnx.proto.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .._formats.onnx import writer
from .._formats.onnx.reader import reading
from .._formats.onnx.wire import field
from .._model.source import Source
from .._onnxruntime import import_onnxruntime
from ..errors import ModelError
from ..tensor import TensorInfo

_METADATA = (2, 3, 4, 6, 14)  # the producer and its version, the domain, the text and the entries


def placeholder_for(
    source: str | bytes, inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]
) -> bytes:
    """The bytes of an ONNX model with these `inputs` and `outputs`, which loads but fails if run.

    If `source`, the path or bytes of the compiled model, is an ONNX file, its metadata is copied.
    """
    nodes, constants = [], []
    for at, info in enumerate(outputs.values()):
        # Reshaping an empty tensor to one element fails. The Abs hides that from shape inference.
        empty, ones, shape = (f"placeholder {at} {part}" for part in ("empty", "ones", "shape"))
        constants.append(writer.tensor(empty, np.empty(0, info.dtype)))
        constants.append(writer.tensor(ones, np.ones(len(info.shape), np.int64)))
        nodes.append(writer.node("Abs", [ones], [shape]))
        nodes.append(writer.node("Reshape", [empty, shape], [info.name]))
    taken, given = (
        [writer.value_info(info.name, info.dtype, info.shape) for info in side.values()]
        for side in (inputs, outputs)
    )
    name, metadata = _metadata(source)
    graph = writer.graph(
        name, nodes=nodes, constants=constants, inputs=taken, outputs=given, inner=()
    )
    return b"".join([*field(1, 8), *field(8, *field(2, 14)), *field(7, *graph), metadata])


def unoptimized() -> Any:
    """Make `SessionOptions` for a session that will never be run: quiet, with no optimisation."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def _metadata(given: str | bytes) -> tuple[str, bytes]:
    """Read the graph's name and the metadata of the ONNX model `given` as a path or as bytes.

    The metadata is what `get_modelmeta` shows, as encoded protobuf fields of a ModelProto. A model
    that is not an ONNX file gives "main" and no fields.
    """
    # A folder, an archive or a bare binary has none.
    with suppress(ModelError), Source.of(given).open() as view, reading(view, "") as model:
        whole = model.message
        pieces = field(5, max(whole.integer(5), 0))
        for number in _METADATA:
            for start, end in whole.spans(number):
                pieces += field(number, bytes(view[start:end]))
        return model.graph.text(2) or "main", b"".join(pieces)
    return "main", b""
