"""How small a compiled model's inputs may be: found on the CPU, and then held to by its runner."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from aioqnn import InputError
from aioqnn._compiler.accuracy.floors import input_floors
from aioqnn._compiler.accuracy.limits import limits_of
from aioqnn._compiler.graph.model import ModelGraph
from aioqnn._execute.limits import LimitsRunner
from aioqnn._formats.onnx.epcontext import CheckNotes
from aioqnn._formats.onnx.reader import reading
from aioqnn._model.interface import Floors
from tests.core.test_arrays import port
from tests.core.test_many_limits import Inner

VALUES = np.linspace(-1, 1, 600, dtype="f4").reshape(2, 300)


def graph_of(body, names="x", output="float[2, 300] y", opset=18, dtype="float"):
    inputs = ", ".join(f"{dtype}[2, 300] {name}" for name in names)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": {opset}]>
        g ({inputs}) => ({output}) <float bias = {{0.1}}, float gain = {{1000}}> {{ {body} }}""")
    for node in model.graph.node:
        node.name = node.output[0]
    return ModelGraph(model), [node.name for node in model.graph.node]


def floors_of(body, names="x", host=(), **options):
    (graph, held), reads = graph_of(body, names, **options), dict.fromkeys(names, True)
    return input_floors(graph, [dict.fromkeys(names, VALUES)], reads, host, held)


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


async def test_an_input_that_takes_nan_is_judged_by_its_other_values():
    ports = [port("x")._replace(limit=10.0, floors=Floors(0.1, 0.1), takes_nan=True)]
    runner = LimitsRunner(Inner(inputs={"x": ports[0].info}), "model", ports)

    async def run(value):
        x = np.float32([[np.nan, value, 0]] * 2)
        return await runner.run(None, {"x": x}, raw=False, out=None, level=0)

    assert await run(1) == await run(0) == "ran"
    for value, message in ((11, "too large"), (0.01, "too small")):
        with pytest.raises(InputError, match=message):
            await run(value)


def test_floors_that_version_1_stored_are_read():
    report = Path(__file__).with_name("accuracy-v1.json").read_text("utf-8")
    stored = '"version": 1, "limits": {"x": 128.0}, "floors": {"x": [0.25, 0.5]}'
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], []))
    model.metadata_props.add(key="aioqnn.check", value=f'{{{stored}, "report": {report}}}')
    with reading(memoryview(model.SerializeToString()), "model") as read:
        notes = CheckNotes.of(read)
    assert notes.limits == ({"x": 128}, {"x": (0.25, 0.5)}, [], [])


def test_zeros_among_the_inputs_get_limits_too():
    graph, held = graph_of("a = Mul(h, h)  y = Add(a, x)", "xh")
    found = limits_of(graph, [{"x": VALUES, "h": VALUES * 0}], {"x": True, "h": True}, (), held)
    assert 100 < found.largest["h"] < 65504**0.5
    graph, held = graph_of("y = Mul(x, x)")
    assert limits_of(graph, [{"x": VALUES * 0}], {"x": True}, (), held).floors["x"].alone > 0.007


def test_a_scale_that_the_cpu_cannot_run_is_past_the_limit():
    graph, held = graph_of("i = Cast<to = 7>(at)  y = GatherElements<axis = 1>(x, i)", ["x", "at"])
    found = limits_of(graph, [{"x": VALUES, "at": VALUES}], {"x": True, "at": True}, (), held)
    assert 200 < found.largest["at"] < 301 and "x" not in found.largest


@pytest.mark.parametrize(
    ("dtype", "peak", "body", "on_host", "limit"),
    [
        ("int32", 10, "a = Cast<to = 1>(x)  y = Mul(a, gain)", "", 32.752),
        ("int16", 0, "b = Identity(x)  a = Cast<to = 1>(b)  y = Mul(a, a)", "", 32752**0.5),
        ("int32", 10, "a = Cast<to = 1>(x)  y = Mul(a, bias)", "", 65504),
        ("int16", 10, "a = Cast<to = 1>(x)  y = Mul(a, bias)", "", None),
        ("int64", 10, "a = Cast<to = 1>(x)  b = Sin(a)  y = Mul(b, gain)", "ab", None),
        ("int64", 1, "a = Cast<to = 1>(x)  y = Mul(a, gain)", "", None),
        ("int64", 10, "a = Cast<to = 1>(x)  y = GatherElements<axis = 1>(a, x)", "", None),
    ],
)
def test_integers_that_are_cast_to_floats_have_a_limit(dtype, peak, body, on_host, limit):
    graph, held = graph_of(body, dtype=dtype)
    found = limits_of(graph, [{"x": (VALUES * peak).astype(dtype)}], {}, [*on_host], held).largest
    assert found == ({"x": pytest.approx(limit, rel=0.16)} if limit else {})


def test_inputs_that_may_have_lost_their_answer_already_are_the_floor():
    graph, held = graph_of("a = Mul(x, x)  y = Mul(a, gain)")
    floors = input_floors(graph, [{"x": VALUES * 1e-4}], {"x": True}, (), held)
    assert floors["x"].alone == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("on_host", "takes_nan"),
    [("a = Cos(x)  b = Cos(a)", False), ("a = IsNaN(x)  b = Where(a, bias, x)", True)],
)
def test_nan_is_refused_only_if_the_host_passes_it_on(on_host, takes_nan):
    graph, held = graph_of(f"{on_host}  y = Mul(b, b)")
    found = limits_of(graph, [{"x": VALUES}], {"x": False}, ["a", "b"], held)
    assert ("x" in found.takes_nan) == takes_nan and "x" in found.largest


@pytest.mark.parametrize(
    ("body", "not_masks"),
    [
        ("y = Add(x, m)", "xm"),
        ("y = Max(x, m)", "xm"),
        ("a = Mul(x, x)  b = Add(a, m)  y = Softmax(b)", "x"),
        ("a = Mul(x, x)  b = Add(a, m)  y = LogSoftmax(b)", "xm"),
        ("a = Add(x, m)  b = Softmax(a)  y = Add(b, m)", "m"),
        ("a = Sub(x, m)  y = Softmax(a)", "m"),
        ("a = Mul(bias, m)  b = Div(x, gain)  c = Add(a, b)  y = Softmax(c)", "x"),
        ("n = Neg(bias)  a = Mul(m, n)  b = Add(a, x)  y = Softmax(b)", "m"),
        ("a = Less(x, bias)  b = Cast<to = 1>(a)  c = Mul(m, b)  y = Softmax(c)", ""),
        ("a = Add(x, m)  b = ReduceMax(a)  c = Sub(a, b)  y = Exp(c)", ""),
        ("a = Max(x, bias)  b = Clip(m, , bias)  y = Add(a, b)", "m"),
    ],
)
def test_an_input_is_a_mask_only_if_its_lowest_values_come_to_nothing(body, not_masks):
    graph, held = graph_of(body, "xm")
    found = limits_of(graph, [{"x": VALUES, "m": VALUES}], {"x": True, "m": True}, (), held)
    assert found.not_masks == [*not_masks]


def test_a_masks_values_are_allowed_if_they_were_given_or_only_the_host_sees_them():
    graph, held = graph_of("a = Tanh(m)  b = Sin(h)  y = Sum(x, a, b, g)", "xmhg")
    given = dict.fromkeys("xmh", VALUES) | {"g": np.where(VALUES < 0, np.float32(-1e9), VALUES)}
    reads = {"x": True, "m": True, "h": False, "g": True}
    assert limits_of(graph, [given], reads, ["b"], held).not_masks == ["x"]
