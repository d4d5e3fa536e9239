"""Plain ONNX with fallback="cpu", on the real compiler and backends."""

import math
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import aioqnn
from aioqnn import ModelError
from aioqnn._model.options import ModelOptions
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from aioqnn._subprocess import run as child
from tests.formats import provider
from tests.support import forking, models, needs
from tests.support.models import node

FALLBACK = {"fallback": "cpu", "verify": False}
OPTIONS = ModelOptions(**FALLBACK)
SQUARE = ("f4", (8, 8))
W = (np.random.default_rng(0).integers(-4, 5, (8, 8)) / 8).astype(np.float32)

AWKWARD = """
<ir_version: 10, opset_import: ["": 21]>
awkward (float[8,8] x, int64 n, double[8,8] d, float[0,8] empty, float[1,1,16] scores)
    => (float[8,8] y, int64[2,?] at, int64[?,3] kept, float total, double[8,8] wide,
        float[0,8] none, float[2] fixed, float[8,8] x, float[8,8] a)
<int64[1] zero = {0}, int64[3] four = {1, 16, 4}, int64[1] most = {3}> {
    [first] a = MatMul(x, w)
    [sum] total = ReduceSum<keepdims = 0>(a)
    [loop] looped = Loop(n, "", a) <body = body (int64 i, bool go, float[8,8] v)
        => (bool on, float[8,8] next) { on = Identity(go) next = Add(v, w) }>
    [list] items = SequenceConstruct(a, x, a)
    [item] item = SequenceAt(items, n)
    [text] text = Cast<to = 8>(item)
    [number] number = Cast<to = 1>(text)
    [widen] doubled = Cast<to = 11>(looped)
    [wide] wide = Add(doubled, d)
    [none] none = Slice(number, zero, zero, zero)
    [join] joined = Concat<axis = 0>(none, number, empty)
    [det] det = Det(x)
    [scale] scaled = Mul(joined, det)
    [shift] shifted = Add(scaled, total)
    [second] y = MatMul(shifted, w)
    [find] at = NonZero(x)
    [boxes] boxes = Reshape(x, four)
    [suppress] kept = NonMaxSuppression(boxes, scores, most)
    fixed = Constant<value = float[2] {1, 2}>()
}
"""


def placed(graph):
    return [(part.backend, *part.nodes) for part in graph.parts]


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape), name
        np.testing.assert_allclose(actual[name], value, rtol=4e-3, atol=0.02, err_msg=name)


def around_det(path, **save_options):
    nodes = [
        node("MatMul", "x:0 w", "a/1", "first"),
        node("Add", "a/1 shift", "shifted", "shift"),
        node("Det", "shifted", "det", "/head/Det"),
        node("Tanh", "det", "small", "small"),
        node("Mul", "small v", "scaled", "scale"),
        node("Det", "scaled", "again", "again"),
        node("Mul", "again a/1", "b", "mul"),
        node("MatMul", "b w", "y", "second"),
    ]
    weights = {"w": W, "shift": np.eye(8, dtype="f4") * 4, "v": np.eye(20, dtype="f4")}
    return models.build(path, nodes, {"x:0": SQUARE}, {"y": SQUARE}, weights, **save_options)


AROUND_DET = [("first", "shift"), ("/head/Det", "small", "scale", "again"), ("mul", "second")]


@pytest.mark.uses_host
async def test_all_that_a_qnn_graph_cannot_hold_runs_on_the_host(tmp_path, target):
    proto = onnx.parser.parse_model(AWKWARD)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(proto, path := tmp_path / "m.onnx")
    rng = np.random.default_rng(1)
    inputs = {"x": (rng.integers(0, 3, (8, 8)) / 2).astype("f4"), "n": np.array(2)}
    inputs["empty"] = np.empty((0, 8), "f4")
    inputs |= {"d": rng.random((8, 8)), "scores": rng.random((1, 1, 16), "f4")}
    expected = models.Built(path, {}, {}, {}).reference(inputs)
    async with aioqnn.open_graph(path, **FALLBACK) as graph:
        assert_close(await graph.execute(inputs), expected)
    assert graph.outputs["at"].shape == (2, None)
    on_npu = {name for part in graph.parts if part.backend == "htp" for name in part.nodes}
    assert on_npu - {"boxes"} == {"first", "sum", "scale", "shift", "second"}
    assert all(part.reason for part in graph.parts if part.backend != "htp")

    prepared = await prepare(path, target, options=OPTIONS)
    [compiled] = await export(prepared, tmp_path / "out.onnx", format="onnx")
    written = onnx.load(compiled).graph
    typed = {one.name for one in (*written.value_info, *written.output) if one.type.ByteSize()}
    assert typed >= {name for one in written.node for name in one.output}
    assert {one.domain for one in written.node if one.op_type != "EPContext"} == {""}
    assert_close(provider.run(compiled, [inputs])[0], expected)


