import asyncio
import errno
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn import InputError, ModelError, Quantization, TensorInfo
from aioqnn._cache import folder as cache
from aioqnn._cache.entry import read as read_entry
from aioqnn._model.interface import Port
from aioqnn._prepare.compile import Compiled
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from aioqnn._subprocess.messages.record import Record
from aioqnn.options import HtpOptions
from tests.formats.compilers import PREPARE, ended, until
from tests.support import models


@pytest.fixture
def quick(compiled, monkeypatch):
    """Where the cache is the subject, every compile gives the shared MatMul at once."""
    shared = read_entry(next((compiled / "cache").glob("*.qnn")))
    built = Compiled(shared, Record.in_notes(shared.notes), is_new=True)
    monkeypatch.setattr("aioqnn._prepare.compile._compile_onnx", lambda *_: built)


def start(model, **environment):
    command = [sys.executable, "-c", PREPARE, model]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)


async def test_the_key_is_the_content_and_the_settings(tmp_path, target, compiled, request):
    model = models.matmul(tmp_path / "m.onnx", rows="rows")

    async def outcome(source=model, target=target, rows=1, **more):
        return (await prepare(source, target, dims={"rows": rows}, **more)).cache

    first = await prepare(model, target, dims={"rows": 1})
    times = {name: (start, end) for name, start, end in first.stages}
    assert first.cache == "miss"
    assert times["hash"][1] <= times["compile"][0] <= times["compile.onnx"][0]
    assert times["compile.onnx"][1] <= times["compile"][1] <= times["store"][0]
    request.getfixturevalue("quick")
    assert await outcome(model.path.read_bytes()) == "hit"
    assert await outcome(shutil.copy(model, tmp_path / "renamed")) == "hit"
    assert await outcome(target=await make_target(options=HtpOptions(performance="burst"))) == "hit"
    assert await outcome(rebuild=True) == "miss"
    assert await outcome(rows=2) == "miss"
    assert await outcome(target=target._replace(soc=57)) == "miss"
    assert await outcome(target=target._replace(build_id="v2.99.0")) == "miss"
    assert await outcome(target=await make_target(options=HtpOptions(vtcm_mb=2))) == "miss"
    assert len(cache.entries()) == 5


async def test_external_weights_are_part_of_the_key(tmp_path, target):
    model = models.matmul(tmp_path / "m.onnx", 32, save_as_external_data=True, location="m.data")
    weights = tmp_path / "m.data"
    async with aioqnn.Backend() as backend:
        for w in (model.weights["w"], -model.weights["w"]):
            weights.write_bytes(w.tobytes())
            outputs = await (await backend.load(model)).graph().execute(np.eye(32))
            np.testing.assert_allclose(outputs["y"], w, 1e-6)
    weights.write_bytes(bytes(100))
    with pytest.raises(ModelError, match=r"m\.data has 100 bytes, .* needs 4,096"):
        await prepare(model, target)
    weights.unlink()
    with pytest.raises(ModelError, match=r"keeps its weights in .*m\.data, which is missing"):
        await prepare(model, target)


@pytest.mark.usefixtures("quick")
async def test_a_damaged_entry_is_rebuilt(compiled, target, caplog):
    first = await prepare(compiled / "plain.onnx", target)
    [entry] = cache.entries()
    good = entry.path.read_bytes()
    flipped = good[:9000] + bytes([good[9000] ^ 1]) + good[9001:]
    for damaged in (flipped, good.replace(b"FullyConnected", b"FullyConnectef"), good[:-1], b""):
        entry.path.write_bytes(damaged)
        model = await prepare(compiled / "plain.onnx", target)
        assert (model.cache, model.graphs) == ("miss", first.graphs)
    assert caplog.text.count("is damaged. It is being rebuilt") == 4
    assert (await prepare(compiled / "plain.onnx", target)).cache == "hit"


