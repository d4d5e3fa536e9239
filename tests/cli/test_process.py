"""What holds for every command: its streams, its exit status, and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import aioqnn as package
from aioqnn.cli import terminal
from tests.conformance.controller import PATIENCE, block_until
from tests.product.processes import environment, python
from tests.support import models, needs

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and terminals")


def start(*words, variables=None, **streams):
    command = [sys.executable, "-m", "aioqnn", *map(str, words)]
    return subprocess.Popen(
        command,
        env=environment(**variables or {}),
        # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=None
        if os.name == "nt"
        else lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    )


def test_version_and_usage(aioqnn):
    assert aioqnn("--version").out == f"aioqnn {package.__version__}\n"
    assert aioqnn("--help").status == 0
    assert aioqnn("rnu").status == 2


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["inspect", "page.bin"], 3, "HTML"),
        (["bench", "gone.onnx"], 3, "does not exist"),
        (["bench", "page.bin", "--backend", "npu"], 4, "neither a backend's name"),
        (["cache", "trim", "lots"], 2, "not a size"),
    ],
)
def test_an_error_is_a_message_and_a_status(aioqnn, words, status, message):
    Path("page.bin").write_text("<!DOCTYPE html><html>Sign in</html>")
    done = aioqnn(*words)
    assert (done.status, done.out) == (status, "")
    assert done.err.startswith("error: ")
    assert message in done.err
    assert "Traceback" not in done.err


def test_a_failure_of_the_device_has_its_own_status(aioqnn, matmul, conformance):
    conformance.fail("execute", 6001)
    done = aioqnn("bench", matmul.path, "--backend", conformance.path, "--warmup", 0, "-c", 4)
    assert (done.status, done.out) == (5, "")
    assert "run matmul" in done.err


def test_names_cannot_drive_the_terminal(capsys):
    terminal.print_table(["name"], [["\x1b[2J[bold]x:smile:"]])
    assert capsys.readouterr().out == "name\n\\x1b[2J[bold]x:smile:\n"


def test_without_typer_the_extra_is_named():
    done = python("-c", "import sys; sys.modules['typer'] = None; import aioqnn.cli as c; c.main()")
    assert done.returncode == 4
    assert 'pip install ".[cli]"' in done.stderr


def test_stdout_is_json_in_spite_of_libraries_and_exporters(matmul):
    noisy = {"AIOQNN_LIBRARY_PATH": needs.old_sdk(), "OTEL_TRACES_EXPORTER": "console"}
    for variables in ({}, noisy):
        done = python("-m", "aioqnn", "bench", matmul, "--seconds", "0", "--json", **variables)
        assert json.loads(done.stdout)["emulated"] is True
    assert "qnn.execute matmul" in done.stderr


def test_a_stdout_that_is_not_unicode_loses_nothing():
    code = "from aioqnn.cli import terminal as t; t.reserve_stdout(); t.say('a \\u6a21')"
    assert python("-c", code, PYTHONIOENCODING="ascii").stdout == "a \\u6a21\n"


@posix
def test_progress_shows_on_a_terminal(matmul):
    import pty

    screen, stderr = pty.openpty()
    words = ["bench", matmul.path, "--seconds", 0, "--json"]
    with start(*words, variables={"TERM": "xterm"}, stderr=stderr) as process:
        os.close(stderr)
        shown = b""
        with open(screen, "rb", 0) as lines:
            while b"3/3" not in shown:
                shown += lines.read(4096)
            assert json.load(process.stdout)["results"]
    assert b"Loading matmul.onnx" in shown


@posix
def test_ctrl_c_does_not_wait_for_a_hung_device(matmul, conformance, tmp_path):
    np.save(tmp_path / "x", np.eye(8))
    script = f"""
import threading
conformance.hang("execute")
def tell():
    block_until(conformance.holding)
    open({str(tmp_path / "hung")!r}, "w").close()
threading.Thread(target=tell, daemon=True).start()
"""
    words = ["run", matmul.path, tmp_path / "x.npy", "--backend", conformance.path]
    with start(*words, variables=conformance.environment(script)) as process:
        block_until((tmp_path / "hung").exists)
        process.send_signal(signal.SIGINT)
        # Closing would wait 10 s for the device, and then warn.
        assert process.communicate(timeout=PATIENCE) == (b"", b"")
    assert process.returncode == 130


@posix
def test_ctrl_c_does_not_wait_for_an_input_that_never_comes(matmul, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    # Opening returns once the command is reading.
    with start("run", matmul.path, pipe) as process, pipe.open("wb"):
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130


@posix
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_compiler_and_leaves_no_file(tmp_path, number, status):
    model = models.mlp(tmp_path / "slow.onnx", layers=8, n=512)
    (scratch := tmp_path / "scratch").mkdir()
    variables = {"TMPDIR": scratch, "AIOQNN_CACHE_DIR": scratch}
    with start("compile", model.path, "-o", scratch / "new/m.bin", variables=variables) as process:
        block_until(lambda: list(scratch.glob("*/log")) and psutil.Process(process.pid).children())
        (compiler,) = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert process.communicate() == (b"", b"")
    assert process.returncode == status
    block_until(lambda: not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE)
    assert {path.name for path in scratch.iterdir()} <= {"aioqnn-digests.json"}  # the cache's own


def test_verbose_may_come_last():
    done = python("-m", "aioqnn", "cache", "trim", "lots", "--verbose")
    assert done.returncode == 2
    assert "Traceback" in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_stdout_is_one_error():
    with open("/dev/full", "w") as full, start("cache", "--json", stdout=full) as process:
        (line,) = process.communicate()[1].splitlines()
    assert (process.returncode, line) == (2, b"error: [Errno 28] No space left on device")
