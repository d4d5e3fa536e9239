import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import aioqnn
from aioqnn import InputError, ModelError, Quantization, TensorInfo
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from tests.formats import provider
from tests.support import models, needs


def edited(source, path, /, **attributes):
    """A copy of an EPContext model with other attributes. None removes one."""
    model = onnx.load(source)
    [node] = [node for node in model.graph.node if node.op_type == "EPContext"]
    kept = [one for one in node.attribute if one.name not in attributes]
    del node.attribute[:]
    node.attribute.extend(kept)
    node.attribute.extend(helper.make_attribute(k, v) for k, v in attributes.items() if v)
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def edged(tmp_path_factory):
    """The QDQ CNN, and ONNX Runtime's EPContext model of it, with Q and DQ at the edges."""
    folder = tmp_path_factory.mktemp("edged")
    cnn = models.qdq_cnn(folder / "cnn.onnx")
    return cnn, provider.compile_to(cnn, folder / "edged.onnx", embed=True)


async def test_quantize_and_dequantize_at_the_edges(edged):
    cnn, path = edged
    assert [node.op_type for node in onnx.load(path).graph.node] == [
        "QuantizeLinear",
        "EPContext",
        "DequantizeLinear",
    ]
    samples = [cnn.sample(seed) for seed in range(5)]
    async with aioqnn.open_graph(path) as graph:
        scale = cnn.weights["logits_scale"].item()
        assert graph.outputs == {
            "logits": TensorInfo("logits", (1, 10), np.float32, np.uint8, Quantization(scale, 128))
        }
        for inputs, expected in zip(samples, provider.run(path, samples), strict=True):
            actual = await graph.execute(inputs)
            np.testing.assert_array_equal(actual["logits"], expected["logits"], strict=True)


async def test_edges_by_axis_and_in_every_encoding(edged, tmp_path, target):
    model = onnx.load(edged[1])
    graph = model.graph
    kept = [one for one in graph.initializer if not one.name.startswith("a0_")]
    del graph.initializer[:]
    graph.initializer.extend([*kept, helper.make_tensor("a0_zero", 2, [3], [0, 7, 255])])
    scale = helper.make_tensor("scale", 1, [3], [0.5, 0.25, 2])
    graph.node.insert(0, helper.make_node("Constant", [], ["a0_scale"], value=scale))
    [port] = (await prepare(model.SerializeToString(), target)).graphs[0].inputs
    assert port.info.quantization == Quantization((0.5, 0.25, 2.0), (0, 7, 255), 1)

    graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.zeros(3, np.float32)))
    with pytest.raises(ModelError, match="no valid scale"):
        await prepare(model.SerializeToString(), target)


@pytest.mark.parametrize("name", ["bare.bin", "embedded.onnx", "external.onnx"])
async def test_each_compiled_form_runs_and_is_described(name, compiled, target, tmp_path):
    w = models.matmul(tmp_path / "same.onnx", 64).weights["w"]
    async with aioqnn.open_graph(compiled / name) as graph:
        np.testing.assert_allclose((await graph.execute(np.eye(64)))["y"], w, 1e-6)
    info = await aioqnn.inspect(compiled / name)
    assert info.format == ("context binary" if name == "bare.bin" else "EPContext ONNX")
    assert (info.backend, info.soc, info.architecture) == ("htp", "SC8380XP", 73)
    assert (info.sdk, info.size) == (target.build_id, (compiled / "bare.bin").stat().st_size)
    assert info.graphs[info.name].inputs == {"x": TensorInfo("x", (64, 64), np.float32, np.float32)}


