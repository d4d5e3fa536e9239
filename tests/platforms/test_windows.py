"""Faults that show only on Windows: its child processes, its log encoding and its open files."""

import asyncio
import gc
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn._cache import folder as cache
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from aioqnn._subprocess import run as child
from tests.conformance import block_until
from tests.support import graphs, models

pytestmark = [
    pytest.mark.emulated("windows"),
    pytest.mark.skipif(sys.platform != "win32", reason="needs Windows"),
]

X = np.ones((8, 8), np.float32)


async def test_the_cause_is_read_from_onnx_runtimes_log(tmp_path):
    model = models.matmul(tmp_path / "model.onnx")
    with pytest.raises(aioqnn.ModelError, match="does not start") as caught:
        await prepare(model, await make_target(soc=9999))
    assert any("SetupBackend failed" in line for line in caught.value.log)
    assert "\0" not in str(caught.value)


async def test_the_cache_is_replaced_and_cleared_under_a_loaded_model(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(folder := tmp_path / "cache"))
    model = models.matmul(tmp_path / "model.onnx")
    async with aioqnn.Backend() as backend:
        context = await backend.load(model)
        [entry] = folder.iterdir()  # and no lock
        with aioqnn._atomic.replacing(entry) as file:
            file.write(b"another process's")
        assert entry.read_bytes() == b"another process's"
        entry.unlink()
        await context.save(tmp_path / "saved.bin")
        entry.write_bytes(b"in use")
        held = aioqnn._model.source.Source.of_file(entry).held(ours=True)
        assert [gone.path for gone in cache.clear()] == [entry]
        assert (cache.entries(), b"".join(held.chunks())) == ([], b"in use")
        outputs = await context.graph().execute(X)
    np.testing.assert_allclose(outputs["y"], X @ model.weights["w"], atol=0.01)
    del context, outputs, held
    gc.collect()
    assert [path.suffix for path in folder.iterdir()] == [".calls"]  # the later call wrote it


async def test_a_context_is_saved_over_the_file_that_it_was_loaded_from(tmp_path):
    path = tmp_path / "model.bin"
    async with aioqnn.Backend() as backend:
        product, total = [await graphs.binary(backend, one) for one in (graphs.matmul, graphs.add)]
        path.write_bytes(product)
        context = await backend.load(path)
        await context.save(path)
        assert await context.to_bytes() == path.read_bytes() == product
        await (await backend.load(total)).save(path)
        assert path.read_bytes() == total
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("closed", ["in its loop", "as the loop ends", "after its loop"])
def test_nothing_is_left_unclosed_on_the_proactor_loop(closed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        loop = asyncio.ProactorEventLoop()
        backend = loop.run_until_complete(aioqnn.Backend().__aenter__())
        if closed == "in its loop":
            loop.run_until_complete(backend.aclose())
        elif closed == "as the loop ends":
            asyncio.run(backend.aclose())
        loop.close()
        asyncio.run(backend.aclose())
        del backend, loop
        gc.collect()
    assert [str(warning.message) for warning in caught] == []


def outwait_ctrl_c(folder):
    """In the compile child."""
    (folder / "started").touch()
    block_until((folder / "pressed").exists)
    time.sleep(0.5)  # Windows delivers it on a new thread
    return "unharmed"


def press_ctrl_c_during_a_compile(folder):
    """In a process that has a console of its own."""
    import ctypes
    import signal
    import threading

    def press():
        while not (folder / "started").exists():
            time.sleep(0.05)
        os.kill(0, signal.CTRL_C_EVENT)
        block_until(lambda: heard)
        (folder / "pressed").touch()

    heard = []
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # it may have been turned off for us
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    threading.Thread(target=press, daemon=True).start()
    replies = []
    arguments = folder, "wait", outwait_ctrl_c, folder
    compiling = threading.Thread(target=lambda: replies.append(child.run(*arguments)))
    compiling.start()
    while compiling.is_alive():
        compiling.join(0.05)
    print(heard, replies)


def test_ctrl_c_reaches_the_application_and_not_the_compile_child(tmp_path):
    call = f"import {__name__} as t, sys; t.press_ctrl_c_during_a_compile(t.Path(sys.argv[1]))"
    done = subprocess.run(
        [sys.executable, "-c", call, tmp_path],
        input="",
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        creationflags=subprocess.CREATE_NO_WINDOW,
    )
    assert done.stdout.strip() == "[True] ['unharmed']", done.stderr
