"""Loading and checking on the HTP. Its own faults are reached with ``rewrite=False``."""

import json
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn import AccuracyWarning, InputError, ModelError
from aioqnn._model.report import report_from_dict
from aioqnn._subprocess import run as child
from aioqnn._subprocess.messages import record
from tests.support import forking, models
from tests.support.models import node

F32 = np.float32
EYE = np.eye(16, dtype=F32)


@pytest.fixture
async def backend():
    async with aioqnn.Backend(profile="basic") as backend:
        yield backend


@pytest.fixture
def children(monkeypatch):
    """What each child process was started to do."""
    started, run = [], child.run

    def counted(scratch, doing, *args, **options):
        started.append(doing.split()[0])
        return run(scratch, doing, *args, **options)

    monkeypatch.setattr(child, "run", counted)
    return started


def edge_pad(path):
    """The HTP fills the edge with garbage."""
    w = np.random.default_rng(0).standard_normal((4, 1, 12), F32)
    nodes = [
        node("Pad", "x pads", "a", "pad", mode="edge"),
        node("Conv", "a w", "y", "conv", group=4, strides=[2]),
    ]
    ends = {"x": (F32, (1, 4, 64))}, {"y": (F32, (1, 4, 32))}
    return models.build(path, nodes, *ends, {"w": w, "pads": [0, 0, 5, 0, 0, 6]})


def cubes(path):
    """It leaves float16's range for inputs past 40."""
    nodes = [
        node("MatMul", "x w", "a", "in"),
        node("Mul", "a a", "b", "square"),
        node("Mul", "b a", "c", "cube"),
        node("Div", "c b", "d", "back"),
        node("MatMul", "d w", "y", "out"),
    ]
    tensor = F32, (16, 16)
    return models.build(path, nodes, {"x": tensor}, {"y": tensor}, {"w": EYE})


@pytest.mark.uses_host
async def test_a_wrong_model_is_mended_by_default(tmp_path, backend):
    model = edge_pad(tmp_path / "m.onnx")
    context, inputs = await backend.load(model, rewrite=False), model.sample()
    assert [one.node for one in context.accuracy.moved] == ["pad"]
    assert [part.backend for part in context.graph().parts] == ["onnxruntime", "htp"]
    outputs = await context.graph().execute(inputs)
    np.testing.assert_allclose(outputs["y"], model.reference(inputs)["y"], atol=0.05)
    with pytest.raises(aioqnn.UnsupportedError, match="aioqnn compile"):
        await context.save(tmp_path / "m.bin")


async def test_with_no_fallback_a_wrong_model_is_refused_and_again_from_the_cache(
    tmp_path, backend, children
):
    model, options = edge_pad(tmp_path / "m.onnx"), {"rewrite": False, "fallback": None}
    for verify in (None, None, True):
        with pytest.raises(ModelError, match=r'wrong results\. Pad "pad" differs .*fallback="cpu"'):
            await backend.load(model, verify=verify, **options)
    assert (await backend.load(model, verify=False, **options)).accuracy is None
    report = await aioqnn.check(model, backend=backend, rewrite=False)
    assert [(one.node, one.op_type) for one in report.culprits] == [("pad", "Pad")]
    assert "emulated" in str(report)
    assert "only other values reach" in str(report)
    assert children == ["compile"]


async def test_later_checks_need_no_compile_and_a_fault_is_remembered(tmp_path, backend, children):
    model, large = cubes(tmp_path / "m.onnx"), {"x": np.full((16, 16), 60.0)}
    assert (await backend.load(model, fallback=None, verify=False)).accuracy is None
    context = await backend.load(model, fallback=None)
    assert (context.profile.cache, context.accuracy.ok) == ("hit", True)
    assert context.accuracy.outputs["y"].cosine > 0.9999
    for verify in ([{"x": EYE + 1}, large], [{"x": EYE + 1}, large], None):
        with pytest.raises(ModelError, match=r'Mul "cube" .* 216,000, and float16 ends at 65,504'):
            await backend.load(model, fallback=None, verify=verify)
    assert children == ["compile", "check", "check"]


