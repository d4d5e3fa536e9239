"""Runs a function in a child process, where it may crash, print and change global settings."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from ...errors import ModelError, QnnError, UnsupportedError
from .job import Job

T = TypeVar("T")

_LOG_BYTES, _LOG_LINES = 1 << 20, 20
_DECORATION = r"\x1b\[[0-9;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[.:onnxruntime:[^]]*\]"
# The HTP follows a refusal of an op's data types with every combination that it does take.
_ACCEPTED_TYPES = r".*Supported I/O datatype sets.*\n( +(\d+:|(in|out)\[.*)\r?\n)*"
# What the libraries print on every run, good or bad.
_CHATTER = (
    r"LIBNATIVE|GraphHtpSettings option|File mapped weights|EPContext encryption|GetProducerInfo"
    r"|power config|(Starting|Completed) stage|DDR bandwidth|_bytes=|^\[[# ]*\]|device_discovery"
    r"|VerifyEachNodeIsAssignedToAnEp|finalized already"
    r"|Graph can not be finalized|Unable to get platform info"
    r"|Please refer to the|validateOpConfig failed|Failed to validate op"
    r"|\[[VI]:onnxruntime:(?!.*(<E>|ERROR))"
)


class CrashError(ModelError):
    """The child ended without an answer."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for a child's files. The machine's own failures in the block are explained."""
    try:
        with tempfile.TemporaryDirectory(prefix="aioqnn-", ignore_cleanup_errors=True) as folder:
            yield Path(folder).absolute()
    except OSError as error:
        raise ModelError(
            f"a child process could not work on the model: {error}. Check that the temporary "
            "folder (TMPDIR, or TEMP on Windows) is writable and has room for the model."
        ) from error


def run(
    job: Job,
    scratch: Path,
    doing: str,
    function: Callable[..., T],
    *args: Any,
    timeout: float | None = None,
) -> T:
    """Give ``function(*args)``, or raise its error with what the child printed as the log."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise UnsupportedError(
            f"aioqnn needs a Python process to {doing}, and this program cannot start one. "
            "Run `aioqnn compile` beforehand, and load what it writes."
        )
    (scratch / "reply").unlink(missing_ok=True)  # an earlier child's
    (scratch / "request").write_bytes(pickle.dumps((function, args)))
    # The child must find the packages that this process does, and this copy of aioqnn.
    found = [str(Path(__file__).parents[3]), *map(os.path.abspath, sys.path)]
    search = os.pathsep.join(found[1:] if found[0] in found[1:] else found)
    with (
        (scratch / "log").open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()", scratch],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": search, "ORT_DISABLE_TELEMETRY": "1"},
            start_new_session=True,  # Ctrl-C is the application's to answer
        ) as child,
        job.owning(child),
    ):
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise CrashError(f"the process that tried to {doing} hung.") from None
    if status or not (scratch / "reply").exists():
        raise CrashError(
            f"the process that tried to {doing} {_ending(status)}", log=_log_lines(scratch)
        )
    result, error = pickle.loads((scratch / "reply").read_bytes())
    if error is not None:
        error.log = error.log or _log_lines(scratch)
        raise error
    return cast(T, result)


def serve() -> None:
    """The child's side of `run`."""
    scratch = Path(sys.argv[1])
    threading.Thread(target=_follow_parent, args=(scratch,), daemon=True).start()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    function, args = pickle.loads((scratch / "request").read_bytes())
    reply: tuple[object, Exception | None]
    try:
        reply = function(*args), None
    except (QnnError, OSError) as error:
        reply = None, error if isinstance(error, QnnError) else ModelError(_no_room(error))
    (scratch / "reply").write_bytes(pickle.dumps(reply))
    os._exit(0)  # the libraries' destructors are slow, and some crash


def _no_room(error: OSError) -> str:
    return f"the compiler could not use its files: {error}. Check that the disk has room."


def _follow_parent(scratch: Path) -> None:
    """Stop when the parent has gone, which closes our standard input."""
    import shutil

    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _ending(status: int) -> str:
    if status >= 0:
        return f"ended with status {status:#x}." if status > 255 else f"ended with status {status}."
    if -status == signal.SIGKILL:
        return "was killed, perhaps because the machine ran out of memory."
    return f"crashed ({signal.strsignal(-status)})."


def _log_lines(scratch: Path) -> tuple[str, ...]:
    with (scratch / "log").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = log.read().decode("utf-8", "replace")
    # The refused types go on the line that announces them, which repeats for each op.
    text = re.sub(r"\s+(?=(in|out)\[\d+\]:QNN_)", " ", re.sub(f"(?m)^{_ACCEPTED_TYPES}", "", text))
    lines = text.splitlines()
    telling = (line[:700] for line in lines if not re.search(_CHATTER, line))
    plain = dict.fromkeys(re.sub(_DECORATION, "", line).strip() for line in telling)
    return tuple(filter(None, plain))[-_LOG_LINES:]