@pytest.mark.parametrize("backend", ["htp", "cpu"])
@pytest.mark.uses_host
async def test_an_island_goes_to_the_host_and_takes_its_weights(backend, tmp_path):
    """As in a hub's cache, the model and its weights are links to files of other names."""
    (blobs := tmp_path / "blobs").mkdir()
    model = around_det(blobs / "1", save_as_external_data=True, location="w", size_threshold=0)
    inputs = model.sample()
    expected, path = model.reference(inputs), model.path
    if backend == "htp" and sys.platform != "win32":
        (path := tmp_path / "m.onnx").symlink_to(model.path)
        (tmp_path / "w").symlink_to((blobs / "w").rename(blobs / "2"))
    library = needs.cpu_backend() if backend == "cpu" else backend
    async with aioqnn.open_graph(path, backend=library, profile="detailed", **FALLBACK) as graph:
        outputs = await graph.execute(inputs)
    assert_close(outputs, expected)
    where = backend, "onnxruntime", backend
    assert placed(graph) == [(one, *nodes) for one, nodes in zip(where, AROUND_DET, strict=True)]
    assert graph.parts[1].reason.startswith('Det "/head/Det" is refused')
    assert 'Tanh "small" is in a part too small' in graph.parts[1].reason
    assert {"first", "second"} <= {op.name for op in outputs.profile.ops}


@pytest.mark.uses_host
async def test_parts_load_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    model = around_det(tmp_path / "m.onnx")
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(model.path / "cache"))
    inputs = model.sample()
    with pytest.warns(RuntimeWarning, match="cannot be kept"):
        async with aioqnn.open_graph(model, **FALLBACK) as graph:
            assert_close(await graph.execute(inputs), model.reference(inputs))


async def test_a_large_model_is_asked_about_before_it_is_compiled(tmp_path, target):
    """Only the HTP itself refuses this Cast."""
    proto = onnx.load(models.chain(tmp_path / "m.onnx", 200).path)
    proto.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("short", 5, (1, 8)))
    proto.graph.node.insert(0, node("Cast", "short", "x", "cast", to=1))
    options = OPTIONS._replace(rewrite=False)
    host, npu = (await prepare(proto.SerializeToString(), target, options=options)).parts
    assert (host.nodes, len(npu.nodes)) == (("cast",), 200)


async def test_a_small_model_that_the_backend_takes_stays_whole(tmp_path):
    nodes = [node("Relu", "x", "y", "relu")]
    model = models.build(tmp_path / "m.onnx", nodes, {"x": SQUARE}, {"y": SQUARE})
    async with aioqnn.open_graph(model, **FALLBACK) as graph:
        assert placed(graph) == [("htp", "relu")]


@pytest.mark.uses_host
async def test_with_nothing_left_for_the_backend_it_runs_and_logs_each_time(tmp_path, caplog):
    nodes = [node("Relu", "x", "a"), node("NonZero", "a", "y")]
    model = models.build(tmp_path / "m.onnx", nodes, {"x": SQUARE}, {"y": ("i8", (2, "n"))})
    async with aioqnn.Backend() as backend:
        for _ in ("compiled", "from the cache"):
            caplog.clear()
            graph = (await backend.load(model, **FALLBACK)).graph()
            assert caplog.text.count("runs wholly on the host") == 1
            np.testing.assert_array_equal((await graph.execute(W))["y"], np.nonzero(W > 0))


async def test_the_refusal_names_the_first_node_at_fault_and_the_option(tmp_path, target):
    with pytest.raises(ModelError) as caught:
        await prepare(around_det(tmp_path / "m.onnx"), target, options=ModelOptions(fallback=None))
    message = caught.value.args[0]
    assert 'Det "/head/Det" is refused' in message
    assert 'fallback="cpu"' in message
    assert "again" not in message.rpartition("m.onnx")[2]
    assert "ONNX Runtime" not in message


