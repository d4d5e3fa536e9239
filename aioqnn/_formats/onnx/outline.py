"""Summarizes a plain ONNX model for `aioqnn inspect`, without reading its weights."""

import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._model.source import Source
from ...tensor import TensorInfo
from .dims import dimension_names, suggested
from .reader import OnnxModel, Value, reading

#: The ops that mark each quantization scheme. A model is said to use the first one that matches.
_SCHEMES = {
    "dynamic": {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"},
    "QOperator": {"QLinearConv", "QLinearMatMul", "QGemm", "MatMulInteger", "ConvInteger"},
    "QDQ": {"QuantizeLinear"},
    "weights": {"DequantizeLinear", "MatMulNBits", "GatherBlockQuantized"},
}


class Outline(NamedTuple):
    """A summary of a plain ONNX model. `ModelInfo` describes the fields."""

    size: int  # with its external weights
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    dims: Mapping[str, int]
    ops: Mapping[str, int]
    quantization: str | None
    command: str


def outline_of(source: Source) -> Outline:
    with source.open() as view, reading(view, source.label) as model:
        size = source.size + sum(model.weight_files().values())
        ops, inputs, outputs = _op_counts(model), model.inputs, model.outputs
    dims = suggested(inputs)
    named = [value._replace(shape=_named(value)) for value in inputs]
    scheme = next((name for name, its in _SCHEMES.items() if not its.isdisjoint(ops)), None)
    words = ["aioqnn", "bench", source.label if source.path and not source.member else "MODEL"]
    words += (word for name, size in dims.items() for word in ("--dim", f"{name}={size}"))
    command = subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
    return Outline(size, _infos(named), _infos(outputs), dims, ops, scheme, command)


def _op_counts(model: OnnxModel) -> dict[str, int]:
    """Count the nodes of each op type, the commonest first.

    The nodes of a function count once, however often it is called.
    """
    nodes = *model.nodes, *model.function_nodes()
    return dict(Counter(node.op_type for node in nodes).most_common())


def _named(value: Value) -> tuple[int | str | None, ...]:
    """An input's shape, with each open dimension as ``dims`` calls it."""
    axes = zip(dimension_names(value), value.shape or (), strict=True)
    return tuple(name or size for name, size in axes)


def _infos(values: Sequence[Value]) -> dict[str, TensorInfo]:
    dtypes = (np.dtype(object) if value.dtype is None else value.dtype for value in values)
    return {
        value.name: TensorInfo(value.name, value.shape or (), dtype, dtype)
        for value, dtype in zip(values, dtypes, strict=True)
    }