@pytest.mark.uses_host
async def test_a_fallback_moves_what_later_inputs_show_to_be_wrong(tmp_path, backend):
    model, large = cubes(tmp_path / "m.onnx"), {"x": np.full((16, 16), 60, F32)}
    assert len((await backend.load(model, fallback="cpu")).graph().parts) == 1
    for expected in ("miss", "hit"):
        context = await backend.load(model, fallback="cpu", verify=large)
        assert (context.profile.cache, context.accuracy.ok) == (expected, True)
    assert [one.node for one in context.accuracy.moved] == ["cube"]
    before, host, after = context.graph().parts
    assert (before.backend, list(host.nodes), after.backend) == ("htp", ["cube", "back"], "htp")
    assert "216,000" in host.reason
    np.testing.assert_allclose((await context.graph().execute(large))["y"], 60, rtol=0.01)


@pytest.mark.uses_host
async def test_a_crash_is_refused_or_mended(tmp_path, backend, monkeypatch):
    """The emulator's own crashes read stray memory, so only some runs of them crash."""
    script = (
        "import os\n"
        "from aioqnn._compiler.accuracy import device\n"
        "load = device.DeviceRunner._graph_runner\n"
        "def crashing(self, model, context, graph, load=load):\n"
        "    if 'square' in [name for name, _ in graph.ops.values()]:\n"
        "        os.abort()\n"
        "    return load(self, model, context, graph)\n"
        "device.DeviceRunner._graph_runner = crashing\n"
    )
    forking.run_first_in_children(script, tmp_path, monkeypatch)
    nodes = [node("MatMul", "x w", "a", "in"), node("Mul", "a a", "y", "square")]
    tensor = F32, (16, 16)
    model = models.build(tmp_path / "m.onnx", nodes, {"x": tensor}, {"y": tensor}, {"w": EYE})
    for _ in ("miss", "hit"):
        with pytest.raises(ModelError, match='Mul "square" crashes the process that runs it'):
            await backend.load(model, fallback=None)
    assert (await backend.load(model, fallback=None, verify=False)).profile.cache == "hit"
    context = await backend.load(model)
    assert [(one.node, one.kind) for one in context.accuracy.moved] == [("square", "crash")]
    np.testing.assert_allclose((await context.graph().execute(EYE * 3))["y"], EYE * 9, 1e-3)


async def test_a_random_model_is_no_fault(tmp_path, backend, caplog):
    nodes = [
        node("MatMul", "x w", "a"),
        node("RandomNormalLike", "a", "b"),
        node("Add", "a b", "y"),
    ]
    tensor = F32, (16, 16)
    model = models.build(tmp_path / "m.onnx", nodes, {"x": tensor}, {"y": tensor}, {"w": EYE})
    report = (await backend.load(model, fallback="cpu", verify=True)).accuracy
    assert (report.ok, report.moved) == (True, ())
    assert report.notes[0].startswith("It is random")
    assert not [one for one in caplog.records if one.name == "aioqnn.accuracy"]


async def test_a_model_that_the_cpu_cannot_run_warns_or_raises(tmp_path, backend):
    nodes = [node("Reshape", "x shape", "a"), node("Gather", "table a", "y")]
    nodes.insert(0, node("Add", "given far", "x"))
    ends = {"given": ("i4", (4,))}, {"y": (F32, (2, 2, 16))}
    weights = {"far": np.int32(100), "shape": [2, 2], "table": EYE}
    model = models.build(tmp_path / "m.onnx", nodes, *ends, weights)
    for _ in ("miss", "hit"):
        with pytest.warns(AccuracyWarning, match="unchecked. ONNX Runtime's CPU cannot") as caught:
            report = (await backend.load(model)).accuracy
        assert [one.filename for one in caught] == [__file__]
        assert (report.culprits, report.outputs) == ((), {})
    with pytest.raises(ModelError, match=r"is unchecked.* verify=False"):
        await backend.load(model, verify=True)
    assert (await backend.load(model, verify=False)).accuracy is None
    with pytest.raises(InputError, match=r"cannot run .* on the inputs to check it with"):
        await backend.load(model, verify={"given": [1, 2, 3, 4]})


