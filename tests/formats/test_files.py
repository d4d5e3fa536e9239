"""Files that are not models, or not whole ones, get an error that says what they are."""

import gzip
import hashlib
import io
import os
import pickle
import shutil
import zipfile

import numpy as np
import onnx
import pytest

import aioqnn
from aioqnn import InputError, ModelError
from aioqnn._model.options import ModelOptions
from aioqnn._prepare.load import prepare
from tests.formats import provider
from tests.support import models, needs


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(name, b"content")
    return data.getvalue()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90\n"
NOT_MODELS = {
    "is empty": b"",
    "filled with zeros": bytes(100_000),
    "Git LFS pointer.*git lfs pull": LFS,
    "web page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html><title>Sign in</title>",
    "HTML or XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "JSON": b'{"error": "Invalid username or password."}',
    "TFLite": b"\x1c\0\0\0TFL3" + bytes(64),
    "ExecuTorch": b"\x1c\0\0\0ET12" + bytes(64),
    r"\.ort format": b"\x14\0\0\0ORTM" + bytes(64),
    "PyTorch checkpoint": pickle.dumps({"weight": 1}, protocol=2),
    "PyTorch file": zipped("model/data.pkl", "model/data/0"),
    "safetensors": b'\x80\x03\0\0\0\0\0\0{"w":{"dtype":1}}',  # starts as a pickle does
    "an archive. Unpack": gzip.compress(b"model"),
    "ZIP archive.*Load one of the model files in it: a.onnx, b.dlc": zipped("a.onnx", "b.dlc"),
    "ZIP archive.*holds no file that looks like a model": zipped("notes.txt"),
    "ZIP archive or DLC file that is truncated": zipped("model.onnx")[:-30],
    "is text.*Entry not found": b"Entry not found",
    "not a model that aioqnn knows.*PNG": b"\x89PNG\r\n\x1a\n",
}


@pytest.mark.parametrize("cause", NOT_MODELS)
async def test_what_is_not_a_model_is_named(cause, tmp_path, target):
    path = tmp_path / "model.onnx"
    path.write_bytes(NOT_MODELS[cause])
    for source, label in ((path, str(path)), (NOT_MODELS[cause], "given as bytes")):
        for attempt in (lambda one: prepare(one, target), aioqnn.inspect):
            with pytest.raises(ModelError, match=cause) as caught:
                await attempt(source)
            assert label in str(caught.value)


@pytest.mark.parametrize("name", ["plain.onnx", "embedded.onnx", "bare.bin"])
@pytest.mark.parametrize("kept", [0.001, 0.3, 0.999])
async def test_a_truncated_model(name, kept, compiled, target):
    data = (compiled / name).read_bytes()
    with pytest.raises(ModelError, match="truncated or damaged"):
        await prepare(data[: int(len(data) * kept)], target)