async def test_a_missing_binary(compiled, tmp_path, target):
    path = shutil.copy(compiled / "external.onnx", tmp_path)
    with pytest.raises(ModelError, match=f"{tmp_path}/external_qnn.bin, which is missing"):
        await prepare(path, target)
    with pytest.raises(ModelError, match="Load the model by its path"):
        await prepare((compiled / "external.onnx").read_bytes(), target)
    (tmp_path / "external_qnn.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"external_qnn\.bin is a Git LFS pointer"):
        await prepare(path, target)


@needs.linux("symbolic links")
async def test_a_binary_outside_the_folder(compiled, tmp_path, target):
    outside = shutil.copy(compiled / "bare.bin", tmp_path)
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(outside)
    for name in ("../bare.bin", "a/../../bare.bin", "..\\bare.bin", outside, "C:\\x", "link.bin"):
        path = edited(compiled / "external.onnx", folder / "m.onnx", ep_cache_context=name)
        with pytest.raises(ModelError, match="points outside its folder"):
            await prepare(path, target)


@needs.linux("symbolic links")
async def test_links_as_a_hub_cache_makes_them(compiled, tmp_path, target):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, name in enumerate(("external.onnx", "external_qnn.bin")):
        (snapshot / name).symlink_to(shutil.copy(compiled / name, blobs / str(number)))
    (tmp_path / "latest").symlink_to(compiled / "external.onnx")
    assert (await prepare(snapshot / "external.onnx", target)).name == "external"
    assert (await prepare(tmp_path / "latest", target)).name == "latest"


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"source": "OpenVINOExecutionProvider"}, "compiled for OpenVINOExecutionProvider"),
        ({"ep_cache_context": None}, "neither holds nor names a context binary"),
        ({"io_name_overrides": "x=other;"}, 'needs inputs that the model lacks: "x"'),
        ({"io_name_overrides": "y=other;"}, 'has "y" but no "other"'),
    ],
)
async def test_wrappers_that_cannot_be_used(attributes, cause, compiled, tmp_path, target):
    with pytest.raises(ModelError, match=cause):
        await prepare(edited(compiled / "embedded.onnx", tmp_path / "m.onnx", **attributes), target)


async def test_a_wrapper_of_another_models_binary(compiled, target):
    model = onnx.load(compiled / "embedded.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    with pytest.raises(ModelError, match=r'"x" is \(3, 64\), and \(64, 64\) in the binary'):
        await prepare(model.SerializeToString(), target)


async def test_a_wrapper_picks_its_graph_from_a_shared_binary(compiled, tmp_path, target):
    async with aioqnn.Backend() as backend:
        context = await backend.create_context()
        for name, op_type, x, y in (("first", "Tanh", "a", "b"), ("second", "Sigmoid", "c", "d")):
            builder = context.builder(name)
            builder.node(
                op_type, builder.input(x, (64, 64), "f4"), builder.output(y, (64, 64), "f4")
            )
            await builder.finalize()
        await context.save(tmp_path / "shared.bin")
        assert list((await aioqnn.inspect(tmp_path / "shared.bin")).graphs) == ["first", "second"]

        def wrapper(graph):
            shared = {"ep_cache_context": "./shared.bin", "io_name_overrides": "x=c;y=d;"}
            path = tmp_path / "m.onnx"
            return edited(compiled / "external.onnx", path, partition_name=graph, **shared)

        outputs = await (await backend.load(wrapper("second"))).graph().execute(np.zeros((64, 64)))
        np.testing.assert_allclose(outputs["y"], 0.5, atol=1e-3)
        with pytest.raises(ModelError, match=r'needs graph "third".* has "first", "second"'):
            await backend.load(wrapper("third"))
    with pytest.raises(InputError, match="an ONNX file holds one graph"):
        await export(await prepare(tmp_path / "shared.bin", target), tmp_path / "o", format="onnx")


async def test_dims_are_refused_for_a_compiled_model(compiled, target):
    with pytest.raises(InputError, match=r"shapes of .*bare\.bin are fixed"):
        await prepare(compiled / "bare.bin", target, dims={"batch": 2})


async def test_an_export_keeps_the_edges_and_runs_in_onnx_runtime(edged, tmp_path, target):
    cnn, path = edged
    model = await prepare(path, target)
    files = await export(model, tmp_path / "out.onnx", format="onnx", embed=False)
    assert files == (tmp_path / "out.onnx", tmp_path / "out_qnn.bin")
    assert set(tmp_path.iterdir()) == set(files)
    again = await prepare(files[0], target)
    assert again.graphs[0][1:] == model.graphs[0][1:]
    [expected], [actual] = (provider.run(one, [cnn.sample()]) for one in (path, files[0]))
    np.testing.assert_array_equal(actual["logits"], expected["logits"], strict=True)


async def test_an_export_that_cannot_be_written(compiled, tmp_path, target):
    model = await prepare(compiled / "bare.bin", target)
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "missing" / "m.bin", tmp_path / "folder"):
        with pytest.raises(ModelError, match=f"{path} cannot be written"):
            await export(model, path, format="binary")
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]


async def test_the_public_samples():
    folder = needs.public_folder("AIOQNN_SAMPLES") / "onnxruntime"
    x = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)
    [expected] = provider.run(folder / "qnn_multi_ctx_external.onnx", [{"input": x}])
    async with aioqnn.Backend() as backend:
        for path in sorted(folder.glob("*.bin")):
            [x] = (await (await backend.load(path)).graph().execute(x)).values()
        np.testing.assert_array_equal(x, expected["output"], strict=True)
