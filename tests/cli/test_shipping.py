"""What ``aioqnn compile`` writes to a folder is one model, which refuses what it cannot do."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import anyio
import numpy as np
import onnx
import pytest

import aioqnn as library
from aioqnn._prepare import ahead
from aioqnn._subprocess.journal import Failure
from aioqnn.accuracy import Culprit
from aioqnn.cli.app import invoke

SAMPLES = Path(__file__).parent.parent / "released" / "samples"
WEIGHTS = np.random.default_rng(0).normal(size=(256, 256)).astype("f4") / 16

WITHOUT_ONNX = """
import asyncio, sys
sys.modules["onnx"] = None
import aioqnn, numpy as np

async def main():
    async with aioqnn.open_graph(sys.argv[1]) as graph:
        outputs = await graph.execute(np.load("x.npy"))
    np.save("y.npy", outputs["y"])
    print("ran on", *(part.backend for part in outputs.parts))

asyncio.run(main())
"""


def rows(count):
    return np.random.default_rng(count).normal(size=(1, count, 256)).astype("f4")


def expected(x):
    return np.sinh(np.tanh(np.square(x @ WEIGHTS)))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The backend has no Sinh, and the square leaves float16 long before the input does."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[1, n, 256] x) => (float[1, n, 256] y) {
            a = MatMul(x, w)  b = Mul(a, a)  c = Tanh(b)  y = Sinh(c)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, path := tmp_path_factory.mktemp("source") / "rows.onnx")
    return path


@pytest.fixture(scope="module")
def folder(source):
    """Its two sizes are those of its inputs."""
    files = [source.with_name(f"{count}.npy") for count in (64, 128)]
    for file in files:
        np.save(file, rows(int(file.stem)))
    folder = source.with_name("shipped")
    assert invoke([*map(str, ["compile", source, *files, "-o", folder, "--no-embed"])]) == 0
    return folder


def test_compiling_again_removes_only_what_the_old_manifest_listed(source, folder, tmp_path):
    again = shutil.copytree(folder, tmp_path / "again")
    saved = json.loads((manifest := again / "rows_ctx.aioqnn.json").read_text())
    saved["files"] += ["../outside.onnx", "missing.onnx"]
    manifest.write_text(json.dumps(saved))
    (outside := tmp_path / "outside.onnx").touch()
    (again / "rows_ctx_7.onnx").touch()
    files = [source.with_name(f"{count}.npy") for count in (64, 128)]
    assert invoke([*map(str, ["compile", source, *files, "-o", again, "--embed"])]) == 0
    left = {file.name for file in again.iterdir()}
    assert left == {manifest.name, *(f"rows_ctx_{size}.onnx" for size in (7, 64, 128))}
    assert outside.exists()


def test_its_zip_loads_without_onnx_and_pads(tmp_path):
    archive = SAMPLES / "two-sizes.zip"  # `folder` in version 1 of the format. Never write it again
    np.save(tmp_path / "x.npy", rows(70))
    command = [sys.executable, "-c", WITHOUT_ONNX, archive]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "ran on htp onnxruntime" in done.stdout, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected(rows(70)), atol=0.02)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.uses_host
async def test_it_has_its_report_and_refuses_what_float16_cannot_do(folder, anyio_backend):
    async with library.Backend() as backend:
        context = await backend.load(folder)
        graph = context.graph()
        assert context.accuracy.ok and context.accuracy.inputs == "the inputs given"
        for count in (5, 128):  # small inputs are measured first, and large ones meanwhile
            x = rows(count)
            np.testing.assert_allclose((await graph.execute(x))["y"], expected(x), atol=0.02)
            await graph.execute(x * 10)
            assert np.square(x * 100 @ WEIGHTS).max() > 65504
            for given in (x * 100, (x * 100).tolist()):
                with pytest.raises(library.InputError, match="inner values too large"):
                    await graph.execute(given)
            for quiet in (x * 1e-4, (x * 1e-4).tolist()):
                with pytest.raises(library.InputError, match="inner values too small"):
                    await graph.execute(quiet)
            assert not (await graph.execute(x * 0))["y"].any()
            quiet = (await graph.execute(x / 8))["y"]
            np.testing.assert_allclose(quiet, expected(x / 8), atol=0.002)
            for lowest in (-1e9, -np.inf):
                x[0, -1, -1] = lowest
                for given in (x, x.tolist(), np.asfortranarray(x)):
                    with pytest.raises(library.InputError, match=r"mask.*`aioqnn compile`"):
                        await graph.execute(given)
            x[0, -1, -1], out = np.nan, np.zeros_like(x)
            with pytest.raises(library.InputError, match="holds NaN"):
                await graph.execute(x, out=out)
            assert not out.any()
        with pytest.raises(library.InputError, match="largest that is loaded is 128"):
            await graph.execute(rows(129))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_file_of_an_earlier_release_is_limited_to_float16(anyio_backend):
    async with library.open_graph(SAMPLES / "external.onnx") as graph:
        [info] = graph.inputs.values()
        await graph.execute(np.full(info.shape, -1e9, "f4"))
        with pytest.raises(library.InputError, match="ends at 65,504"):
            await graph.execute(np.full(info.shape, 7e4, "f4"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2 of its format"),
        ({"padding": {}}, "is damaged: it lacks 'n'"),
        ({"models": [{"size": [n], "file": "rows_ctx_64.onnx"} for n in (64, 128)]}, "no input"),
        ({"models": [{"size": [n], "file": "../rows.onnx"} for n in (64, 128)]}, "outside its"),
    ],
)
def test_a_damaged_manifest_is_refused(aioqnn, folder, change, message):
    manifest = Path(shutil.copytree(folder, "copy"), "rows_ctx.aioqnn.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert message in aioqnn("run", "copy", folder.with_name("64.npy")).err


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.uses_host
async def test_inputs_of_one_size_vouch_for_the_others(tmp_path, anyio_backend):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[1, n, 16] x) => (float[1, n, 16] y) { a = Relu(x)  y = Mul(a, a) }""")
    onnx.save(model, source := tmp_path / "m.onnx")
    loud = np.ones((1, 8, 16), "f4")
    loud[0, -1] = 1000  # the short size must be checked on this row, which is past its end
    np.save(file := tmp_path / "x.npy", loud)
    words = ["compile", source, file, "--dim", "n=4,8", "-o", tmp_path / "out"]
    assert await anyio.to_thread.run_sync(invoke, [*map(str, words)]) == 0
    async with library.open_graph(tmp_path / "out") as graph:
        outputs = await graph.execute(loud[:, 4:])
    np.testing.assert_allclose(outputs["y"], loud[:, 4:] ** 2, rtol=0.01)


