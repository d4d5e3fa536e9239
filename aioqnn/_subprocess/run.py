"""Runs a function in a child process, where it may crash, print and change global settings."""

import errno
import os
import pickle
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .._onnxruntime import NO_TELEMETRY
from .._tasks.threads import refusal
from .._tasks.workers import check_wanted, spawn, when_given_up
from .._windows import terminate
from ..errors import ModelError, QnnError, UnsupportedError
from .interruptions import (
    Interruption,
    StoppedError,
    interrupt_if_out_of_memory,
    out_of_memory,
    says_out_of_memory,
)
from .log import in_utf8, telling_lines

# The child must find the packages that this process does, but behind the standard library: beside
# the user's script there may be a resource.py. With -S, that library is all that the path holds.
_START = (
    "import site, sys; sys.path += sys.argv[2:]; site.main(); "
    f"import {__name__} as child; child.serve()"
)
_START_SECONDS = 120
_LENGTH_BYTES = 8
_LEAST_ROOM = 1 << 20

# Ctrl-C is the application's to answer. Windows sends it to all that share a console.
_APART: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    _APART = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
_LIMITS = errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE
# The signals that a process brings on itself. Any other was sent to it.
_FAULTS = {"SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP"}
_WINDOWS_CTRL_C, _WINDOWS_NO_MEMORY = 0xC000013A, 0xC0000017

_own_log: Path | None = None  # set only in a child


class CrashError(ModelError):
    """The child process crashed or hung before it answered.

    `ending` is the phrase that says how, such as "hung" or "ended with status 1".
    """

    ending = ""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Give a temporary folder for a child process's files, and remove it after the block.

    An `OSError` in the block, such as from a full disk, becomes a `QnnError` that gives a remedy.
    So does a `ModelError` or `UnsupportedError` if the disk turns out to be full, since the
    compilers then fail without saying why.
    """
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
            finally:
                # Python may exit while this thread is at it, as after Ctrl-C. It then removes the
                # rest itself, but only if the `with` block has not begun its own cleanup.
                shutil.rmtree(folder, ignore_errors=True)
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
    function: str | Callable[..., Any],
    *args: Any,
    timeout: float | None = None,
) -> Any:
    """Call ``function(*args)`` in a new child process, and return its result.

    The child's log and reply go in the folder `scratch`, and an error gets the log's last lines. A
    function of the compiler is named as "module:function", so that only the child imports it.
    `doing` completes "the process that tried to ..." in errors.

    The function's own `QnnError` is raised here, and its `OSError` as a `ModelError`. Any other
    exception of its raises `CrashError`, as does a crash, or a child that runs for over `timeout`
    seconds (None sets no limit). A signal from outside or a lack of memory raises `StoppedError`.
    If Python cannot be started, it raises `UnsupportedError`.

    It blocks, so run it on a worker thread with `offload`. The child is killed if the task that
    awaits that worker is cancelled.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        raise UnsupportedError(
            f"aioqnn needs a Python process to {doing}, and this program cannot start one. "
            "Run `aioqnn compile` beforehand, and load what it writes."
        )
    (scratch / "reply").unlink(missing_ok=True)  # an earlier child's
    (scratch / "starting").touch()
    request = pickle.dumps((function, args))
    check_wanted()
    with _start(scratch, doing) as child, when_given_up(child.kill):
        try:
            _send(child, request)
            del request
            status = _wait(child, scratch, timeout)
        finally:
            child.kill()
    check_wanted()
    if status:
        _check_not_stopped(doing, status, telling_lines(scratch / "log"))
    hurried = status is None and timeout is not None and timeout < _START_SECONDS
    if (scratch / "starting").exists() and not hurried:
        ending = "did not answer" if status is None else _ending(status)
        raise _cannot_start(doing, f"{ending}.", telling_lines(scratch / "log"))
    if status != 0 or not (scratch / "reply").exists():
        ending = "hung" if status is None else _ending(status)
        log = () if status is None else telling_lines(scratch / "log")
        crash = CrashError(f"the process that tried to {doing} {ending}.", log=log)
        crash.ending = ending
        raise crash
    result, error = pickle.loads((scratch / "reply").read_bytes())
    if error is not None:
        error.log = error.log or telling_lines(scratch / "log")
        raise error
    return result


def _start(scratch: Path, doing: str) -> "subprocess.Popen[bytes]":
    """Start a Python child that waits for its request, and prints to a log in the folder `scratch`.

    `doing` says what the child is needed for, in the error if it cannot start.
    """
    folder, search = None, []
    try:
        os.getcwd()
    except OSError:  # it has been deleted, which the libraries do not expect
        folder = scratch
    for entry in sys.path:
        with suppress(OSError, TypeError):
            search.append(os.path.abspath(entry))
    if (ours := str(Path(__file__).parents[2])) not in search:
        search.insert(0, ours)
    environment = os.environ | {NO_TELEMETRY: "1"}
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


def _send(child: "subprocess.Popen[bytes]", request: bytes) -> None:
    """Start a thread that writes the pickled `request` to the child's standard input.

    A pipe is used because the request may hold a user's inputs, which must never reach the disk. A
    thread is used because a child that hangs as it starts would never make room in the pipe.
    """

    def write() -> None:
        if sys.platform != "win32":  # for a program that lets a broken pipe end it
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with suppress(OSError), open(pipe, "wb") as file:
            file.writelines((len(request).to_bytes(_LENGTH_BYTES), request))

    assert child.stdin is not None
    pipe = os.dup(child.stdin.fileno())
    try:
        threading.Thread(target=write, name="aioqnn request", daemon=True).start()
    except RuntimeError:
        os.close(pipe)
        raise refusal() from None


