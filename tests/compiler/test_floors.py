"""How small a compiled model's inputs may be: found on the CPU, and then held to by its runner."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from aioqnn import InputError
from aioqnn._compiler.accuracy.floors import input_floors
from aioqnn._compiler.graph.model import ModelGraph
from aioqnn._execute.limits import LimitsRunner
from aioqnn._formats.onnx.epcontext import CheckNotes
from aioqnn._formats.onnx.reader import reading
from tests.core.test_arrays import port
from tests.core.test_many_limits import Inner

VALUES = np.linspace(-1, 1, 600, dtype="f4").reshape(2, 300)


def floors_of(body, names="x", host=(), output="float[2, 300] y", opset=18):
    inputs = ", ".join(f"float[2, 300] {name}" for name in names)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": {opset}]>
        g ({inputs}) => ({output}) <float bias = {{0.1}}, float gain = {{1000}}> {{ {body} }}""")
    for node in model.graph.node:
        node.name = node.output[0]
    held, reads = [node.name for node in model.graph.node], dict.fromkeys(names, True)
    return input_floors(ModelGraph(model), [dict.fromkeys(names, VALUES)], reads, host, held)


@pytest.mark.parametrize("body", ["y = Mul(x, x)", "a = Mul(x, x)  y = Mul(a, gain)"])
def test_a_square_has_a_floor_above_where_float16_loses_it(body):
    floor = floors_of(body)["x"].alone
    assert 6.1e-5 < floor**2 < 0.01


def test_a_model_of_an_early_opset_has_the_same_floor():
    body = "a = Mul(x, x)  y = Mul(a, gain)"
    assert floors_of(body, opset=7) == floors_of(body) != {}


def test_an_index_has_a_floor_too():
    body = "a = Mul(x, gain)  y = ArgMax<axis = 1>(a)"
    assert 6.1e-5 < floors_of(body, output="int64[2, 1] y")["x"].alone < 1e-3


def test_there_is_none_where_small_inputs_are_harmless():
    assert floors_of("a = Mul(x, x)  y = Add(a, bias)") == {}
    assert floors_of("a = Mul(x, x)  y = Sigmoid(a)") == {}
    assert floors_of("y = Mul(x, x)", host=["y"]) == {}


@pytest.mark.parametrize(
    ("op", "taken", "refused"),
    [
        ("Add", [(1, 1e-6), (1e-6, 1), (0, 0), (0, 1)], [(1e-6, 1e-6), (0, 1e-6)]),
        ("Mul", [(1, 0.01), (0, 0), (0, 1)], [(1, 1e-6), (1e-6, 1), (0.004, 0.004)]),
    ],
)
async def test_inputs_may_be_too_small_alone_or_only_together(op, taken, refused):
    ports = [
        port(name)._replace(floors=its) for name, its in floors_of(f"y = {op}(a, b)", "ab").items()
    ]
    runner = LimitsRunner(Inner(inputs={one.info.name: one.info for one in ports}), "model", ports)

    async def run(a, b):
        inputs = {"a": np.full((2, 3), a, "f4"), "b": np.full((2, 3), b, "f4")}
        return await runner.run(None, inputs, raw=False, out=None, level=0)

    for pair in taken:
        assert await run(*pair) == "ran"
    for pair in refused:
        with pytest.raises(InputError, match="too small"):
            await run(*pair)


def test_floors_that_version_1_stored_are_read():
    report = Path(__file__).with_name("accuracy-v1.json").read_text("utf-8")
    stored = '"version": 1, "limits": {"x": 128.0}, "floors": {"x": [0.25, 0.5]}'
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], []))
    model.metadata_props.add(key="aioqnn.check", value=f'{{{stored}, "report": {report}}}')
    with reading(memoryview(model.SerializeToString()), "model") as read:
        notes = CheckNotes.of(read)
    assert notes.limits == {"x": 128}
    assert (notes.floors["x"].alone, notes.floors["x"].together) == (0.25, 0.5)