@pytest.mark.parametrize("name", ["plain.onnx", "embedded.onnx"])
async def test_an_unfinished_onnx_download(name, compiled, target):
    data = (compiled / name).read_bytes()
    with pytest.raises(ModelError, match="ends in zeros, as an unfinished download"):
        await prepare(data[: len(data) // 2].ljust(len(data), b"\0"), target)


async def test_an_unfinished_binary_never_crashes_or_loads_in_silence(compiled, target):
    data = (compiled / "bare.bin").read_bytes()
    for kept in (100, 6000, len(data) - 10_000):
        with pytest.raises(ModelError, match="unfinished download"):
            await prepare(data[:kept].ljust(len(data), b"\0"), target)
    with pytest.raises(ModelError, match="unfinished download"):  # a child tries it first
        await prepare(
            data[:100].ljust(len(data), b"\0"), target, options=ModelOptions(verify=False)
        )


async def test_a_sound_binary_that_ends_in_zeros_is_refused_unless_vouched_for(
    compiled, target, monkeypatch
):
    monkeypatch.setattr("aioqnn._prepare.load._SUSPECT_ZEROS", 1)
    path = compiled / "bare.bin"
    with pytest.raises(ModelError, match=r"unfinished download.*pass sha256= or verify=False"):
        await prepare(path, target)
    await prepare(path, target, sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    await prepare(path, target, options=ModelOptions(verify=False))
    wrapper = compiled / "external.onnx"  # whose checksum says nothing of the binary beside it
    with pytest.raises(ModelError, match=r"external_qnn\.bin ends in .* pass verify=False"):
        await prepare(wrapper, target, sha256=hashlib.sha256(wrapper.read_bytes()).hexdigest())


async def test_sha256(compiled, target):
    path = compiled / "bare.bin"
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert (await prepare(path, target, sha256=digest.upper())).name == "bare"
    with pytest.raises(ModelError, match=f"has SHA-256 {digest}, and {'a' * 64} was expected"):
        await prepare(path, target, sha256="a" * 64)
    with pytest.raises(InputError, match="64 hexadecimal digits"):
        await prepare(path, target, sha256=digest[:-1])


@needs.linux("symbolic links and mkfifo")
async def test_paths_that_lead_to_no_file(tmp_path, target):
    (tmp_path / "download" / "onnx").mkdir(parents=True)
    (tmp_path / "download" / "onnx" / "model.ONNX").touch()
    (tmp_path / "download" / "other.onnx").touch()
    (tmp_path / "detector.bin").touch()
    (tmp_path / "dangling").symlink_to("blob")
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {
        "download": "is a folder.* Load one of the model files in it: onnx/model.ONNX",
        "detecter.bin": 'does not exist. Did you mean "detector.bin"',
        "dangling": "is a link to blob, which does not exist",
        "pipe": "not a regular file",
        "detector.bin/inside": "cannot be read: Not a directory",
        "nul\0": "cannot be read",
    }.items():
        with pytest.raises(ModelError, match=cause):
            await prepare(tmp_path / name, target)
    with pytest.raises(ModelError, match="does not download"):
        await prepare("https://example.com/model.onnx", target)


async def test_sources_of_another_type(compiled, target):
    with pytest.raises(ModelError, match="give it as hf:"):
        await prepare("Xenova/all-MiniLM-L6-v2", target)
    with pytest.raises(InputError, match=r"not as BytesIO. .* its .read\(\)"):
        await prepare(io.BytesIO(), target)
    with pytest.raises(InputError, match=r"not as ModelProto. .* its .SerializeToString\(\)"):
        await prepare(onnx.load(compiled / "plain.onnx"), target)
    with pytest.raises(InputError, match="not as NoneType"):
        await prepare(None, target)


@pytest.mark.parametrize("name", ["MODEL.BIN", "model.onnx", "no suffix", "模型 é.tflite"])
async def test_a_name_does_not_matter(name, compiled, tmp_path, target):
    for original in ("bare.bin", "embedded.onnx"):
        shutil.copy(compiled / original, tmp_path / name)
        model = await prepare(str(tmp_path / name), target)
        assert model.name == model.graphs[0].name == (tmp_path / name).stem
        with model.binary.open() as view:
            assert view == (compiled / "bare.bin").read_bytes()


@pytest.mark.parametrize(
    "name", ["模型 é/Model.ORT", "caf\udce9/caf\udce9"]
)  # the second is not Unicode
@needs.linux("names that are not Unicode")
async def test_any_path_compiles(name, tmp_path, target):
    plain = tmp_path / "plain"
    plain.mkdir()
    models.matmul(plain / "m", 32, save_as_external_data=True, location="wé.data")
    path = tmp_path / name
    (plain.rename(path.parent) / "m").rename(path)
    model = await prepare(path, target)
    assert model.graphs[0].inputs[0].info.shape == (32, 32)
    model.name.encode()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, lambda b: np.frombuffer(b, "u4")])
async def test_bytes_of_any_kind(kind, compiled, target):
    data = (compiled / "bare.bin").read_bytes()
    given = kind(data)
    model = await prepare(given, target)
    if kind is bytearray:
        given.clear()  # it is neither pinned nor relied on
    with model.binary.open() as view:
        assert (model.name, view.readonly, view == data) == ("model", True, True)


async def test_a_model_holds_no_descriptor_and_notices_a_change(compiled, tmp_path, target):
    path = shutil.copy(compiled / "bare.bin", tmp_path)
    model = await prepare(path, target)
    with model.binary.open():
        pass
    process = pytest.importorskip("psutil").Process()
    assert path not in [one.path for one in process.open_files() + process.memory_maps()]
    with open(path, "ab") as file:
        file.write(b"\n")
    with pytest.raises(ModelError, match="has changed"), model.binary.open():
        pass
    os.unlink(path)
    with pytest.raises(ModelError, match="has gone"), model.binary.open():
        pass


async def test_a_binary_for_several_socs(compiled, tmp_path, target):
    model = provider.compile_to(compiled / "plain.onnx", tmp_path / "m.onnx", soc_model="57,69")
    for path in (model, tmp_path / "m_qnn.bin"):
        with pytest.raises(ModelError, match=r"several SoCs \(SM8650, SM8750\).* is for SC8380XP"):
            await prepare(path, target)


async def test_a_binary_for_another_backend_sdk_or_soc(compiled, target):
    path = compiled / "bare.bin"
    for change, sides in (
        ({"backend": "cpu", "backend_id": 3}, "for the HTP backend, and this is the CPU backend"),
        ({"build_id": "v2.9.0.1"}, f"QAIRT {target.build_id}, which is newer than .* v2.9.0.1"),
        ({"emulated": False, "soc": 93}, r"for SC8380XP \(SoC 60.* this device is QCS6490"),
    ):
        with pytest.raises(ModelError, match=sides):
            await prepare(path, target._replace(**change))
    for change in ({"soc": 57}, {"build_id": "v2.100.0"}, {"emulated": False, "soc": None}):
        assert (await prepare(path, target._replace(**change))).info.soc == 60
