"""The compile child: how many run, and whose fault it is when one cannot."""

import asyncio
import errno
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

import aioqnn
from aioqnn import InputError, ModelError, UnsupportedError
from aioqnn._prepare.load import prepare
from tests.formats.compilers import PREPARE, ended, until
from tests.support import models
from tests.support.models import node

pytestmark = pytest.mark.new_children
posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX")


async def test_loads_past_the_bound_wait_without_a_thread(tmp_path, target, stuck, monkeypatch):
    from aioqnn._subprocess import limit as turns

    monkeypatch.syspath_prepend(stuck.folder)
    monkeypatch.setattr(turns, "MOST_AT_ONCE", 2)
    a, b, c, d = (models.matmul(tmp_path / name, seed=ord(name)) for name in "abcd")
    tasks = [asyncio.create_task(prepare(a, target)) for _ in range(3)]
    await until(lambda: len(turns._waiting) == 2)  # one model takes one turn
    tasks.append(asyncio.create_task(prepare(b, target)))
    await until(lambda: len(stuck.processes()) == 2)
    first = stuck.processes()
    last = [asyncio.create_task(prepare(model, target)) for model in (c, d)]
    await until(lambda: len(turns._waiting) == 4)
    assert len(compiling_threads()) == len(stuck.processes()) == 2

    last[0].cancel()
    tasks[-1].cancel()
    await until(lambda: len(stuck.processes()) == 3)
    assert sum(map(ended, first)) == 1
    for task in tasks + last:
        task.cancel()
    await asyncio.gather(*tasks, *last, return_exceptions=True)
    await until(lambda: not compiling_threads())
    assert not turns._waiting and not turns._running


def compiling_threads():
    def compiles(frame):
        return frame and (frame.f_code.co_filename.endswith("cached.py") or compiles(frame.f_back))

    frames = sys._current_frames().items()
    return [
        number for number, frame in frames if number != threading.get_ident() and compiles(frame)
    ]


async def test_the_users_modules_do_not_shadow_the_childs(compiled, target, tmp_path, monkeypatch):
    for name in ("resource", "json", "pickle", "signal", "types", "re"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert (await prepare(compiled / "plain.onnx", target)).cache == "miss"


def test_a_script_beside_a_secrets_py(compiled, tmp_path):
    (tmp_path / "secrets.py").write_text("raise KeyError('API_KEY')")
    (tmp_path / "app.py").write_text(PREPARE)
    command = [sys.executable, tmp_path / "app.py", compiled / "plain.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["miss"], done.stderr


@posix
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo unknown option; exit 2", "(?s)ended with status 2.*unknown option"),
        ("exit 0", "ended with status 0"),
        ("exec cat", "did not answer"),
        (None, "No such file"),
    ],
)
async def test_an_executable_that_is_not_python(
    script, cause, compiled, target, tmp_path, monkeypatch
):
    program = tmp_path / "server"
    if script:
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    if script == "exec cat":
        monkeypatch.setattr("aioqnn._subprocess.run._START_SECONDS", 0)
    monkeypatch.setattr(sys, "executable", str(program))
    with pytest.raises(UnsupportedError, match=cause) as caught:
        await prepare(compiled / "plain.onnx", target)
    assert f"sys.executable ({program})" in str(caught.value)


@pytest.mark.parametrize(
    ("where", "code"),
    [
        ("subprocess.Popen", errno.EAGAIN),
        ("subprocess.Popen", errno.ENOMEM),
        ("subprocess.Popen", errno.EMFILE),
        ("pathlib.Path.touch", errno.EMFILE),
    ],
)
async def test_a_limit_of_the_system_is_named(where, code, compiled, target, monkeypatch):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(where, refuse)
    with pytest.raises(aioqnn.QnnError, match=f"{os.strerror(code)}. Raise the process's limits"):
        await prepare(compiled / "plain.onnx", target)


@posix
async def test_a_deleted_working_folder(compiled, target, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    shutil.copy(compiled / "plain.onnx", tmp_path)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    folder.rmdir()
    assert (await prepare(compiled / "plain.onnx", target)).cache == "miss"
    for relative in ("plain.onnx", "../plain.onnx"):
        with pytest.raises(ModelError, match="working folder has been deleted"):
            await prepare(relative, target)
    monkeypatch.setenv("AIOQNN_CACHE_DIR", "cache")
    with pytest.raises(ModelError, match="working folder has been deleted"):
        await prepare(compiled / "plain.onnx", target)


@posix
@pytest.mark.parametrize("room", [100, 16_000])
def test_a_full_temporary_folder(room, compiled, scratch):
    # Filling a disk takes a mount, and a limit on the size of files fails the same writes.
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    command = [sys.executable, "-B", "-c", limit + PREPARE, compiled / "plain.onnx"]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    errors = subprocess.run(command, capture_output=True, text=True, env=environment).stderr
    assert f"ModelError: the temporary folder {scratch}" in errors
    assert not any(scratch.iterdir())


@pytest.mark.parametrize(
    ("shapes", "error", "cause"),
    [
        ({"x": ("n", 2**14)}, InputError, r'input "x" .*\(65536, 16384\).* 4,294,967,296 bytes'),
        ({"y": ("n", "n")}, InputError, 'output "y" .* smaller dims'),
        ({"a": ("n", "n")}, InputError, 'tensor "a"'),
        ({"x": ("n", 1), "y": (2**30, 2)}, ModelError, 'output "y" .* Export'),
    ],
)
async def test_a_tensor_past_32_bits_is_refused(
    shapes, error, cause, tmp_path, target, monkeypatch
):
    monkeypatch.setattr(sys, "executable", "")  # before any child
    x, a, y = (shapes.get(name, ("n", 1)) for name in "xay")
    nodes = [node("Relu", "x", "a"), node("Exp", "a", "y")]
    model = onnx.load(models.build(tmp_path / "m", nodes, {"x": ("f4", x)}, {"y": ("f4", y)}).path)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, a))
    with pytest.raises(error, match=cause):
        await prepare(model.SerializeToString(), target, dims={"n": 2**16})


async def test_an_inner_tensor_that_the_file_does_not_note_is_refused_too(tmp_path):
    nodes = [
        node("Shape", "x", "sizes"),
        node("Reshape", "x sizes", "same"),
        node("Transpose", "same", "row"),
        node("Mul", "x row", "square"),
        node("Softmax", "square", "weights"),
        node("MatMul", "weights x", "y"),
    ]
    column = ("f4", ("n", 1))
    model = models.build(tmp_path / "m.onnx", nodes, {"x": column}, {"y": column}, opset=11)
    with pytest.raises(InputError, match=r'tensor "square" .*\(100000, 100000\)'):
        async with aioqnn.open_graph(model, dims={"n": np.int64(100_000)}):
            pass


EXITS_DURING_CLEANUP = """
import os, threading
from aioqnn._subprocess.run import scratch_folder

def work():
    with scratch_folder() as folder:
        (folder / "log").touch()

def unlink(*arguments, unlink=os.unlink, **options):
    if threading.current_thread() is worker and arguments[0].endswith("log"):
        removing.set()
        threading.Event().wait()
    unlink(*arguments, **options)

worker, removing, os.unlink = threading.Thread(target=work, daemon=True), threading.Event(), unlink
worker.start()
assert removing.wait(60)
"""


def test_an_exit_finishes_the_removal_of_a_scratch_folder(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", EXITS_DURING_CLEANUP], env=environment, check=True)
    assert not [*tmp_path.iterdir()]
