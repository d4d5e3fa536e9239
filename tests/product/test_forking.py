"""The forks that stand in for aioqnn's children in the other tests behave as those do."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from aioqnn._subprocess import run as child
from tests.support import forking

pytestmark = pytest.mark.skipif(not forking.SUPPORTED, reason="needs Linux on x86-64")


def run(function, *args, **options):
    with child.scratch_folder() as scratch:
        return child.run(scratch, "test", function, *args, **options)


def test_forks_follow_the_caller_and_none_is_left(tmp_path, monkeypatch):
    with forking.forked_children():
        server = psutil.Process(run(os.getppid))
        assert server.ppid() == os.getpid()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("AIOQNN_TEST_WORD", "later")
        assert (run(os.getcwd), run(os.getenv, "AIOQNN_TEST_WORD")) == (os.getcwd(), "later")
        with pytest.raises(child.CrashError, match=r"crashed \(Aborted"):
            run(os.abort)
        with pytest.raises(child.CrashError, match="hung"):
            run(signal.pause, timeout=0.01)
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(run, [os.getpid] * 8))) == 8
        assert not server.children()
        monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
        assert run(os.getppid) == os.getpid()
    assert not server.is_running()