def test_version_1_of_an_entry_stays_readable():
    binary, [graph], *_ = read_entry(Path(__file__).with_name("entry-v1.qnn"))
    assert b"".join(binary.chunks()) == b"not a real binary"
    quantization = Quantization((0.5, 0.25), (3, 4), 1)
    assert graph.inputs == (
        Port(TensorInfo("x:0", (1, 2), np.float32, np.uint8, quantization), "x_0"),
        Port(TensorInfo("unused", (), np.int64, np.int64), None),
    )
    assert graph.ops == {"conv_token_1": ("conv", "Conv2d"), "other": ("other", None)}


@pytest.mark.parametrize("trouble", ["not a folder", "read-only", "full"])
@pytest.mark.usefixtures("quick")
async def test_a_cache_that_cannot_be_written(trouble, tmp_path, cache_folder, monkeypatch):
    def refuse(*_, **__):
        code = errno.ENOSPC if trouble == "full" else errno.EROFS
        raise OSError(code, os.strerror(code))

    # Permissions do not stop root, and filling a disk takes a mount.
    if trouble == "not a folder":
        cache_folder.touch()
    elif trouble == "full":
        monkeypatch.setattr("aioqnn._atomic._replace", refuse)
    else:
        monkeypatch.setattr("filelock.FileLock.acquire", refuse)
        monkeypatch.setattr("aioqnn._cache.entry.replacing", refuse)
        monkeypatch.setattr("aioqnn._cache.histories.replacing", refuse)
    model = models.matmul(tmp_path / "m.onnx", 64)
    with pytest.warns(RuntimeWarning, match="cannot be kept in .*AIOQNN_CACHE_DIR"):
        async with aioqnn.open_graph(model) as graph:
            np.testing.assert_allclose(
                (await graph.execute(np.eye(64)))["y"], model.weights["w"], 1e-6
            )
    assert not list(cache_folder.glob("*"))


@pytest.mark.usefixtures("quick")
async def test_the_least_recently_used_are_evicted(tmp_path, target, cache_folder, monkeypatch):
    a, b, c = (models.matmul(tmp_path / name, seed=ord(name)) for name in "abc")
    for model in (a, b, a):
        await prepare(model, target)
    first, second = cache.entries()
    assert (first.name, first.backend, first.soc, second.name) == ("a", "htp", "SC8380XP", "b")
    assert cache.entries() == [first, second]  # listing is not a use
    monkeypatch.setenv("AIOQNN_CACHE_LIMIT", f"{first.size * 2.5 / 1000}kB")
    await prepare(c, target)
    assert [entry.name for entry in cache.entries()] == ["c", "a"]
    monkeypatch.setenv("AIOQNN_CACHE_LIMIT", "1")
    with (await prepare(b, target)).binary.open():
        assert [entry.name for entry in cache.entries()] == ["b"]

    others = {cache_folder / name for name in ("notes.qnn", f"{first.key}.01.part")}
    abandoned = cache_folder / f"{first.key}.02.part"
    for path in (*others, abandoned):
        path.touch()
    os.utime(abandoned, (0, time.time() - 7200))
    assert [entry.name for entry in cache.clear()] == ["b"]
    assert set(cache_folder.iterdir()) == others


def test_sizes(monkeypatch):
    sizes = [cache.parse_size(text) for text in ("0", "12 b", "500MB", "1.5 GiB", "2g")]
    assert sizes == [0, 12, 500_000_000, 3 << 29, 2_000_000_000]
    monkeypatch.setenv("AIOQNN_CACHE_LIMIT", "lots")
    with pytest.raises(InputError, match='AIOQNN_CACHE_LIMIT is "lots"'):
        cache.limit()


