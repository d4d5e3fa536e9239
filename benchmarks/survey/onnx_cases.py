"""ONNX's node tests, from the installed package."""

import importlib
import pkgutil
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_tests

from .cases import Case, error, on_cpu

_ORDINARY = {
    *(TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
}
# The inputs that a real model would hold as initializers: shapes, axes, settings and weights.
_HELD = {
    (1,): "AffineGrid CenterCropPad CumProd CumSum Expand PRelu RMSNormalization Reshape Split "
    "Squeeze Tile TopK Trilu Unsqueeze Upsample ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare",
    (1, 2): "Clip Col2Im Conv ConvTranspose DFT DequantizeLinear Dropout Gemm GroupNormalization "
    "InstanceNormalization LayerNormalization OneHot QuantizeLinear",
    (1, 2, 3): "ConvInteger GRU MatMulInteger Pad RNN Resize STFT",
    (1, 2, 3, 4): "BatchNormalization Slice",
    (1, 2, 3, 7): "LSTM",
    (1, 2, 3, 4, 5, 6, 7, 8): "QLinearConv QLinearMatMul",
    (2,): "MaxUnpool",
}
_HELD_BY_OP = {op: places for places, ops in _HELD.items() for op in ops.split()}


def modules() -> list[str]:
    """The names of ONNX's modules of node tests, each of which has the tests of one op."""
    return [one.name for one in pkgutil.iter_modules(node_tests.__path__) if not one.ispkg]


def cases(names: Iterable[str]) -> Iterator[Case]:
    """Yield the node tests of these modules that have ordinary dtypes.

    The "expanded" tests, which replace an op by its definition in other ops, are left out.
    """
    with warnings.catch_warnings(action="ignore"):
        for name in names:  # `collect_testcases` would take 15 seconds, for all of them
            importlib.import_module(f"{node_tests.__name__}.{name}")
    for test in node_tests._NodeTestCases:
        values = (*test.model.graph.input, *test.model.graph.output)
        is_ordinary = all(one.type.tensor_type.elem_type in _ORDINARY for one in values)
        if is_ordinary and "_expanded" not in test.name:
            yield _case(test.name.removeprefix("test_"), test.model, *test.data_sets[0])


def _case(name: str, model: onnx.ModelProto, given: list, results: list) -> Case:
    graph = model.graph
    inputs, expected = _named(graph.input, given), _named(graph.output, results)
    for node in graph.node:
        for place, tensor in enumerate(node.input):
            if place in _HELD_BY_OP.get(node.op_type, ()) and tensor in inputs:
                graph.initializer.append(numpy_helper.from_array(inputs.pop(tensor), tensor))
                graph.input.remove(next(one for one in graph.input if one.name == tensor))
    model.ir_version = max(model.ir_version, 4)  # before which an initializer had to be an input
    data = model.SerializeToString()
    try:
        passes = error(on_cpu(data, inputs), expected) <= 0.01
    except Exception:  # its errors share no base class
        passes = False
    return Case(name, data, inputs, expected, passes)


def _named(values: Iterable[onnx.ValueInfoProto], arrays: list) -> dict:
    return {
        value.name: numpy_helper.to_array(one) if isinstance(one, TensorProto) else np.asarray(one)
        for value, one in zip(values, arrays, strict=False)
    }
