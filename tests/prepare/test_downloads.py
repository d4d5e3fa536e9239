"""ZIP archives and folders that hold a model, and Qualcomm's files that are not models."""

import asyncio
import hashlib
import io
import os
import random
import struct
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn import ModelError
from aioqnn._cache import folder as cache
from aioqnn._prepare import downloads
from aioqnn._prepare.load import prepare
from aioqnn.cli.app import invoke
from tests.support import models

CLUTTER = {
    "__MACOSX/job/._model.onnx": b"\0\5\26\7",
    "job/.DS_Store": b"",
    "job/metadata.json": b"{}",
    "job/compiled at 12:30.log": b"",
    "job/labels.bin": b"cat\ndog\n",
}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content.read_bytes() if isinstance(content, Path) else content)
    return data.getvalue()


def saved(path, files):
    path.write_bytes(zipped(files))
    return path


@pytest.fixture
def wrapper(compiled):
    names = {"job/model.onnx": "external.onnx", "job/external_qnn.bin": "external_qnn.bin"}
    return {"job/": b"", **CLUTTER, **{name: compiled / file for name, file in names.items()}}


async def check_runs(source, model, backend):
    inputs = model.sample()
    outputs = await (await backend.load(source)).graph().execute(inputs)
    np.testing.assert_allclose(outputs["y"], model.reference(inputs)["y"], atol=0.05)


def zipped_without_flag(files, encoding):
    """As most ZIP tools write names: as bytes, with nothing to say which encoding they are in."""
    names = {f"{at}".ljust(len(name.encode(encoding)), "~"): name for at, name in enumerate(files)}
    data = zipped({stand_in: files[name] for stand_in, name in names.items()})
    for stand_in, name in names.items():
        data = data.replace(stand_in.encode(), name.encode(encoding))
    return data


@pytest.mark.parametrize(
    ("form", "packing"),
    [
        ("NFC", "flagged"),
        ("NFC", "utf-8"),
        ("NFC", "cp437"),
        ("NFD", "flagged"),
        ("NFD", "utf-8"),
        ("NFD", "folder"),
    ],
)
async def test_accented_names_load_however_they_are_stored(tmp_path, form, packing):
    weights = "données.bin"
    options = {"save_as_external_data": True, "location": weights, "size_threshold": 0}
    model = models.matmul(tmp_path / "m.onnx", **options)
    files = {
        "été/modèle.onnx": model.path,
        f"été/{weights}": tmp_path / weights,
        "été/._modèle.onnx": b"\0\5\26\7",
        "__MACOSX/été/._modèle.onnx": b"\0\5\26\7",
    }
    files = {unicodedata.normalize(form, name): content for name, content in files.items()}
    source = zipped(files)
    if packing == "folder":
        zipfile.ZipFile(io.BytesIO(source)).extractall(source := tmp_path / "unpacked")
    elif packing != "flagged":
        source = zipped_without_flag(files, packing)
    assert (await aioqnn.inspect(source)).name == unicodedata.normalize(form, "modèle")
    async with aioqnn.Backend() as backend:
        await check_runs(source, model, backend)


async def test_macos_notes_given_as_the_model_are_named(tmp_path):
    (path := tmp_path / "._model.onnx").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    with pytest.raises(ModelError, match=r"macOS keeps about another file.*lacks the"):
        await aioqnn.inspect(path)


@pytest.mark.parametrize("kind", ["wrapper", "binary"])
async def test_a_compiled_download_loads_zipped_or_not(kind, wrapper, compiled, tmp_path):
    files = wrapper if kind == "wrapper" else CLUTTER | {"job/model.bin": compiled / "bare.bin"}
    path, model = saved(tmp_path / "hub.zip", files), models.matmul(tmp_path / "m.onnx", 64)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "hub")
    async with aioqnn.Backend() as backend:
        for source in (path, path.read_bytes(), tmp_path / "hub", tmp_path / "hub" / "job"):
            await check_runs(source, model, backend)
            assert (await aioqnn.inspect(source)).soc == "SC8380XP"
    assert [entry.name for entry in cache.entries()] == ["hub"]


async def test_onnx_with_external_data_compiles_while_its_entry_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOQNN_CACHE_LIMIT", "1")
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    model = models.matmul(tmp_path / "m.onnx", 64, **external)
    files = {f"job/m.onnx/{name}": tmp_path / name for name in ("m.onnx", "weights.bin")}
    async with aioqnn.Backend() as backend:
        await check_runs(saved(tmp_path / "hub.zip", files), model, backend)
    assert os.name == "nt" or [entry.backend for entry in cache.entries()] == ["htp"]


async def test_loads_at_once_share_one_entry_that_clear_removes(wrapper, tmp_path, target):
    path = saved(tmp_path / "hub.zip", wrapper)
    loaded = await asyncio.gather(*(prepare(path, target) for _ in range(6)))
    assert sum(any(name == "store" for name, *_ in model.stages) for model in loaded) == 1
    [entry] = cache.clear()
    assert entry.size > loaded[0].binary.size
    assert not list(cache.folder().iterdir())
    expected = wrapper["job/external_qnn.bin"].read_bytes()
    assert all(b"".join(model.binary.chunks()) == expected for model in loaded)


