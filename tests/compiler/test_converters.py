"""DLC files, as ONNX Runtime writes them, and model libraries, built here."""

import runpy
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn import InputError, ModelError
from aioqnn._prepare.export import export
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from aioqnn.options import HtpOptions
from tests.formats import provider
from tests.support import models, needs


def model_library(path, table_bytes=568, *more_flags):
    declarations = Path(aioqnn.__file__).parent / "_qnn" / "declarations"
    flags = ["-shared", "-fPIC", f"-DTABLE_BYTES={table_bytes}", *more_flags]
    source = Path(__file__).with_name("model_library.c")
    compiler = needs.program("cc", "install a C compiler")
    subprocess.run([compiler, *flags, "-I", declarations, source, "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dlc")
    model = models.qdq_cnn(folder / "cnn.onnx")
    return model, provider.dlc(model, folder / "dlc").rename(folder / "cnn.dlc")


async def test_a_quantized_dlc(library, cnn):
    model, path = cnn
    async with aioqnn.open_graph(path.read_bytes(), backend=library, profile="detailed") as graph:
        assert graph.name == "model"
        assert graph.inputs["image"].storage_dtype == np.uint8
        outputs = await graph.execute(model.sample())
    expected = model.reference(model.sample())["logits"]
    np.testing.assert_allclose(outputs["logits"], expected, atol=3 * 4 / 255)
    assert "Conv2d" in {op.type for op in outputs.profile.ops}


async def test_a_dlc_takes_options_and_exports_to_onnx(cnn, tmp_path, target):
    model, path = cnn
    plain = await prepare(path, target)
    assert plain.accuracy is None  # it has no nodes for the CPU to run
    tuned = await prepare(path, await make_target(options=HtpOptions(vtcm_mb=1, hvx_threads=2)))
    with plain.binary.open() as first, tuned.binary.open() as second:
        assert (plain.cache, tuned.cache, first == second) == ("miss", "miss", False)
    [exported] = await export(plain, tmp_path / "out.onnx", format="onnx")
    [outputs] = provider.run(exported, [model.sample()])
    expected = model.reference(model.sample())["logits"]
    np.testing.assert_allclose(outputs["logits"], expected, atol=3 * 4 / 255)


async def test_a_damaged_dlc(cnn, tmp_path, target):
    with zipfile.ZipFile(cnn[1]) as archive:
        start = archive.getinfo("model").header_offset + 50
    data = bytearray(cnn[1].read_bytes())
    data[start : start + 2000] = b"\xff" * 2000
    (tmp_path / "bad.dlc").write_bytes(data)
    with pytest.raises(ModelError, match=r"bad\.dlc"):
        await prepare(tmp_path / "bad.dlc", target)
    with pytest.raises(ModelError, match="DLC file that is truncated"):
        await prepare(cnn[1].read_bytes()[:-100], target)


# Shorter than any backend's table here, and longer.
@pytest.mark.parametrize("table_bytes", [408, 696])
async def test_a_model_library(library, table_bytes, tmp_path):
    path = model_library(tmp_path / "libshift.so", table_bytes)
    async with aioqnn.open_graph(path, backend=library, profile="detailed") as graph:
        outputs = await graph.execute([[10.0, 20.0, 30.0, 40.0]])
        assert graph.name == "shift"
    np.testing.assert_allclose(outputs["y"], [[11, 22, 33, 44]], 1e-6)
    assert "ElementWiseAdd" in {op.type for op in outputs.profile.ops}


async def test_a_model_library_that_needs_an_op_package(tmp_path):
    path = model_library(tmp_path / "libvocoder.so", 568, "-DSNAKE")
    example = runpy.run_path(needs.ROOT / "examples" / "custom_op" / "run.py")
    packages, x = [example["build_package"](tmp_path)], np.float32([[-1, 0, 1, 2]])
    async with aioqnn.Backend(needs.old_sdk() / "libQnnCpu.so", op_packages=packages) as backend:
        outputs = await (await backend.load(path)).graph().execute(x)
    np.testing.assert_allclose(outputs["y"], x + np.sin(2 * x) ** 2 / 2, atol=1e-6)


async def test_libraries_that_cannot_be_used(tmp_path, target):
    path = model_library(tmp_path / "libvocoder.so", 568, "-DSNAKE")
    with pytest.raises(ModelError, match=r'refused Snake "snake".*op packages'):
        await prepare(path, target)
    with pytest.raises(InputError, match="loaded by its path"):
        await prepare(path.read_bytes(), target)
    with pytest.raises(ModelError, match="not a model library: it has no QnnModel_composeGraphs"):
        await prepare(target.system_library, target)
    path.write_bytes(b"MZ" + bytes(range(256)))
    with pytest.raises(ModelError, match=r"cannot be loaded as a model library.*built for linux"):
        await prepare(path, target)
