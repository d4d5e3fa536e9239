"""Reading, caching and writing EPContext models of several parts, and AI Hub's wrappers."""

import asyncio
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import aioqnn
from aioqnn import InputError, ModelError, Quantization
from aioqnn._cache import entry
from aioqnn._cache.contents import contents_of, model_of
from aioqnn._model.options import ModelOptions
from aioqnn._model.parts import PARTS_KEY, HostPart, NpuPart, PartNotes
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from tests.formats import provider

FALLBACK = ModelOptions(fallback="cpu")
SHAPE = (2, 4)
CODES = Quantization(0.5, 10)


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    """A folder with pair.bin, of a Tanh and a Sigmoid graph, and codes.bin, of a quantized Add."""

    async def compose():
        async with aioqnn.Backend() as backend:
            context = await backend.create_context()
            for name, op_type in (("first", "Tanh"), ("second", "Sigmoid")):
                builder = context.builder(name)
                x, y = (f"{name}_{end}" for end in ("in", "out"))
                builder.node(op_type, builder.input(x, SHAPE, "f4"), builder.output(y, SHAPE, "f4"))
                await builder.finalize()
            await context.save(folder / "pair.bin")
            context = await backend.create_context()
            builder = context.builder("double")
            x = builder.input("x", SHAPE, "u1", quantization=CODES)
            builder.node(
                "ElementWiseAdd", [x, x], builder.output("y", SHAPE, "u1", quantization=CODES)
            )
            await builder.finalize()
            await context.save(folder / "codes.bin")

    folder = tmp_path_factory.mktemp("binaries")
    asyncio.run(compose())
    return folder


def context_node(name, inputs, outputs, file=None, **attributes):
    attributes |= {"embed_mode": 0, "ep_cache_context": file, "main_context": int(bool(file))}
    return helper.make_node(
        "EPContext", inputs, outputs, name, domain="com.microsoft", source="Qnn", **attributes
    )


def saved(path, nodes, inputs="x", outputs="y", edges="", constants=(), kind=TensorProto.FLOAT):
    declared = [
        [helper.make_tensor_value_info(name, kind, SHAPE) for name in names.split()]
        for names in (inputs, outputs, edges)
    ]
    weights = [numpy_helper.from_array(value, name) for name, value in dict(constants).items()]
    graph = helper.make_graph(nodes, "g", *declared[:2], weights, value_info=declared[2])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def sandwich(path, second_file=None):
    """tanh, times three on the host, then sigmoid, plus the input on the host. It is not sorted."""
    overrides = "x=first_in;a=first_out;b=second_in;c=second_out;"
    nodes = [
        helper.make_node("Add", ["c", "x"], ["y"], "add"),
        context_node("second", ["b"], ["c"], second_file, io_name_overrides=overrides, max_size=64),
        helper.make_node("Mul", ["a", "three"], ["b"], "mul"),
        context_node("first", ["x"], ["a"], "pair.bin", io_name_overrides=overrides),
    ]
    return saved(path, nodes, edges="a b c", constants={"three": np.float32(3), "idle": np.ones(9)})


def on_host(part, **inputs):
    session = onnxruntime.InferenceSession(b"".join(part.onnx.chunks()))
    return dict(zip(part.outputs, session.run(part.outputs, inputs), strict=True))


@pytest.mark.parametrize("second_file", [None, "pair.bin", "./pair.bin"])
async def test_parts_come_in_order_and_share_their_binary(binaries, target, second_file):
    model = await prepare(sandwich(binaries / "m.onnx", second_file), target, options=FALLBACK)
    assert [type(part) for part in model.parts] == [NpuPart, HostPart, NpuPart, HostPart]
    assert [part.graph.native_name for part in model.parts[::2]] == ["first", "second"]
    assert (len(model.binaries), model.spill_fill) == (1, 64)
    a = np.ones(SHAPE, np.float32)
    np.testing.assert_array_equal(on_host(model.parts[1], a=a)["b"], 3 * a)
    assert b"idle" not in b"".join(model.parts[1].onnx.chunks())
    assert model.parts[3].inputs == ("c", "x")


async def test_host_nodes_need_the_fallback_but_not_to_be_inspected(binaries, target):
    path = sandwich(binaries / "m.onnx")
    with pytest.raises(ModelError, match=r'CPU: Mul "mul", Add "add".*fallback="cpu"'):
        await prepare(path, target, options=ModelOptions(fallback=None))
    parts = (await aioqnn.inspect(path)).graphs["m"].parts
    assert [part.backend for part in parts] == ["htp", "onnxruntime"] * 2


async def test_a_size_that_only_the_host_needs_may_be_open_in_inspect(binaries, target):
    model = onnx.load(path := sandwich(binaries / "m.onnx"))
    model.graph.input.append(helper.make_tensor_value_info("more", TensorProto.FLOAT, ["n", 8]))
    model.graph.node[0].input[1] = "more"
    onnx.save(model, path)
    assert (await aioqnn.inspect(path)).graphs["m"].inputs["more"].shape == (None, 8)
    with pytest.raises(InputError, match="dims"):
        await prepare(path, target, options=FALLBACK)


