"""Each mistake that QNN would take in silence is refused, and leaves the context able to save."""

import asyncio

import numpy as np
import pytest

import aioqnn
from aioqnn import GraphError, Quantization, UnsupportedError
from tests.support import graphs

F32 = np.float32


@pytest.fixture
async def builder(context):
    """A builder with input x, output y, tensor t and constant c. Its context must still save."""
    await graphs.add(context, "first")
    builder = context.builder("g")
    builder.input("in", (4,), F32)
    builder.output("out", (4,), F32)
    builder.tensor("t", (4,), F32)
    builder.constant("c", [1.0, 2.0, 3.0, 4.0])
    yield builder
    saved = await aioqnn.inspect(await context.to_bytes())
    assert set(saved.graphs) == set(context.graphs)


def quantized(builder, *arguments, dtype=np.uint8):
    builder.tensor("q", (2, 3), dtype, quantization=Quantization(*arguments))


MISTAKES = {
    'already has a tensor "t"': lambda b: b.output("t", (4,), F32),
    'tensor "x" is taken by a tensor of graph "first"': lambda b: b.tensor("x", (4,), F32),
    "cannot name a tensor": lambda b: b.input("a\0b", (4,), F32),
    "'' cannot name a node": lambda b: b.node("Relu", "in", "t", name=""),
    "whole number from 1": lambda b: b.input("a", (4, 0), F32),
    r"shape \(2.5,\)": lambda b: b.input("a", (2.5,), F32),
    "limit is 4 GiB": lambda b: b.input("a", (2**15, 2**15), F32),
    "type that QNN has.*not complex64": lambda b: b.input("a", (4,), np.complex64),
    "type that QNN has.*not None": lambda b: b.input("a", (4,), None),
    "not an array of numbers": lambda b: b.constant("a", [[1.0], [1.0, 2.0]]),
    r"shape \(0,\)": lambda b: b.constant("a", []),
    "too large for float32": lambda b: b.constant("a", [1e40]),
    "does not fit int32": lambda b: b.constant("a", [2**40]),
    "stores integer codes.*not float32": lambda b: quantized(b, 0.1, 0, dtype=F32),
    "scale 0.0": lambda b: quantized(b, 0.0, 0),
    "scale nan": lambda b: quantized(b, float("nan"), 0),
    "zero point 256.*from 0 to 255": lambda b: quantized(b, 0.1, 256),
    "2 scales.*needs 3 of each, for axis 1": lambda b: quantized(b, [0.1, 0.2], 0, 1),
    "one of each, or an axis": lambda b: quantized(b, [0.1, 0.2], 0),
    "no axis 2": lambda b: quantized(b, [0.1, 0.2], 0, 2),
    r'"n" \(Relu\) reads tensor "t", which no node has written': lambda b: b.node(
        "Relu", "t", "out", name="n"
    ),
    'reads tensor "out"': lambda b: b.node("Relu", "out", "out"),
    'writes tensor "in", which is an input': lambda b: b.node("Relu", "c", "in"),
    'writes tensor "c", which is a constant': lambda b: b.node("Relu", "in", "c"),
    'writes tensor "t", which .* already writes': lambda b: b.node("Split", "in", ["t", "t"]),
    "has no outputs": lambda b: b.node("Relu", "in", []),
    'tensor "inn".*Did you mean "in"': lambda b: b.node("Relu", "inn", "t"),
    'tensor "x", which belongs to graph "first"': lambda b: b.node("Relu", "x", "t"),
    r"not float64.*constant\(\)": lambda b: b.node("Relu", np.ones(4), "t"),
    r'"n" \(Rellu\).*Did you mean "Relu"': lambda b: b.node("Rellu", "in", "t", name="n"),
    'Did you mean "Softmax"': lambda b: b.node("SOFTMAX", "in", "t"),
    'Did you mean "ElementWiseAdd"': lambda b: b.node("Add", ["in", "c"], "t"),
    'Did you mean "ElementWiseMultiply"': lambda b: b.node("Mul", ["in", "c"], "t"),
    'Did you mean "PoolMax2d"': lambda b: b.node("MaxPool", "in", "t"),
    'parameter "axis" of .* must be a number': lambda b: b.node(
        "Softmax", "in", "t", params={"axis": None}
    ),
    r"\(3,\), which does not broadcast": lambda b: b.node(
        "Prelu", ["in", b.constant("slopes", [0.1, 0.2, 0.3])], "t"
    ),
    "needs a dict": lambda b: b.node("Softmax", "in", "t", params=[0]),
}


async def test_a_refused_call_changes_nothing(builder):
    for message, mistake in MISTAKES.items():
        with pytest.raises(GraphError, match=message):
            mistake(builder)
    builder.node("ElementWiseAdd", ["in", "c"], "t")
    builder.node("Relu", "t", "out")
    outputs = await (await builder.finalize()).execute(F32([-5, -1, 0, 1]))
    np.testing.assert_allclose(outputs["out"], [0, 1, 3, 5], atol=1e-3)


async def test_one_writer_and_one_name(builder):
    builder.node("Relu", "in", "out", name="a")
    with pytest.raises(GraphError, match=r'"b" \(Tanh\) writes .*"a" \(Relu\) already writes'):
        builder.node("Tanh", "in", "out", name="b")
    with pytest.raises(GraphError, match=r'"a" \(Tanh\) has the name of node "a" \(Relu\)'):
        builder.node("Tanh", "in", "t", name="a")


