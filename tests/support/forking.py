"""Starts aioqnn's children as forks of a server that has done their imports.

A new process spends over a second on those, and a small model takes much less. Each fork runs
aioqnn's own `child.serve` once, with the caller's variables and working folder. Where only a new
process would notice a change, such as one to `sys.path`, the child is a new process.
"""

import gc
import importlib
import os
import pickle
import pkgutil
import platform
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

from aioqnn import _compiler
from aioqnn._qnn import abi
from aioqnn._subprocess import run as child

SUPPORTED = (sys.platform, platform.machine()) == ("linux", "x86_64")

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as it; it._Server().serve()"
_READ_AT_START = ("LD_", "PYTHON", "ORT_", "OPENBLAS_", "MALLOC_", "LANG", "LC_")
_SERVERS_OWN = {"ORT_DISABLE_TELEMETRY": "1"}
_SCRIPT = "AIOQNN_TEST_CHILD_SCRIPT"

start_anew = child._start


@contextmanager
def forked_children():
    """In the block, children are forks. The server starts with the first of them."""
    launcher, before = _Launcher(), child._start
    child._start = launcher.start
    try:
        yield
    finally:
        child._start = before
        launcher.close()


def run_first_in_children(script, folder, monkeypatch):
    """Have each child run `script` before its work. It is saved in `folder`."""
    (path := folder / "sitecustomize.py").write_text(script)
    if child._start is start_anew:
        monkeypatch.syspath_prepend(folder)
    else:
        monkeypatch.setenv(_SCRIPT, str(path))


def _conditions():
    names = [name for name in os.environ if name.startswith(_READ_AT_START)]
    return sys.executable, [*sys.path], {name: os.environ.get(name) for name in names}


class _Launcher:
    def __init__(self):
        self._conditions, self._lock = _conditions(), threading.Lock()
        self._server = self._requests = None

    def start(self, scratch, doing):
        if _conditions() == self._conditions:
            with suppress(OSError):  # as for a deleted working folder, which aioqnn deals with
                return self._fork(scratch)
        return start_anew(scratch, doing)

    def _fork(self, scratch):
        variables = os.environ | _SERVERS_OWN
        variables.pop("PYTHONPATH", None)
        (scratch / "surroundings").write_bytes(pickle.dumps((os.getcwd(), variables)))
        (scratch / "log").write_bytes(b"")
        with self._lock:
            self._server = self._server or self._start_server(variables)
        ours, theirs = socket.socketpair()
        reader, writer = os.pipe()
        with ours, theirs, open(reader, "rb"):
            socket.send_fds(self._requests, [bytes(scratch)], [theirs.fileno(), reader])
            return _Fork(ours.dup(), writer)

    def _start_server(self, variables):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            command = [sys.executable, "-P", "-c", _START, *map(os.path.abspath, sys.path)]
            server = subprocess.Popen(
                command, stdin=theirs, cwd="/", env=variables, start_new_session=True
            )
            self._requests = ours.dup()
        return server

    def close(self):
        if self._server:
            with self._requests, suppress(OSError):
                self._requests.shutdown(socket.SHUT_WR)
            self._server.wait()


class _Fork:
    """As much of a `Popen` as aioqnn uses. The server kills and reaps, so no id is ever stale."""

    def __init__(self, line, stdin):
        self.stdin = open(stdin, "wb")  # noqa: SIM115
        self._line, self._status, self._lock = line, None, threading.Lock()

    def wait(self, timeout=None):
        if self._status is None:
            self._line.settimeout(timeout)
            try:
                self._status = int(self._line.recv(16) or -signal.SIGKILL)
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired("child", timeout) from None
        return self._status

    def kill(self):
        with self._lock, suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.wait()
        finally:
            with self._lock, self.stdin:
                self._line.close()


class _Server:
    """It has one thread and loads no backend, so that it is safe to fork."""

    def __init__(self):
        _warm_up()
        gc.freeze()
        self._requests = socket.socket(fileno=os.dup(0))
        self._lines = {}  # by process id
        self._killed = set()
        self._rung, self._bell = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._bell)

    def serve(self):
        while True:
            live = {line: pid for pid, line in self._lines.items() if pid not in self._killed}
            ready = select.select([self._requests, self._rung, *live], [], [])[0]
            for line in live.keys() & ready:
                os.kill(live[line], signal.SIGKILL)
                self._killed.add(live[line])
            if self._rung in ready:
                os.read(self._rung, 4096)
                self._reap()
            if self._requests in ready:
                scratch, lines, *_ = socket.recv_fds(self._requests, 4096, 2)
                if not scratch:
                    break
                self._fork(Path(os.fsdecode(scratch)), socket.socket(fileno=lines[0]), lines[1])
        for pid in self._lines:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os._exit(0)

    def _reap(self):
        for pid in [*self._lines]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._killed.discard(pid)
                with self._lines.pop(pid) as line, suppress(OSError):
                    line.send(b"%d" % os.waitstatus_to_exitcode(status))

    def _fork(self, scratch, line, stdin):
        if pid := os.fork():
            os.close(stdin)
            self._lines[pid] = line
            return
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            os.dup2(stdin, 0)
            for end in (self._requests, line, *self._lines.values()):
                end.close()
            for end in (stdin, self._rung, self._bell):
                os.close(end)
            _be_the_child(scratch)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _warm_up():
    for module in pkgutil.walk_packages(_compiler.__path__, f"{_compiler.__name__}."):
        if ".quantize." not in module.name:  # which few need, and whose imports are slow
            with suppress(ImportError):
                importlib.import_module(module.name)
    for name in ("onnxruntime", "onnx.inliner"):
        with suppress(ImportError):
            importlib.import_module(name)
    # cffi parses each name of a C type on its first use, which takes longer than a small compile.
    source = "".join(file.read_text("utf-8") for file in Path(abi.__file__).parent.glob("*.py"))
    names = re.findall(r'ffi\.(?:new|cast|sizeof)\("([^"]+)"', source)
    for name in {*names, "QnnInterface_t ***", "QnnSystemInterface_t ***"}:
        abi.ffi.typeof(name)


def _be_the_child(scratch):
    with (scratch / "log").open("wb") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    folder, variables = pickle.loads((scratch / "surroundings").read_bytes())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.argv[1:] = [str(scratch)]
    if script := os.environ.get(_SCRIPT):
        exec(Path(script).read_text(), {"__file__": script})
    child.serve()