async def test_a_chip_without_floats_gets_the_quantized_groups(tmp_path):
    cnn = onnx.load(models.qdq_cnn(tmp_path / "cnn.onnx").path)
    cnn.graph.node.append(node("Softmax", "logits", "odds", "softmax"))
    cnn.graph.output[0].name = "odds"
    parts = await prepare(
        cnn.SerializeToString(), await make_target(soc="QCS6490"), options=OPTIONS
    )
    npu, host = parts.parts
    assert {"conv1", "pool", "conv2"} <= set(npu.nodes)
    assert host.nodes == ("logits/DQ", "softmax")
    assert [port.info.dtype for port in npu.graph.outputs] == [np.uint8]


async def test_a_node_that_is_accepted_and_then_not_placed(tmp_path):
    """SoC 30 takes a Gather of floats, and fails when the graph is finalized."""
    nodes = [
        node("MatMul", "x w", "a", "first"),
        node("Gather", "a i", "b", "lookup"),
        node("MatMul", "b w", "y", "second"),
    ]
    inputs = {"x": SQUARE, "i": ("i8", (8,))}
    model = models.build(tmp_path / "m.onnx", nodes, inputs, {"y": SQUARE}, {"w": W})
    split = await prepare(model, await make_target(soc=30), options=OPTIONS)
    assert [part.nodes for part in split.parts] == [("first",), ("lookup",), ("second",)]
    assert 'Gather "lookup" fails to compile' in split.parts[1].reason


async def test_a_tiny_model_that_fails_to_compile_says_so(tmp_path):
    inputs = {"x": SQUARE, "i": ("i8", (8,))}
    nodes = [node("Gather", "x i", "y", "lookup")]
    model = models.build(tmp_path / "m.onnx", nodes, inputs, {"y": SQUARE}, {})
    [part] = (await prepare(model, await make_target(soc=30), options=OPTIONS)).parts
    assert 'Gather "lookup" fails to compile' in part.reason


# Stands in for the compiler's crash, which no known model causes. It counts the compiles too.
CRASHING = """
import os, onnxruntime
real = onnxruntime.ModelCompiler
def compiler(options, model, **settings):
    with open(os.path.dirname(__file__) + "/compiles", "a") as file:
        file.write("x")
    if b"/block.1/Exp" in model:
        os.write(2, b"last words")
        os.abort()
    return real(options, model, **settings)
onnxruntime.ModelCompiler = compiler
"""


@pytest.mark.uses_host
async def test_a_node_that_crashes_the_compiler_is_found_by_halving(tmp_path, target, monkeypatch):
    forking.run_first_in_children(CRASHING, tmp_path, monkeypatch)
    model = models.chain(tmp_path / "m.onnx", 8)
    with pytest.raises(ModelError, match=r'Exp "/block.1/Exp" crashes the compiler') as caught:
        await prepare(model, target, options=ModelOptions(fallback=None))
    assert "last words" in caught.value.log
    assert len((tmp_path / "compiles").read_text()) <= 2 * (math.log2(8) + 2)  # a crash repeats
    async with aioqnn.open_graph(model, **FALLBACK) as graph:
        assert_close(await graph.execute(model.sample()), model.reference(model.sample()))
    *others, last = model.nodes
    assert placed(graph) == [("htp", *others), ("onnxruntime", last)]


async def test_a_dynamically_quantized_model(tmp_path, target):
    from onnxruntime.quantization import quantize_dynamic

    path = tmp_path / "dynamic.onnx"
    quantize_dynamic(models.mlp(tmp_path / "float.onnx", 2, 32).path, path)
    x = {"x": np.random.default_rng(0).random((1, 32), "f4")}
    [expected] = onnxruntime.InferenceSession(path).run(None, x)
    async with aioqnn.open_graph(path, **FALLBACK) as graph:
        np.testing.assert_allclose((await graph.execute(x))["y"], expected, atol=0.05)


@pytest.mark.parametrize("fallback", [None, "cpu"])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("(string[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", "x"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "y"),
    ],
)
async def test_strings_and_sequences_at_the_edge_are_refused_before_a_compile(
    target, monkeypatch, text, name, fallback
):
    monkeypatch.delattr(child, "run")
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> m {text}')
    with pytest.raises(aioqnn.UnsupportedError, match=f'"{name}" of .* plain numeric tensors'):
        await prepare(model.SerializeToString(), target, options=ModelOptions(fallback))