@pytest.mark.parametrize("after", ["trim", "mark_used", "prepare"])
@pytest.mark.usefixtures("quick")
async def test_an_entry_may_be_evicted_at_any_moment(after, compiled, target, monkeypatch):
    def evict():
        for path in cache.folder().glob("*.qnn"):
            with suppress(PermissionError):  # Windows keeps a file that is held
                path.unlink()

    def evicting(*args, **options):
        original(*args, **options)
        evict()

    if after != "trim":
        shutil.copytree(compiled / "cache", cache.folder())
    if after != "prepare":
        original = getattr(cache, after)
        monkeypatch.setattr(cache, after, evicting)
    model = await prepare(compiled / "plain.onnx", target)
    assert model.cache == ("miss" if after == "trim" else "hit")
    evict()
    with model.opener()() as view:
        assert len(view) == (compiled / "bare.bin").stat().st_size


async def test_eight_loads_at_once_with_a_tiny_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOQNN_CACHE_LIMIT", "1")
    built = [models.matmul(tmp_path / f"{seed}.onnx", seed=seed % 4) for seed in range(8)]
    async with aioqnn.Backend() as backend:
        contexts = await asyncio.gather(*map(backend.load, built))
        for model, context in zip(built, contexts, strict=True):
            outputs = await context.graph().execute(np.eye(8))
            np.testing.assert_allclose(outputs["y"], model.weights["w"], 1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are Linux's")
def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("AIOQNN_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.folder() == tmp_path / ".cache" / "aioqnn"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert cache.folder() == tmp_path / "other" / "aioqnn"


async def test_processes_and_tasks_that_want_one_model_compile_it_once(
    compiled, target, cache_folder
):
    path = compiled / "plain.onnx"
    with start(path) as one, start(path) as other:
        here = await asyncio.gather(*(prepare(path, target) for _ in range(3)))
        outcomes = [process.communicate()[0].split()[-1].decode() for process in (one, other)]
    assert sorted(outcomes + [model.cache for model in here]) == ["hit"] * 4 + ["miss"]
    assert len(list(cache_folder.iterdir())) == 1
    for model in here:
        with model.binary.open() as view:
            assert len(view) == (compiled / "bare.bin").stat().st_size


async def test_a_process_killed_halfway_leaves_a_sound_cache(
    compiled, target, stuck, scratch, cache_folder
):
    search = os.pathsep.join([str(stuck.folder), *sys.path])
    with start(compiled / "plain.onnx", PYTHONPATH=search) as process:
        compiler = await stuck.started()
        waiting = asyncio.create_task(prepare(compiled / "plain.onnx", target))
        process.kill()
    assert (await waiting).cache == "miss"
    await until(lambda: ended(compiler) and not any(scratch.iterdir()))
    assert len(list(cache_folder.iterdir())) == 1


async def test_a_stopped_process_does_not_hold_others_for_ever(
    compiled, target, stuck, monkeypatch
):
    monkeypatch.setattr("aioqnn._cache.store._LOCK_SECONDS", 0)
    search = os.pathsep.join([str(stuck.folder), *sys.path])
    with start(compiled / "plain.onnx", PYTHONPATH=search) as process:
        try:
            await stuck.started()
            assert (await prepare(compiled / "plain.onnx", target)).cache == "miss"
        finally:
            process.kill()


async def test_a_killed_compiler_is_reported(compiled, target, stuck, monkeypatch):
    monkeypatch.syspath_prepend(stuck.folder)
    task = asyncio.create_task(prepare(compiled / "plain.onnx", target))
    (await stuck.started()).kill()
    with pytest.raises(ModelError, match="was killed, perhaps because the machine ran out of mem"):
        await task
    assert not cache.entries()


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_cancelling_ends_the_child(
    loop, compiled, target, stuck, scratch, cache_folder, monkeypatch
):
    monkeypatch.syspath_prepend(stuck.folder)

    async def main():
        async with anyio.create_task_group() as group:
            for _ in ("compiling", "waiting for the lock"):
                group.start_soon(prepare, compiled / "plain.onnx", target)
            compiler = await stuck.started()
            group.cancel_scope.cancel()
        await until(lambda: not compiler.is_running() and not any(scratch.iterdir()))
        await until(lambda: not any(cache_folder.iterdir()))

    anyio.run(main, backend=loop)
    assert len(stuck.processes()) == 1
