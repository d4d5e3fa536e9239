"""Starts aioqnn's compile children as forks of a process that has loaded their libraries.

A new process spends a second on imports, and a small model takes a tenth of that. A fork runs
aioqnn's own `child.serve` for a number of turns, or until it crashes.
"""

import gc
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from aioqnn._subprocess import run as child


def fork_children(turns: int) -> None:
    """Make aioqnn start its compile children as forks, each of which serves `turns` requests.

    Call it before this process starts threads, and then load one model at a time. The first model
    must compile without a crash, and be loaded with ``verify=False``: a fork hangs once the
    emulator has run.
    """
    ours, theirs = Pipe()
    if not os.fork():
        try:
            ours.close()
            _serve(theirs, turns)
        except (EOFError, OSError):  # the caller has ended
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    theirs.close()
    child._start = lambda scratch, doing: _Child(ours, scratch)


def _serve(caller: Connection, turns: int) -> None:
    child.terminate = lambda status: None
    child.spawn = lambda *_: True  # the connection tells when the caller has gone
    _take_turn(caller)  # which leaves everything loaded
    gc.freeze()
    caller.send(0)
    while True:
        if not (process := os.fork()):
            os.setsid()
            for _ in range(turns - 1):
                _take_turn(caller)
                caller.send(0)
            _take_turn(caller)
            os._exit(0)
        caller.send(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))


def _take_turn(caller: Connection) -> None:
    scratch = caller.recv()
    caller.send(os.getpid())
    os.dup2(request := recv_handle(caller), 0)
    os.close(request)
    with (scratch / "log").open("wb") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.argv[1:] = [str(scratch)]
    child.serve()


class _Child:
    """As much of a `Popen` as aioqnn uses."""

    def __init__(self, server: Connection, scratch: Path) -> None:
        server.send(scratch)
        self._server, self._process, self._status = server, server.recv(), None
        theirs, ours = os.pipe()  # the request goes by standard input
        send_handle(server, theirs, self._process)
        os.close(theirs)
        self.stdin = os.fdopen(ours, "wb")

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            if not self._server.poll(timeout):
                raise subprocess.TimeoutExpired("child", timeout)
            self._status = self._server.recv()
        return self._status

    def kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._process, signal.SIGKILL)

    def __enter__(self) -> "_Child":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self.stdin.close()
        self.wait()