async def test_a_cache_that_cannot_be_written(wrapper, cache_folder, target):
    cache_folder.touch()
    with pytest.warns(RuntimeWarning, match="every load will unpack it again"):
        assert (await prepare(zipped(wrapper), target)).info.soc == 60


async def test_sha256_is_the_archives(wrapper, target):
    data = zipped(wrapper)
    with pytest.raises(ModelError, match="has SHA-256"):
        await prepare(data, target, sha256="0" * 64)
    assert not cache.entries()
    await prepare(data, target, sha256=hashlib.sha256(data).hexdigest())


def test_the_commands_take_them(wrapper, compiled, tmp_path):
    path = saved(tmp_path / "hub.zip", wrapper)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "hub")
    for source in (str(path), str(tmp_path / "hub")):
        assert invoke(["inspect", source]) == 0
        assert invoke(["profile", source, "--runs", "1"]) == 0
        assert invoke(["compile", source, "-o", str(tmp_path / "out.bin")]) == 0
        assert (tmp_path / "out.bin").read_bytes() == (compiled / "bare.bin").read_bytes()


async def test_hidden_folders_do_not_use_up_the_search(compiled, tmp_path, target, monkeypatch):
    monkeypatch.setattr("aioqnn._model.source._MOST_FOLDERS", 2)
    for name in (*(f".{n}" for n in range(20)), "binary"):
        (tmp_path / "hub" / name).mkdir(parents=True)
    (tmp_path / "hub/binary/m.bin").write_bytes((compiled / "bare.bin").read_bytes())
    assert (await prepare(tmp_path / "hub", target)).name == "m"


def test_the_command_for_zipped_onnx_names_no_member(compiled, tmp_path, capsys):
    path = saved(tmp_path / "m.zip", {"model.onnx": compiled / "plain.onnx"})
    assert invoke(["inspect", str(path)]) == 0
    assert "aioqnn bench MODEL" in capsys.readouterr().out


async def test_what_is_not_one_model(wrapper, compiled, tmp_path, target):
    binary = compiled / "bare.bin"
    for number, (cause, files) in enumerate(
        {
            "language model.*open_generator": {"x/genie_config.json": b"{}", "x/1.bin": binary},
            r"several models.*a\.bin, b\.bin": {"a.bin": binary, "b.bin": binary},
            r"several models.*job/model\.onnx, other\.bin": wrapper | {"other.bin": binary},
            r"external_qnn\.bin.*(not beside it|is missing)": {"m.onnx": wrapper["job/model.onnx"]},
            r"Load one of the model files in it: libm\.so": {"libm.so": b"\x7fELF"},
        }.items()
    ):
        with zipfile.ZipFile(path := saved(tmp_path / "hub.zip", files)) as archive:
            archive.extractall(folder := tmp_path / str(number))
        for source in (path, folder):
            with pytest.raises(ModelError, match=cause):
                await prepare(source, target)


@pytest.mark.parametrize("name", ["../out.bin", "/out.bin", "a\\..\\..\\b.bin", "C:b", "a/C:b.bin"])
async def test_a_name_that_leaves_the_folder(name, compiled, target):
    with pytest.raises(ModelError, match="outside its folder"):
        await prepare(zipped({name: compiled / "bare.bin"}), target)
    assert not cache.entries()


async def test_limits(target, monkeypatch):
    monkeypatch.setattr(downloads, "_SMALL", 1000)
    for cause, data in {
        "1,001 files, over the limit": zipped({f"{n}.bin": b"" for n in range(1001)}),
        "unpacks to 1,000,000 bytes, over the limit": zipped({"m.bin": bytes(10**6)}),
        "another way than Deflate": zipped({"m.bin": b"1"}, zipfile.ZIP_BZIP2),
    }.items():
        with pytest.raises(ModelError, match=cause):
            await prepare(data, target)
    assert not cache.entries()


async def test_a_damaged_archive_raises_only_our_errors(cache_folder):
    rng, original = random.Random(0), zipped({"job/model.bin": b"not a model" * 9})
    for _ in range(200):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.choice((0, 1, 0xFF, rng.randrange(256)))
        with pytest.raises(ModelError):
            await aioqnn.inspect(data)
    assert {path.suffix for path in cache_folder.iterdir()} == {".qnn"}


def tarred(name, format):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=format) as archive:
        (info := tarfile.TarInfo(name)).mtime = 1.5 if format == tarfile.PAX_FORMAT else 1
        archive.addfile(info)
    return data.getvalue()


async def test_qualcomms_other_files_are_named():
    metadata = b"converter-command=snpe-onnx-to-dlc\nconverter-version=1.61.0.3358\n"
    for cause, data in (
        (r"SNPE 1\.61\.0\.3358", zipped({"dlc.metadata": metadata, "model": b"\xd5\n"})),
        ("converter's weights archive", tarred("conv1_weight.raw", tarfile.GNU_FORMAT)),
        ("converter's weights archive", tarred("conv1_weight.raw", tarfile.PAX_FORMAT)),
        ("is an archive", tarred("model.onnx", tarfile.GNU_FORMAT)),
        # Its first byte is also an ONNX model's.
        ("binary profiling log", (struct.pack("<II", 0x108, 12) + bytes(0x104)) * 2),
    ):
        with pytest.raises(ModelError, match=cause):
            await aioqnn.inspect(data)
