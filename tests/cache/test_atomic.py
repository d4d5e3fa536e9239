"""A write that is cut short leaves the old file, and nothing beside it."""

import os
import subprocess
import sys

import pytest

from aioqnn._atomic import replacing

WRITE = """
import os, signal, sys, threading
from pathlib import Path
from aioqnn._atomic import replacing
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
begun = threading.Event()
def write():
    with replacing(Path(sys.argv[1])) as file:
        file.write(b"half")
        begun.set()
        threading.Event().wait()
threading.Thread(target=write, daemon=True).start()
begun.wait()
"""


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("named", "sys.exit(3)"),
        ("named", "signal.raise_signal(signal.SIGINT)"),
        ("named", "from aioqnn.cli.terminal import leave_now; leave_now()"),
        ("nameless", "signal.raise_signal(signal.SIGTERM)"),
    ],
)
def test_a_process_that_ends_while_a_worker_writes(kind, ending, tmp_path):
    if kind == "nameless":
        try:
            os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
        except (AttributeError, OSError):
            pytest.skip("this file system has no files without a name")
    (path := tmp_path / "model.bin").write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", WRITE + ending, path, kind], capture_output=True)
    assert done.returncode not in (0, 1), done.stderr
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("lacking", [None, "O_TMPFILE", "link"])
def test_a_file_is_replaced_whole_or_not_at_all(lacking, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    if lacking == "link":
        monkeypatch.setattr(os, "link", refuse)
    elif lacking:
        monkeypatch.delattr(os, lacking, raising=False)
    (path := tmp_path / "model.bin").write_bytes(b"old")
    path.chmod(0o600)
    mode = path.stat().st_mode
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    with replacing(path) as file:
        file.write(b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"new")
    assert path.stat().st_mode == mode


def test_a_name_that_is_near_the_limit_in_bytes(tmp_path):
    path = tmp_path / ("\U0001f600" * 62)
    with replacing(path) as file:
        file.write(b"whole")
    assert path.read_bytes() == b"whole"