def _receive(pipe: int) -> bytes:
    """In the child, read the pickled request from the file descriptor `pipe`.

    Returns empty bytes if the parent has gone before it sent the whole request.
    """
    with open(pipe, "rb", closefd=False) as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES))
        request = file.read(length)
    return request if len(request) == length else b""


def _wait(child: "subprocess.Popen[bytes]", scratch: Path, timeout: float | None) -> int | None:
    """Wait for the child to end, and return its exit status, or None if time runs out first.

    `timeout` is in seconds. If it is None, only the child's start has a time limit. The child shows
    that it has started by removing a file from the folder `scratch`.
    """
    give_up = time.monotonic() + _START_SECONDS
    while timeout is None and (scratch / "starting").exists():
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
    """The child process's main function, which answers one request from the parent and exits.

    It reads a function and its arguments from standard input, calls it, and writes the result or
    the error to a file for the parent.
    """
    global _own_log
    scratch = Path(sys.argv[1])
    _own_log = scratch / "log"
    # On Windows, a DLL that looks at standard input as it loads would wait for our read of it.
    pipe = os.dup(0)
    _disconnect(0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # end at once, as for any other signal
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not (request := _receive(pipe)):
        _follow_parent(pipe, scratch)
    following = spawn(_follow_parent, pipe, scratch)
    (scratch / "starting").unlink()  # which tells the parent that Python and aioqnn have started
    function, args = pickle.loads(request)
    del request
    try:
        reply = _answer(function, args) if following else (None, refusal())
    except Interruption as interruption:
        reply = None, interruption.error
    (scratch / "reply").write_bytes(pickle.dumps(reply))
    terminate(0)  # the libraries' destructors are slow, and some crash


def _answer(function: Any, args: tuple[Any, ...]) -> tuple[Any, QnnError | None]:
    """In the child, call ``function(*args)``, and return (its result, None) or (None, an error).

    `function` may be a name such as "module:function". The error is for the parent to raise. It is
    the function's own `QnnError`, or a `ModelError` that stands for an `OSError`. A lack of memory
    raises `Interruption`, and any other exception passes.
    """
    try:
        call = pkgutil.resolve_name(function) if isinstance(function, str) else function
        return call(*args), None
    except (QnnError, OSError, MemoryError) as error:
        interrupt_if_out_of_memory(error)
        return None, error if isinstance(error, QnnError) else ModelError(_no_room(error))


def printed_so_far() -> int:
    """The number of bytes that this child process has printed to its log, or 0 outside a child.

    Pass it to `printed_since` later, to read what has been printed in between.
    """
    return _own_log.stat().st_size if _own_log else 0


def printed_since(start: int) -> str:
    """What this child process and its libraries have printed, from byte `start` of its log on.

    `printed_so_far` gives such an offset. Outside a child the text is empty.
    """
    if not _own_log:
        return ""
    with _own_log.open("rb") as log:
        log.seek(start)
        return in_utf8(log.read()).decode("utf-8", "replace")


def _no_room(error: Exception) -> str:
    return f"the compiler could not use its files: {error}. Check that the disk has room."


def _disconnect(*streams: int) -> None:
    """Point these file descriptors at the null device."""
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for stream in streams:
            os.dup2(nothing.fileno(), stream)


def _follow_parent(pipe: int, scratch: Path) -> None:
    """In the child, wait until the parent has gone, then remove the folder `scratch` and exit.

    `pipe` is the file descriptor of the pipe from the parent, which closes when the parent ends.
    """
    os.read(pipe, 1)
    with suppress(OSError):  # Windows removes neither an open log nor the working folder
        _disconnect(1, 2)
        os.chdir(scratch.parent)
    shutil.rmtree(scratch, ignore_errors=True)
    terminate(1)


def _check_not_stopped(doing: str, status: int, log: tuple[str, ...]) -> None:
    """Raise `StoppedError` if the child was killed from outside, or ran out of memory.

    That is judged by its exit `status` and the last lines of its `log`. `doing` completes "the
    process that tried to ..." in the error.
    """
    own = {-one for one in signal.Signals if one.name in _FAULTS}
    if status == _WINDOWS_CTRL_C or (status < 0 and status not in own):
        if status > 0:
            how = "was stopped from outside"
        elif -status == signal.SIGKILL:
            how = "was killed, perhaps because the machine ran out of memory"
        else:
            how = f"was stopped from outside ({signal.strsignal(-status)})"
        raise StoppedError(
            f"the process that tried to {doing} {how}. Nothing was held against the model: "
            "try again.",
            log=log,
        )
    if status == _WINDOWS_NO_MEMORY or says_out_of_memory("\n".join(log)):
        error = out_of_memory()
        error.log = log
        raise error


def _ending(status: int) -> str:
    """Describe an exit `status` in words to follow "the process", such as "ended with status 1".

    A negative status is the signal that ended it, and gives "crashed" with that signal's
    description.
    """
    if status >= 0:
        return f"ended with status {status:#x}" if status > 255 else f"ended with status {status}"
    return f"crashed ({signal.strsignal(-status)})"