async def test_an_absurd_scale_is_refused_without_a_fallback(tmp_path, backend):
    nodes = [
        node("QuantizeLinear", "x scale zero", "q", "quantize"),
        node("DequantizeLinear", "q scale zero", "y"),
    ]
    tensor, weights = (F32, (1, 4)), {"scale": F32(5e33), "zero": np.uint16(65535)}
    model = models.build(tmp_path / "m.onnx", nodes, {"x": tensor}, {"y": tensor}, weights)
    with pytest.raises(ModelError, match=r'"quantize" has an absurd scale of 5e\+33'):
        await backend.load(model, fallback=None)


async def test_a_compiled_model_is_checked_against_its_source(compiled, tmp_path, backend):
    model, source = compiled / "embedded.onnx", compiled / "plain.onnx"
    with pytest.raises(InputError, match=r"not plain ONNX.*reference="):
        await backend.load(model, verify=True)
    with pytest.raises(InputError, match="reference="):
        await aioqnn.check(model)
    assert (await backend.load(model)).accuracy.ok  # the report that its compile stored
    report = await aioqnn.check(compiled / "bare.bin", reference=source)
    assert report.ok
    assert report.outputs["y"].cosine > 0.9999
    other = models.matmul(tmp_path / "other.onnx", 64, seed=1)
    report = await aioqnn.check(model, other.sample(), reference=other)
    assert [one.kind for one in report.culprits] == ["loss"]
    with pytest.raises(InputError, match='no inputs like "x"'):
        await aioqnn.check(model, reference=models.matmul(tmp_path / "small.onnx"))


@pytest.mark.parametrize("inputs", [EYE, [EYE], []])
async def test_check_asks_for_inputs_by_name(inputs):
    with pytest.raises(InputError, match="Give a dict of them by name"):
        await aioqnn.check("model.onnx", inputs)


async def test_layers_and_progress_of_a_quantized_model(tmp_path):
    steps = []
    report = await aioqnn.check(
        models.qdq_cnn(tmp_path / "m.onnx"), layers=True, progress=steps.append
    )
    assert report.ok
    assert {"conv1", "pool", "conv2"} <= {one.node for one in report.layers}
    assert max(one.own_error for one in report.layers) < 0.05
    assert (steps[0], steps[-1]) == ("Compiling it", "Comparing each layer with the CPU")
    assert report_from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False))) == report


async def test_the_loss_of_quantizing_is_shown_layer_by_layer(tmp_path):
    def network(name, step):
        nodes, last = [], "x"
        for out, op_type in (("a", "Sigmoid"), ("b", "Tanh")):
            nodes.append(node(op_type, last, last := out, op_type))
            if step:
                nodes.append(node("QuantizeLinear", f"{out} step zero", f"{out}q"))
                nodes.append(node("DequantizeLinear", f"{out}q step zero", last := f"{out}d"))
        nodes.append(node("Neg", last, "y"))
        tensor, weights = (F32, (8, 8)), {"step": F32(step), "zero": np.uint8(0)} if step else {}
        return models.build(tmp_path / name, nodes, {"x": tensor}, {"y": tensor}, weights)

    report = await aioqnn.check(
        network("q.onnx", 0.01), reference=network("f.onnx", 0), layers=True
    )
    assert report.ok
    assert [one.node for one in report.layers] == ["Sigmoid", "Tanh"]
    assert all(0.003 < one.error < 0.02 for one in report.layers)  # half a step, and that again


@pytest.mark.parametrize(
    "given, message",
    [
        ({"X": EYE}, 'Did you mean "x"'),
        ({}, 'lack "x"'),
        ({"x": EYE[:2]}, r"needs shape \(16, 16\) and got \(2, 16\)"),
        ({"x": "text"}, "needs an array of float32"),
    ],
)
async def test_inputs_that_do_not_fit_are_refused_before_a_compile(
    tmp_path, backend, children, given, message
):
    with pytest.raises(InputError, match=message):
        await backend.load(cubes(tmp_path / "m.onnx"), verify=given)
    assert children == []


def test_notes_of_version_1_still_open():
    notes = json.loads(Path(__file__).with_name("accuracy-v1.json").read_text())
    [report] = record.Record.in_notes(notes).reports.values()
    assert (report.ok, report.culprits[0].node, report.outputs["y"].cosine) == (False, "pad", 0.5)
    notes["accuracy"]["version"] = 2
    assert record.Record.in_notes(notes) == record.Record()
