"""A model with custom ops stays on the session that has them, and nothing tries to compile it."""

import logging

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from aioqnn._ort.custom_ops import refuse_custom_ops
from aioqnn._ort.router import CPU, Router
from tests.support import models
from tests.support.models import node


def with_domain(model, functions=()):
    """The model, with its Relu in a domain that ONNX Runtime does not know."""
    proto = onnx.load(model.path)
    proto.graph.node[0].domain = "org.example"
    proto.opset_import.append(helper.make_opsetid("org.example", 1))
    proto.functions.extend(functions)
    return proto.SerializeToString()


def relu(path):
    tensor = np.float32, ("rows", 4)
    return models.build(path, [node("Relu", "x", "y")], {"x": tensor}, {"y": tensor})


def test_custom_ops_run_on_the_cpu_with_one_log_line(tmp_path, caplog):
    model = relu(tmp_path / "relu.onnx")
    native = onnxruntime.InferenceSession(model.path, providers=CPU)  # as if it had the op
    router = Router(native, with_domain(model), {})
    router.start(shared=False, is_small=False, has_options=True)
    for rows in 1, 2:
        x = np.tile(np.float32([-1, 0, 1, 2]), (rows, 1))
        np.testing.assert_array_equal(router.run(None, {"x": x}, None, native.run), [x.clip(0)])
    (line,) = (one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING)
    assert "custom ops" in line
    assert "org.example:Relu" in line
    assert [part.backend for part in router.parts] == ["onnxruntime"]


def test_the_files_own_functions_are_not_custom_ops(tmp_path):
    body, opsets = [node("Abs", "a", "b")], [helper.make_opsetid("", 21)]
    function = helper.make_function("org.example", "Relu", ["a"], ["b"], body, opsets)
    assert refuse_custom_ops(with_domain(relu(tmp_path / "relu.onnx"), [function])) is None
