"""Plain ONNX, compiled by the child process and run on each real backend."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import aioqnn
from aioqnn import InputError, ModelError
from aioqnn._model.options import ModelOptions
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from tests.formats import provider
from tests.support import models, needs
from tests.support.models import node

NO_FALLBACK = ModelOptions(fallback=None)
# Both of the older SDK's backends compile through a DLC file, so most tests need only one of them.
both_routes = pytest.mark.parametrize("library", ["htp", "old-htp"], indirect=True)


def awkward(path):
    """All that the compiler changes: order, punctuation, scalars, unused inputs and dtypes."""
    nodes = [
        node("Add", "b a:0", "sum", "add"),
        node("Cast", "bytes", "floats", "cast", to=onnx.TensorProto.FLOAT),
        node("Mul", "sum floats", "product", "/mul"),
        node("Mul", "product gain", "out/1", "/mul_2"),
        node("Cast", "ids", "limit", to=onnx.TensorProto.FLOAT),
        node("Greater", "limit a:0", "flag", "greater"),
        node("ArgMax", "sum", "best", "argmax", axis=1),
        node("ReduceSum", "sum", "total", "reduce", keepdims=0),
    ]
    grid = (2, 3)
    inputs = {"unused": ("f4", (2,)), "gain": ("f4", ()), "a:0": ("f4", grid), "b": ("f4", grid)}
    inputs |= {"bytes": ("u1", grid), "ids": ("i8", grid)}
    outputs = {"total": ("f4", ()), "flag": ("?", grid), "out/1": ("f4", grid)}
    return models.build(path, nodes, inputs, outputs | {"best": ("i8", (2, 1))})


def assert_same_outputs(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape)
        np.testing.assert_allclose(actual[name], value, rtol=4e-3)


async def test_the_onnx_interface_is_kept(library, tmp_path):
    model = awkward(tmp_path / "awkward.onnx")
    inputs = model.sample()
    async with aioqnn.Backend(library) as backend:
        for _ in ("compiled", "from the cache"):
            graph = (await backend.load(model)).graph()
            assert graph.name == "awkward"
            declared = [(name, (one.dtype, one.shape)) for name, one in graph.inputs.items()]
            assert declared == list(model.inputs.items())
            assert_same_outputs(await graph.execute(inputs), model.reference(inputs))


async def test_an_export_keeps_the_interface_and_runs_in_onnx_runtime(tmp_path, target):
    model = awkward(tmp_path / "awkward.onnx")
    prepared = await prepare(model, target)
    [path] = await export(prepared, tmp_path / "out.onnx", format="onnx")
    loaded, source = (await prepare(path, target)).graphs[0], prepared.graphs[0]
    inputs = tuple(port._replace(limit=None) for port in loaded.inputs)  # it has no reference
    assert loaded._replace(inputs=inputs)[1:] == source._replace(rules=None)[1:]
    [outputs] = provider.run(path, [model.sample()], whole=True)
    assert_same_outputs(outputs, model.reference(model.sample()))


async def test_a_qdq_cnn_is_bit_equal_to_the_qnn_provider(tmp_path):
    model = models.qdq_cnn(tmp_path / "cnn.onnx")
    samples = [model.sample(seed) for seed in range(8)]
    expected = provider.run(model, samples, whole=True)
    async with aioqnn.open_graph(model.path.read_bytes(), fallback=None) as graph:
        for inputs, outputs in zip(samples, expected, strict=True):
            logits = (await graph.execute(inputs))["logits"]
            np.testing.assert_array_equal(logits, outputs["logits"], strict=True)
            np.testing.assert_allclose(logits, model.reference(inputs)["logits"], atol=3 * 4 / 255)


async def test_nan_is_refused_where_the_graph_itself_quantizes(tmp_path, target):
    model = models.qdq_cnn(tmp_path / "cnn.onnx")
    [exported] = await export(await prepare(model, target), tmp_path / "out.onnx", format="onnx")
    image = model.sample()["image"]
    image[0, 1, 2, 3] = np.nan
    for source in (model, exported):
        async with aioqnn.open_graph(source, fallback=None) as graph:
            for given in (image, image.astype(np.float64)):
                with pytest.raises(InputError, match=r'"image" .* holds NaN'):
                    await graph.execute(given)


@pytest.mark.parametrize("in_function", [False, True])
async def test_other_ways_to_write_a_cast_of_bytes(in_function, tmp_path):
    nodes = [node("CastLike", "x half", "floats"), node("Mul", "floats half", "y")]
    inputs, outputs = {"x": ("u1", (1, 256))}, {"y": ("f4", (1, 256))}
    built = models.build(tmp_path / "m.onnx", nodes, inputs, outputs, {"half": np.float32(0.5)})
    model = onnx.load(built.path)
    if in_function:
        body = [node("Cast", "a", "b", to=onnx.TensorProto.FLOAT)]
        function = onnx.helper.make_function("aten", "to", ["a"], ["b"], body, model.opset_import)
        model.functions.append(function)
        model.opset_import.add(domain="aten", version=1)
        model.graph.node[0].CopyFrom(node("to", "x", "floats", domain="aten"))
    x = np.arange(256, dtype=np.uint8)[None]
    async with aioqnn.open_graph(model.SerializeToString(), fallback=None) as graph:
        np.testing.assert_allclose((await graph.execute(x))["y"], x / 2, rtol=1e-6)


@both_routes
async def test_sizes_left_over_from_export_are_not_believed(library, tmp_path):
    nodes = [node("Relu", "x", "a"), node("Exp", "a", "y")]
    built = models.build(tmp_path / "m.onnx", nodes, {"x": ("f4", ("n", 4))}, {"y": ("f4", (1, 4))})
    model = onnx.load(built.path)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, (1, 4)))
    x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    async with aioqnn.open_graph(
        model.SerializeToString(), backend=library, dims={"n": 3}
    ) as graph:
        assert_same_outputs(await graph.execute(x), {"y": np.exp(np.maximum(x, 0))})


async def test_a_question_mark_is_no_name_for_a_dimension(tmp_path, target):
    tensor = ("f4", ("?", "?"))
    model = models.build(
        tmp_path / "m.onnx", [node("Relu", "x", "y")], {"x": tensor}, {"y": tensor}
    )
    [graph] = (await prepare(model, target, dims={"x[0]": 2, "x[1]": 5})).graphs
    assert [port.info.shape for port in graph.inputs + graph.outputs] == [(2, 5)] * 2


async def test_refused_data_types_are_not_drowned_by_the_accepted_ones(tmp_path, target):
    nodes = [node("Cast", "x", "y", to=onnx.TensorProto.FLOAT)]
    model = models.build(tmp_path / "m.onnx", nodes, {"x": ("i2", (2,))}, {"y": ("f4", (2,))})
    with pytest.raises(ModelError, match=r"Requested .* in\[0\]:QNN_DATATYPE_INT_16") as caught:
        await prepare(model, target, options=NO_FALLBACK)
    assert len(caught.value.log) <= 4


async def test_a_size_that_depends_on_the_data_is_given_as_the_cause(tmp_path, target):
    nodes = [node("NonZero", "x", "at"), node("Transpose", "at", "y")]
    model = models.build(tmp_path / "m.onnx", nodes, {"x": ("f4", (4,))}, {"y": ("i8", ("n", 1))})
    with pytest.raises(ModelError, match=r"NonZero .* gives a size that depends on the data"):
        await prepare(model, target, options=NO_FALLBACK)


async def test_an_opset_that_is_too_new_is_named_without_a_cpp_signature(tmp_path, target):
    tensor, nodes = ("f4", (2,)), [node("Relu", "x", "y")]
    model = models.build(tmp_path / "m.onnx", nodes, {"x": tensor}, {"y": tensor}, opset=999)
    with pytest.raises(ModelError, match=r"of SC8380XP: ONNX Runtime only .* Opset 999"):
        await prepare(model, target)


@both_routes
async def test_an_image_of_bytes_is_cast_to_its_values(library, tmp_path):
    nodes = [
        node("Transpose", "image", "planes", perm=[0, 3, 1, 2]),
        node("Cast", "planes", "floats", to=onnx.TensorProto.FLOAT),
        node("Mul", "floats half", "y"),
    ]
    inputs, outputs = {"image": ("u1", (1, 8, 8, 4))}, {"y": ("f4", (1, 4, 8, 8))}
    model = models.build(tmp_path / "m.onnx", nodes, inputs, outputs, {"half": np.float32(0.5)})
    image = np.arange(256, dtype=np.uint8).reshape(1, 8, 8, 4)
    async with aioqnn.open_graph(model, backend=library, fallback=None) as graph:
        y = (await graph.execute(image))["y"]
    np.testing.assert_allclose(y, image.transpose(0, 3, 1, 2) / 2, rtol=1e-6)


async def test_the_cpu_backend_does_not_write_to_what_it_loads(tmp_path):
    model = models.qdq_cnn(tmp_path / "cnn.onnx")
    library, path = needs.old_sdk() / "libQnnCpu.so", tmp_path / "cnn.bin"
    await export(await prepare(model, await make_target(library)), path, format="binary")
    data, original = path.read_bytes(), path.read_bytes()
    expected = model.reference(model.sample())["logits"]
    async with aioqnn.Backend(library) as backend:
        for source in (path, data, data):
            outputs = await (await backend.load(source)).graph().execute(model.sample())
            np.testing.assert_allclose(outputs["logits"], expected, atol=3 * 4 / 255)
    assert data == original == path.read_bytes()


async def test_profiles_name_the_onnx_nodes(library, tmp_path):
    model = models.chain(tmp_path / "chain.onnx", 8)
    async with aioqnn.open_graph(
        model, backend=library, profile="detailed", fallback=None
    ) as graph:
        ops = (await graph.execute(model.sample())).profile.ops
    typed = {op.name: op.type for op in ops if op.type}
    assert typed.keys() == model.nodes.keys()
    assert typed["/block.1/Softmax"] == "Softmax"


async def test_ops_are_traced_and_never_guessed(tmp_path, target):
    model = onnx.load(models.qdq_cnn(tmp_path / "cnn.onnx").path)
    # Names that those made up by the compiler start with.
    renamed = {"conv1": "Conv", "conv2": "Conv_2", "flatten": "Transpose"}
    for one in model.graph.node:
        one.name = renamed.get(one.name, one.name)
    ops = (await prepare(model.SerializeToString(), target)).graphs[0].ops
    assert [name for name, kind in ops.values() if kind == "Conv2d"] == ["Conv", "Conv_2"]
    assert ("Transpose", "Reshape") in ops.values()
    inserted = {key: name for key, (name, kind) in ops.items() if kind == "Transpose"}
    assert inserted
    assert all(key == name != "Transpose" for key, name in inserted.items())


async def test_a_backend_in_a_folder_of_its_own(conformance, tmp_path):
    model = models.matmul(tmp_path / "m.onnx")
    async with aioqnn.open_graph(model, backend=conformance.path, fallback=None) as graph:
        np.testing.assert_allclose((await graph.execute(np.eye(8)))["y"], model.weights["w"], 1e-6)


async def test_dims(tmp_path, target):
    nodes = [node("MatMul", "x w", "y")]
    weights = {"w": np.ones((32, 32), np.float32)}
    inputs = {"x": ("f4", ("batch", None, 32)), "w": ("f4", (32, 32))}  # a weight as an input, too
    outputs = {"y": ("f4", ("batch", "other", 32))}
    model = models.build(
        tmp_path / "m.onnx", nodes, inputs, outputs, weights, save_as_external_data=True
    )
    [graph] = (await prepare(model, target, dims={"x[1]": np.int64(3), "batch": 2})).graphs
    assert [port.info.shape for port in graph.inputs + graph.outputs] == [(2, 3, 32)] * 2
    for dims, cause in (
        (None, r'"batch" \(of input "x"\), "x\[1\]" .* dims=\{"batch": 1, "x\[1\]": 128\}'),
        ({"batch": 4}, r'size of "x\[1\]" .* dims=\{"batch": 4, "x\[1\]": 128\}'),
        ({"bacth": 4, "x[1]": 1}, 'dims names "bacth".* Did you mean "batch"'),
        ({"batch": 0}, "positive integer"),
        ({"batch": 1.0}, "positive integer"),
        ({"batch": True}, "positive integer"),
        ([1, 2], "maps names to sizes"),
    ):
        with pytest.raises(InputError, match=cause):
            await prepare(model, target, dims=dims)


async def test_compiling_for_a_named_soc(tmp_path):
    model = await prepare(models.matmul(tmp_path / "m.onnx"), await make_target(soc="SM8650"))
    assert (model.info.soc, model.info.architecture) == (57, 75)


@both_routes
async def test_nodes_that_cannot_run_are_named(library, tmp_path):
    nodes = [node("Relu", "x", "a"), node("Det", "a", "b", "/head/Det"), node("Exp", "b", "y")]
    model = models.build(tmp_path / "m.onnx", nodes, {"x": ("f4", (3, 2, 2))}, {"y": ("f4", (3,))})
    with pytest.raises(ModelError, match=r'Det "/head/Det" is refused .* fallback="cpu"'):
        await prepare(model, await make_target(library), options=NO_FALLBACK)


@pytest.mark.parametrize(
    ("soc", "cause"),
    [
        (30, '(?s)SM8350: Gather "lookup" .*cannot place.*could not create op: q::Gather'),
        (9999, "HTP backend of SoC 9999 does not start"),
    ],
)
async def test_the_backends_own_reasons_are_given(soc, cause, tmp_path, cache_folder):
    nodes, table = [node("Gather", "w i", "y", "lookup")], {"w": np.eye(8, dtype=np.float32)}
    model = models.build(
        tmp_path / "m.onnx", nodes, {"i": ("i8", (2,))}, {"y": ("f4", (2, 8))}, table
    )
    with pytest.raises(ModelError, match=cause):
        await prepare(model, await make_target(soc=soc), options=NO_FALLBACK)
    assert not list(cache_folder.iterdir())


@pytest.mark.parametrize(
    ("op_type", "shape", "outputs", "cause"),
    [
        ("Unheard", (2,), ["y"], "No Op registered for Unheard"),
        ("Relu", (2,), ["y", "constant"], 'are constants .*: "constant"'),
        ("Relu", (0, 2), ["y"], 'size 0.*"x"'),
        ("Relu", None, ["y"], 'how many dimensions its inputs "x" have'),
    ],
)
async def test_models_that_cannot_be_compiled(op_type, shape, outputs, cause, tmp_path, target):
    model = models.build(
        tmp_path / "m.onnx",
        [node(op_type, "x", "y")],
        {"x": ("f4", shape)},
        dict.fromkeys(outputs, ("f4", shape)),
        {"constant": np.ones(2, np.float32)},
    )
    with pytest.raises(ModelError, match=cause):
        await prepare(model, target, options=NO_FALLBACK)


async def test_a_missing_compiler_is_named(tmp_path, target, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('not here')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(aioqnn.BackendNotFoundError, match=r"not here.*pip install -U onnxruntime"):
        await prepare(models.matmul(tmp_path / "m.onnx"), target)


async def test_a_crash_of_the_compiler_stays_out_of_the_app(tmp_path, target, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os; os.write(1, b'last words'); os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModelError, match=r"tried to compile .*m\.onnx crashed \(Abort") as caught:
        await prepare(models.matmul(tmp_path / "m.onnx"), target)
    assert caught.value.log == ("last words",)


def test_the_app_imports_no_onnx_package_and_sees_no_noise(compiled):
    script = """if True:
        import asyncio, sys
        from aioqnn._prepare.load import prepare
        from aioqnn._prepare.target import make_target
        async def main():
            for path in sys.argv[1:]:
                await prepare(path, await make_target())
        asyncio.run(main())
        print([name for name in sys.modules if name.startswith(("onnx", "google.protobuf"))])
    """
    paths = compiled / "plain.onnx", compiled / "embedded.onnx"
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    lines = [line for line in (done.stdout + done.stderr).splitlines() if "LIBNATIVE" not in line]
    assert lines == ["[]"]
