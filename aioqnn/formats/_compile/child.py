"""Runs a function in a child process, where it may crash, print and change global settings."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from ..._tasks.threads import refusal
from ..._tasks.workers import check_wanted, spawn, when_given_up
from ..._windows import terminate
from ...errors import ModelError, QnnError, UnsupportedError
from .chatter import telling_lines

T = TypeVar("T")

# The child must find the packages that this process does, but behind the standard library: beside
# the user's script there may be a resource.py. With -S, that library is all that the path holds.
_START = (
    "import site, sys; sys.path += sys.argv[2:]; site.main(); "
    f"import {__name__} as child; child.serve()"
)
_START_SECONDS = 120
_LEAST_ROOM = 1 << 20

# Ctrl-C is the application's to answer. Windows sends it to all that share a console.
_APART: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    _APART = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
_LIMITS = errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE


class CrashError(ModelError):
    """The child ended without an answer."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for a child's files. The machine's own failures in the block are explained."""
    where = ""
    try:
        with tempfile.TemporaryDirectory(prefix="aioqnn-", ignore_cleanup_errors=True) as name:
            folder = Path(name).absolute()
            where = f" {folder.parent}"
            try:
                yield folder
            except (ModelError, UnsupportedError):
                # On a full disk the compilers crash, or cut a file short, without saying why.
                (folder / "room").write_bytes(os.urandom(_LEAST_ROOM))
                raise
    except OSError as error:
        if error.errno in _LIMITS:
            raise QnnError(
                f"the system refused what the compiler's process needs: {error.strerror}. Raise "
                "the process's limits on open files, processes and memory (ulimit -n and -u, or "
                "the container's), or do less at once."
            ) from error
        raise ModelError(
            f"the temporary folder{where} cannot hold the compiler's files: "
            f"{error.strerror or error}. Make room there, or set TMPDIR (TEMP on Windows) to a "
            "folder that can be written and has room for the model."
        ) from error


def run(
    scratch: Path,
    doing: str,
    function: Callable[..., T],
    *args: Any,
    timeout: float | None = None,
) -> T:
    """Give ``function(*args)``, or raise its error with what the child printed as the log.

    It blocks, so offload it. The child ends when the caller of that `offload` gives up.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        raise UnsupportedError(
            f"aioqnn needs a Python process to {doing}, and this program cannot start one. "
            "Run `aioqnn compile` beforehand, and load what it writes."
        )
    (scratch / "reply").unlink(missing_ok=True)  # an earlier child's
    (scratch / "request").write_bytes(pickle.dumps((function, args)))
    check_wanted()
    with _start(scratch, doing) as child, when_given_up(child.kill):
        try:
            status = _wait(child, scratch, timeout)
        finally:
            child.kill()
    check_wanted()
    hurried = status is None and timeout is not None and timeout < _START_SECONDS
    if (scratch / "request").exists() and not hurried:
        ending = "did not answer." if status is None else _ending(status)
        raise _cannot_start(doing, ending, telling_lines(scratch / "log"))
    if status is None:
        raise CrashError(f"the process that tried to {doing} hung.")
    if status or not (scratch / "reply").exists():
        raise CrashError(
            f"the process that tried to {doing} {_ending(status)}",
            log=telling_lines(scratch / "log"),
        )
    result, error = pickle.loads((scratch / "reply").read_bytes())
    if error is not None:
        error.log = error.log or telling_lines(scratch / "log")
        raise error
    return cast(T, result)


def _start(scratch: Path, doing: str) -> "subprocess.Popen[bytes]":
    folder, search = None, []
    try:
        os.getcwd()
    except OSError:  # it has been deleted, which the libraries do not expect
        folder = scratch
    for entry in sys.path:
        with suppress(OSError, TypeError):
            search.append(os.path.abspath(entry))
    if (ours := str(Path(__file__).parents[3])) not in search:
        search.insert(0, ours)
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONPATH", None)  # it is in `search`, and would come first
    with (scratch / "log").open("wb") as log:
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-S", "-c", _START, scratch, *search],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=environment,
                **_APART,
            )
        except OSError as error:
            if error.errno in _LIMITS:
                raise  # for `scratch_folder` to explain
            raise _cannot_start(doing, f"could not be started: {error.strerror}.") from None


def _wait(child: "subprocess.Popen[bytes]", scratch: Path, timeout: float | None) -> int | None:
    """The child's status, or None if it does not take its request, or does not end, in time."""
    give_up = time.monotonic() + _START_SECONDS
    while timeout is None and (scratch / "request").exists():
        with suppress(subprocess.TimeoutExpired):
            return child.wait(0.05)
        if time.monotonic() > give_up:
            return None
    with suppress(subprocess.TimeoutExpired):
        return child.wait(timeout)
    return None


def _cannot_start(doing: str, ending: str, log: tuple[str, ...] = ()) -> UnsupportedError:
    return UnsupportedError(
        f"aioqnn needs a Python process to {doing}, and sys.executable ({sys.executable}) {ending} "
        "If that is not this environment's python, set sys.executable to it. Or run "
        "`aioqnn compile` beforehand, and load what it writes.",
        log=log,
    )


def serve() -> None:
    """The child's side of `run`."""
    scratch = Path(sys.argv[1])
    # On Windows, a DLL that looks at standard input as it loads would wait for our read of it.
    following = spawn(_follow_parent, os.dup(0), scratch)
    _disconnect(0)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = (scratch / "request").read_bytes()
    (scratch / "request").unlink()  # which tells the parent that Python and aioqnn have started
    function, args = pickle.loads(request)
    reply: tuple[object, Exception | None]
    try:
        if not following:
            raise refusal()
        reply = function(*args), None
    except (QnnError, OSError) as error:
        reply = None, error if isinstance(error, QnnError) else ModelError(_no_room(error))
    (scratch / "reply").write_bytes(pickle.dumps(reply))
    terminate(0)  # the libraries' destructors are slow, and some crash


def _no_room(error: OSError) -> str:
    return f"the compiler could not use its files: {error}. Check that the disk has room."


def _disconnect(*streams: int) -> None:
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for stream in streams:
            os.dup2(nothing.fileno(), stream)


def _follow_parent(pipe: int, scratch: Path) -> None:
    """Stop when the parent has gone, which closes the pipe."""
    import shutil

    os.read(pipe, 1)
    with suppress(OSError):  # Windows removes neither an open log nor the working folder
        _disconnect(1, 2)
        os.chdir(scratch.parent)
    shutil.rmtree(scratch, ignore_errors=True)
    terminate(1)


def _ending(status: int) -> str:
    if status >= 0:
        return f"ended with status {status:#x}." if status > 255 else f"ended with status {status}."
    if -status == signal.SIGKILL:
        return "was killed, perhaps because the machine ran out of memory."
    return f"crashed ({signal.strsignal(-status)})."
