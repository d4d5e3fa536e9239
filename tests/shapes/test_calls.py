"""A call to a model of several sizes gives what the model gives at the call's own size."""

import logging
import threading
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn import InputError
from aioqnn._execute import shapes
from aioqnn._execute.runner import RunResult
from aioqnn._model.evidence import HARMLESS
from aioqnn._model.sizes import Sizes
from aioqnn._prepare.choice import prepare_any
from aioqnn.profile import Profile
from tests.conformance import until
from tests.support.models import build, node

from .conftest import DIMS, PAD, assert_same, sentence

LOAD = "contextCreateFromBinary"


async def test_each_length_gives_the_models_own_answer(graph, encoder):
    assert (graph.inputs["ids"].shape, graph.outputs["columns"].shape) == ((1, 8), (1, 4, 8))
    for length in range(1, 9):
        inputs = sentence(length)
        assert_same(await graph.execute(inputs), encoder.reference(inputs))
    lengths = [7, 1, 4, 5]
    as_lists = ({name: one.tolist() for name, one in sentence(n).items()} for n in lengths)
    async with graph.stream(as_lists) as results:
        async for outputs in results:
            assert_same(outputs, encoder.reference(sentence(lengths.pop(0))))
    assert not lengths
    assert_same(await graph.execute(sentence(3, rows=2)), encoder.reference(sentence(3, rows=2)))


async def test_bad_inputs_are_explained(graph):
    good = sentence(3)
    for inputs, words in [
        (sentence(9), "has length 9, and the largest that is loaded is 8"),
        (sentence(0), "nothing to run on"),
        (good | {"mask": np.ones((1, 2))}, '"mask" of encoder has length 2, and input "ids" has 3'),
        (good | {"ids": good["ids"][0]}, r"needs shape \(1, length\).*\n.*ids\[None\]"),
        (good | {"ids": good["mask"]}, "needs integers"),
        (good | {"ids": "text"}, "needs integers"),
        (good | {"idz": 1}, 'no input "idz"'),
        ({"ids": good["ids"]}, 'missing input "mask"'),
        (good["ids"], "has 2 inputs"),
    ]:
        with pytest.raises(InputError, match=words):
            await graph.execute(inputs)


@pytest.mark.parametrize("heavy", [False, True])
async def test_out_takes_the_calls_shape_on_or_off_the_loop(graph, encoder, heavy, monkeypatch):
    threads, deliver = set(), shapes._delivered
    monkeypatch.setattr(shapes, "_HEAVY", 0 if heavy else 1000)
    monkeypatch.setattr(
        shapes, "_delivered", lambda *a: threads.add(threading.get_ident()) or deliver(*a)
    )
    for length in (3, 4):
        out = {"columns": np.empty((1, 4, length), np.float32)}
        outputs = await graph.execute(sentence(length), out=out)
        assert outputs["columns"] is out["columns"]
        assert_same(outputs, encoder.reference(sentence(length)))
    assert (threads == {threading.get_ident()}) != heavy
    with pytest.raises(InputError, match=r"np.empty\(\(1, 4, 3\)"):
        await graph.execute(sentence(3), out=out)


async def test_a_list_of_one_size_pads(encoder):
    async with aioqnn.open_graph(encoder, dims=DIMS | {"length": [4]}, pad=PAD) as graph:
        assert_same(await graph.execute(sentence(2)), encoder.reference(sentence(2)))


async def test_two_lists_make_every_combination(encoder):
    dims = {"batch": (1, 3), "length": np.array([4])}
    async with aioqnn.open_graph(encoder, dims=dims, pad=PAD, profile="basic") as graph:
        outputs = await graph.execute(sentence(3, rows=2))
    assert_same(outputs, encoder.reference(sentence(3, rows=2)))
    assert (outputs.profile.size, outputs.profile.padding) == ("batch=3,length=4", 0.5)


def test_raw_codes_are_padded_with_the_code_of_the_fill():
    quantization = aioqnn.Quantization((0.5, 0.25), (128, 100), axis=0)
    info = aioqnn.TensorInfo("x", (2, 4), np.dtype("f4"), np.dtype("u1"), quantization)
    sizes = Sizes("m", {"n": (4,)}, {"x": (2, "n")}, {"x": np.float32(1)})
    codes = {"x": shapes._code(sizes.fills["x"], info)}
    padded = sizes.pad({"x": np.full((2, 2), 7, np.uint8)}, (4,), codes)["x"]
    assert (padded.dtype, padded.tolist()) == (np.uint8, [[7, 7, 130, 130], [7, 7, 104, 104]])