async def test_a_branch_on_the_host_gets_what_it_reads_from_outside(binaries, target):
    def branch(op_type):
        result = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, SHAPE)
        return helper.make_graph(
            [helper.make_node(op_type, ["a"], [op_type])], op_type, [], [result]
        )

    nodes = [
        helper.make_node("Constant", [], ["yes"], value=numpy_helper.from_array(np.array(True))),
        helper.make_node(
            "If", ["yes"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")
        ),
        context_node("first", ["x"], ["a"], "pair.bin", io_name_overrides="x=first_in;a=first_out"),
    ]
    path = saved(
        binaries / "m.onnx", nodes, outputs="y x k", constants={"k": np.zeros(SHAPE, "f4")}
    )
    _, host = (await prepare(path, target, options=FALLBACK)).parts
    a = np.ones(SHAPE, np.float32)
    np.testing.assert_equal(on_host(host, a=a, x=2 * a), {"y": -a, "x": 2 * a, "k": 0 * a})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda nodes: nodes[2].input.__setitem__(0, "y"), "circle"),
        (lambda nodes: nodes[2].input.__setitem__(0, "lost"), 'nothing gives "lost"'),
        (lambda nodes: setattr(nodes[1], "name", "third"), 'needs graph "third"'),
    ],
)
async def test_parts_that_do_not_fit_together(binaries, target, change, cause):
    model = onnx.load(path := sandwich(binaries / "m.onnx"))
    change(model.graph.node)
    onnx.save(model, path)
    with pytest.raises(ModelError, match=cause):
        await prepare(path, target, options=FALLBACK)


async def test_an_export_of_parts_runs_in_onnx_runtime(binaries, target, tmp_path):
    model = await prepare(sandwich(binaries / "m.onnx", "pair.bin"), target, options=FALLBACK)
    with pytest.raises(InputError, match=r"end the name in \.onnx"):
        await export(model, tmp_path / "out.bin", format="binary")
    files = await export(model, tmp_path / "out.onnx", format="onnx", embed=False)
    assert [file.name for file in files] == ["out.onnx", "out_qnn.bin"]
    [whole] = await export(model, tmp_path / "whole.onnx", format="onnx")
    assert len((await prepare(whole.read_bytes(), target, options=FALLBACK)).parts) == 4
    x = np.linspace(-1, 1, 8, dtype=np.float32).reshape(SHAPE)
    [outputs] = provider.run(files[0], [{"x": x}])
    np.testing.assert_allclose(outputs["y"], 1 / (1 + np.exp(-3 * np.tanh(x))) + x, atol=0.01)


def test_a_cache_entry_of_parts(binaries, target, tmp_path):
    model = onnx.load(path := sandwich(binaries / "m.onnx"))
    notes = {"version": 1, "nodes": {"first": ["tanh"]}, "ops": {}, "reasons": {"mul": "why"}}
    written = PartNotes({"first": ["tanh"]}, {}, {"mul": "why"}, {"first": 8}).to_text()
    assert json.loads(written) == notes | {"multiplications": {"first": 8}}
    helper.set_model_props(model, {PARTS_KEY: json.dumps(notes)})
    onnx.save(model, path)
    contents = contents_of(path, "m", target.system_library)._replace(notes={"check": [1]})
    entry.write(tmp_path / "entry.qnn", contents, {})
    for stored in (tmp_path / "entry.qnn", Path(__file__).with_name("entry-parts-v1.qnn")):
        split = model_of(entry.read(stored), "m", target.system_library)
        assert (split.parts[0].nodes, split.parts[1].reason) == (("tanh",), "why")
        assert entry.read(stored).notes == {"check": [1]}
        assert split.binaries[0].binary.start % 4096 == 0


async def test_a_wrapper_with_a_pair_on_each_edge_as_ai_hub_writes_them(binaries):
    def pair(first, last):
        return [
            helper.make_node("DequantizeLinear", [first, "scale", "zero"], [f"{first}_dq"]),
            helper.make_node("QuantizeLinear", [f"{first}_dq", "scale", "zero"], [last]),
        ]

    nodes = [
        *pair("x", "x_q"),
        *pair("y_q", "y"),
        context_node("double", ["x_q"], ["y_q"], "codes.bin"),
    ]
    constants = {"scale": np.float32(0.5), "zero": np.uint8(10)}
    path = saved(binaries / "hub.onnx", nodes, constants=constants, kind=TensorProto.UINT8)
    x = np.arange(10, 18, dtype=np.uint8).reshape(SHAPE)
    async with aioqnn.open_graph(path) as graph:
        assert (graph.inputs["x"].dtype, graph.inputs["x"].quantization) == (np.uint8, CODES)
        np.testing.assert_array_equal((await graph.execute(x))["y"], 2 * x - 10, strict=True)


async def test_a_wrapper_that_chooses_its_graph_by_the_nodes_name(binaries):
    node = context_node("second", ["second_in"], ["second_out"], "pair.bin")
    async with aioqnn.open_graph(
        saved(binaries / "m.onnx", [node], *node.input, *node.output)
    ) as graph:
        np.testing.assert_allclose((await graph.execute(np.zeros(SHAPE)))["second_out"], 0.5, 0.01)