def test_a_verdict_that_waits_for_real_inputs_writes_nothing(aioqnn, source, folder):
    prepare = ahead.prepare_any

    async def waiting(*arguments, **options):
        model = await prepare(*arguments, **options)
        culprit = Culprit("a", "MatMul", "rounds too much", "Move it", "rounding")
        return model._replace(accuracy=replace(model.accuracy, waiting=(culprit,)))

    with mock.patch.object(ahead, "prepare_any", waiting):
        outcome = aioqnn("compile", source, "--dim", "n=64", "-o", "new/out")
    assert outcome.status and "Give real inputs" in outcome.err and not Path("new").exists()


def test_a_failed_search_for_limits_writes_nothing(aioqnn, source, folder):
    with mock.patch.object(ahead, "Journal") as journal:
        journal().run.return_value = [Failure("crash", "crashed (Aborted)")]
        outcome = aioqnn("compile", source, source.with_name("64.npy"), "-o", "out")
    assert outcome.status and "it crashed (Aborted)" in outcome.err and not Path("out").exists()


def test_limits_that_cannot_be_read_are_not_ignored(aioqnn, folder):
    model = onnx.load(path := Path(shutil.copytree(folder, "copy"), "rows_ctx_64.onnx"))
    [notes] = (one for one in model.metadata_props if one.key == "aioqnn.check")
    notes.value = json.dumps(json.loads(notes.value) | {"version": 2})
    onnx.save(model, path)
    assert "from a later aioqnn" in aioqnn("run", path, folder.with_name("64.npy")).err
    assert not aioqnn("run", path, folder.with_name("64.npy"), "--no-verify").status


@pytest.mark.parametrize(
    ("body", "batch"), [("y = Relu(x)", 1), ("y = Softmax<axis = 0>(x)", 3)], ids=["rows", "across"]
)
@pytest.mark.repeats(batch=3)
def test_its_batch_is_one_if_rows_are_independent(aioqnn, body, batch):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        g (float[batch, 256] x) => (float[batch, 256] y) {{ {body} }}""")
    onnx.save(model, "m.onnx")
    np.save("x.npy", rows(3)[0])
    assert not aioqnn("compile", "m.onnx", "x.npy", "-o", "out.onnx").status
    assert onnx.load("out.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == batch
    assert not aioqnn("run", "out.onnx", "x.npy").status


def test_floats_for_a_chip_of_integers_write_nothing(aioqnn, source):
    outcome = aioqnn("compile", source, "--dim", "n=64", "--soc", "QCS6490", "-o", "out")
    assert outcome.status and "aioqnn quantize" in outcome.err and not Path("out").exists()


def test_check_and_run_take_their_sizes_from_the_inputs(aioqnn, source, folder):
    given = source.with_name("64.npy")
    assert aioqnn("check", source, given, "--fallback", "cpu", "--json").json()["ok"]
    assert aioqnn("run", source, given, "-o", "y.npy").status == 0
    error = np.abs(np.load("y.npy") - expected(rows(64))).max()
    assert 1e-4 < error < 0.02  # float16's rounding shows that the NPU answered
    assert "Or give inputs" in aioqnn("bench", source).err