async def test_raw_codes_pass_over_a_size_that_has_none():
    """With the fallback, a small size may be left to the host, which takes real values."""

    def runner(length, storage, quantization=None):
        async def run(call, arrays, **_):
            return RunResult({"y": arrays["x"]}, None, ())

        x = aioqnn.TensorInfo("x", (length,), np.dtype("f4"), np.dtype(storage), quantization)
        return SimpleNamespace(inputs={"x": x}, outputs={"y": x}, parts=(), run=run)

    codes = "u1", aioqnn.Quantization(0.5, 128)
    runners = {(2,): runner(2, "f4"), (4,): runner(4, *codes), (8,): runner(8, *codes)}
    sizes = Sizes("m", {"n": (2, 4, 8)}, {"x": ("n",)}, {"x": np.float32(0)})
    sized, call = (
        shapes.ShapesRunner(sizes, {}, {"n": HARMLESS}, runners),
        SimpleNamespace(unfinished=None),
    )
    result = await sized.run(call, np.uint8([7]), raw=True, out=None, level=0)
    assert (result.size[0], result.arrays["y"].tolist()) == ("n=4", [7, 128, 128, 128])
    result = await sized.run(call, np.float32([7]), raw=False, out=None, level=0)
    assert result.size[0] == "n=2"
    exact = shapes.ShapesRunner(sizes, {}, {"n": HARMLESS._replace(harmless=False)}, runners)
    with pytest.raises(InputError, match="takes no raw codes"):
        await exact.run(call, np.uint8([7, 7]), raw=True, out=None, level=0)


@pytest.mark.uses_host
async def test_sizes_of_parts_with_an_output_sized_by_the_data(tmp_path):
    nodes = [node("MatMul", "x w", "y"), node("NonZero", "y", "found")]
    outputs = {"y": ("float32", ["n", 16]), "found": ("int64", [2, "k"])}
    weights = {"w": np.eye(16, dtype=np.float32)}
    model = build(tmp_path / "m.onnx", nodes, {"x": ("float32", ["n", 16])}, outputs, weights)
    x = np.eye(3, 16, dtype=np.float32)
    async with aioqnn.open_graph(model, dims={"n": [4]}, fallback="cpu") as graph:
        assert graph.outputs["found"].shape == (2, None)
        assert [part.backend for part in graph.parts] == ["htp", "onnxruntime"]
        assert_same(await graph.execute(x), model.reference({"x": x}))


async def test_spans_profiles_and_the_log_tell_of_the_size(encoder, telemetry, tmp_path, caplog):
    caplog.set_level(logging.INFO, "aioqnn")
    async with aioqnn.Backend(tracing=telemetry.tracing(), profile="detailed") as backend:
        context = await backend.load(encoder, dims=DIMS, pad=PAD)
        profile = (await context.graph().execute(sentence(6))).profile
        with pytest.raises(aioqnn.UnsupportedError, match="aioqnn compile"):
            await context.to_bytes()
    attributes = telemetry.one("qnn.execute encoder").attributes
    assert (attributes["qnn.size"], attributes["qnn.padding"]) == ("length=8", 0.25)
    profile.save(tmp_path / "profile.json")
    assert "length=8 (25% padding)" in str(Profile.load(tmp_path / "profile.json"))
    assert all(f"encoder at length={size} holds its own" in caplog.text for size in (4, 8))


async def test_a_load_that_ends_early_frees_the_sizes_that_it_had(
    encoder, conformance, monkeypatch
):
    # a refused entry is compiled again, which takes long
    monkeypatch.setattr(
        "aioqnn._runtime.loading.prepare_any",
        lambda *a, **k: prepare_any(*a, **k | {"rebuild": False}),
    )
    async with aioqnn.Backend(conformance.path) as backend:
        load = lambda: backend.load(encoder, dims=DIMS, pad=PAD, verify=False)  # noqa: E731
        await (await load()).aclose()
        conformance.fail(LOAD, 5005, after=1, count=2)  # the second size, and then the retry
        with pytest.raises(aioqnn.QnnError):
            await load()
        assert "context" not in conformance.live()

        conformance.hang(LOAD)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(load)
            (await conformance.held(LOAD))[0].release()
            await until(lambda: conformance.live().get("context") and conformance.holding(LOAD))
            tasks.cancel_scope.cancel()
        conformance.resume()
        await until(lambda: "context" not in conformance.live())
    assert conformance.breaches() == []


@pytest.mark.parametrize(
    ("dims", "pad", "words"),
    [
        ({"batch": 1, "length": []}, None, "is empty"),
        ({"batch": 1, "length": [4, 0]}, None, "positive integer"),
        ({"batch": 1, "length": [[4]]}, None, "positive integer"),
        ({"batch": range(1, 10), "length": range(1, 10)}, None, "81 combinations"),
        ({"batch": 1, "length": range(1, 10**30)}, None, "over 64 sizes"),
        ({"batch": 1, "length": np.broadcast_to(4, 10**12)}, None, "over 64 sizes"),
        ({f"d{n}": [1, 2] for n in range(20_000)}, None, "128 combinations"),
        ({"batch": 2, "size": 1}, None, 'names "size".*dims={"batch": 2, "length": 128}'),
        (DIMS, {"idz": 1}, 'Did you mean "ids"'),
        (DIMS, {"ids": 0.5}, "holds int64"),
        (DIMS, {"ids": 2**70}, "holds int64"),
        (DIMS, {"mask": 1e300}, "holds float32"),
        (DIMS, 3, "pad maps inputs"),
        ({"batch": 1, "length": 4}, PAD, "a list of sizes"),
    ],
)
async def test_bad_dims_and_pad_are_explained(encoder, dims, pad, words):
    async with aioqnn.Backend() as backend:
        with pytest.raises(InputError, match=words):
            await backend.load(encoder, dims=dims, pad=pad)