@pytest.mark.parametrize("size", [None, -1, "batch"])
async def test_dynamic_dimensions_are_refused(builder, size):
    with pytest.raises(UnsupportedError, match='"a" has a dynamic dimension'):
        builder.input("a", (size, 4), F32)


async def test_an_unfinished_graph_can_be_finished(builder):
    with pytest.raises(GraphError, match='reads its input "in"'):
        await builder.finalize()
    builder.node("Relu", "in", "t")
    with pytest.raises(GraphError, match='writes its output "out"'):
        await builder.finalize()
    builder.node("Tanh", "t", "out")
    assert list((await builder.finalize()).outputs) == ["out"]


async def test_a_graph_needs_inputs_and_outputs(context, builder):
    with pytest.raises(GraphError, match="has no outputs"):
        await context.builder("empty").finalize()
    other = context.builder("fixed")
    other.node("Relu", other.constant("a", [1.0]), other.output("b", 1, F32))
    with pytest.raises(GraphError, match="has no inputs"):
        await other.finalize()


async def test_the_backend_judges_each_node(context, builder):
    builder.constant("three", np.ones(3, F32))
    builder.node("Relu", "in", "t")
    builder.node("ElementWiseAdd", ["t", "three"], "out", name="sum")
    with pytest.raises(GraphError, match=r'node "sum" \(ElementWiseAdd\)') as caught:
        await builder.finalize()
    assert caught.value.code == 3110
    assert '"three" float32 (3,)' in str(caught.value)
    assert "cannot be broadcast" in str(caught.value)
    # The names were never taken, so the graph can be composed again.
    again = context.builder("g")
    again.node("Relu", again.input("in", 4, F32), again.output("out", 4, F32))
    assert (await again.finalize()) is context.graph("g")


async def test_a_parameter_of_the_wrong_type_is_shown(builder):
    builder.node("ReluMinMax", "in", "out", params={"min_value": 0, "max_value": 6.0})
    with pytest.raises(GraphError, match=r"min_value=uint32\(0\), max_value=float32\(6.0\)"):
        await builder.finalize()


async def test_a_package_that_was_not_registered(builder):
    builder.node("Snake", "in", "out", package="example")
    with pytest.raises(GraphError, match=r'no op "Snake" in package "example".*op_packages='):
        await builder.finalize()


async def test_no_change_after_finalize(context, builder):
    builder.node("Relu", "in", "out")
    await builder.finalize()
    for change in (lambda: builder.tensor("u", 4, F32), lambda: builder.node("Relu", "in", "t")):
        with pytest.raises(GraphError, match='graph "g" is finalized'):
            change()
    with pytest.raises(GraphError, match='graph "g" is finalized'):
        await builder.finalize()
    with pytest.raises(GraphError, match='already has a graph "g"'):
        context.builder("g")


async def test_two_builders_cannot_both_take_a_name(context, builder):
    builder.node("Relu", "in", "out")
    rival = context.builder("rival")
    rival.node("Tanh", rival.input("in", 4, F32), rival.output("t", 4, F32))
    won, lost = await asyncio.gather(builder.finalize(), rival.finalize(), return_exceptions=True)
    assert won is context.graph("g")
    assert 'tensor "t" is taken by a tensor of graph "g"' in str(lost)


async def test_graphs_may_repeat_the_names_of_inputs_and_outputs(backend, context):
    for name, op_type, size in (("one", "Tanh", 4), ("two", "Sigmoid", 6)):
        builder = context.builder(name)
        builder.node(op_type, builder.input("x", size, F32), builder.output("y", size, F32))
        await builder.finalize()
    for each in (context, await backend.load(await context.to_bytes())):
        for name, expected in (("one", np.tanh([1] * 4)), ("two", [1 / (1 + np.exp(-1))] * 6)):
            outputs = await each.graph(name).execute(np.ones(len(expected), F32))
            np.testing.assert_allclose(outputs["y"], expected, atol=0.01)


async def test_the_htp_refuses_constants_that_it_would_wrap(htp):
    builder = (await htp.create_context()).builder("g")
    with pytest.raises(GraphError, match="does not fit int32, in which the HTP backend computes"):
        builder.constant("big", np.int64([2**40]))


async def test_the_htp_refuses_a_cast_that_it_would_get_wrong(htp):
    builder = (await htp.create_context()).builder("g")
    x, y = builder.input("x", 3, np.uint8), builder.output("y", 3, F32)
    with pytest.raises(GraphError, match=r"only 0 and 1.*Cast to int32 first"):
        builder.node("Cast", x, y)
    builder.node("Cast", x, builder.tensor("wide", 3, np.int32))
    builder.node("Cast", "wide", y)
    outputs = await (await builder.finalize()).execute(np.uint8([0, 7, 255]))
    np.testing.assert_allclose(outputs["y"], [0, 7, 255], atol=1e-3)


async def test_the_cpu_refuses_codes_that_it_would_misread(cpu):
    builder = (await cpu.create_context()).builder("g")
    x = builder.input("x", (2, 2), np.int8, quantization=Quantization([0.5, 0.25], 0, axis=0))
    with pytest.raises(GraphError, match="only four bits"):
        builder.node("Dequantize", x, builder.output("y", (2, 2), F32))
