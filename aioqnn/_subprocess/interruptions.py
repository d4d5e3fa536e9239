"""Tells the machine's failures from the model's, in the child process that compiles and checks.

What the child learns about a model is cached. A lack of memory, a full NPU or an NPU restart says
nothing about the model, so it has to end the child's work, or the cache would keep it as a fault of
the model.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path

from .._qnn.status import DEVICE_STATES, OUT_OF_MEMORY, error_for
from ..errors import DeviceFullError, ModelError, QnnError

# How Python, NumPy, C++, the loader and ONNX Runtime say that the system refused them memory.
_NO_MEMORY = re.compile(
    r"MemoryError|bad_alloc|bad allocation|[Cc]annot allocate memory|failed to map segment"
    r"|Failed to allocate memory for requested|pthread_create failed|Memory allocation still failed"
)
# What the HTP logs when no process on the NPU has room for another context.
_NO_ROOM = "Failed to find available PD"
# The provider gives QNN's status in the text of its errors and log lines.
_STATUS = re.compile(rf"(?i)\b(?:code|error|err):? ({'|'.join(map(str, DEVICE_STATES))})\b")
_GIB = 1 << 30


class StoppedError(ModelError):
    """The child process was stopped from outside, or ran out of memory.

    It is a `ModelError`, so code that catches a failed load catches it too. But it shows no fault
    of the model: none is recorded in the cache, and the same load may succeed later.
    """


class Interruption(BaseException):
    """An exception that ends the child process's work, and makes the parent raise `error`.

    Like `KeyboardInterrupt`, it is not an `Exception`. So it passes the handlers that catch an
    error and record it as a fault of the model.
    """

    def __init__(self, error: QnnError) -> None:
        super().__init__(error)
        self.error = error


def out_of_memory() -> StoppedError:
    """Make the error to raise when a child process has run out of memory."""
    limit = _address_space_limit()
    under = f" under its limit of {limit / _GIB:.1f} GiB (ulimit -v or -d)" if limit else ""
    return StoppedError(
        f"the process that compiles and checks the model ran out of memory{under}. Nothing was "
        "held against the model. Allow more memory and load it again, or run `aioqnn compile` "
        "where there is more."
    )


def says_out_of_memory(text: str) -> bool:
    """Whether `text`, an error message or a log, reports a failed allocation of memory."""
    return bool(_NO_MEMORY.search(text))


def interrupt_if_out_of_memory(error: BaseException) -> None:
    """Raise `Interruption`, which ends the child's work, if `error` reports a lack of memory.

    Call it wherever the child catches any exception, so that the model does not get the blame.
    """
    if isinstance(error, MemoryError) or says_out_of_memory(str(error)):
        raise Interruption(out_of_memory()) from None


def interrupt_if_device_failed(error: QnnError) -> None:
    """Raise `Interruption`, which ends the child's work, if the model is not to blame for `error`.

    That is so if the backend's error reports a lack of memory, or a state of the device such as a
    full or restarted NPU.
    """
    if isinstance(error, DeviceFullError) or error.code in DEVICE_STATES:
        raise Interruption(error) from None
    interrupt_if_out_of_memory(error)


def interrupt_if_logged(text: str) -> None:
    """Raise `Interruption`, which ends the child's work, if `text` blames the device or memory.

    `text` is the error message or the log of a compile that failed.
    """
    if says_out_of_memory(text):
        raise Interruption(out_of_memory())
    who, doing = "the backend", "compile the model"
    if _NO_ROOM in text:
        raise Interruption(error_for(OUT_OF_MEMORY, who=who, doing=doing, error=DeviceFullError))
    if found := _STATUS.search(text):
        raise Interruption(error_for(int(found[1]), who=who, doing=doing, error=ModelError))


def is_memory_tight() -> bool:
    """Whether this process has a memory limit that a native library could well have run into.

    A library that is refused memory may crash, or fail with any status, and not say why. The
    refused request does not show in the process's peak use, so any limit below twice that peak plus
    2 GiB counts. Only the limits of ``ulimit -v`` and ``-d`` are seen, and not a container's. On
    Windows it is always False.
    """
    if limit := _address_space_limit():
        with suppress(OSError):
            if peak := re.search(r"VmPeak:\s*(\d+) kB", Path("/proc/self/status").read_text()):
                return limit < 2 * int(peak[1]) * 1024 + 2 * _GIB
    return False


def _address_space_limit() -> int | None:
    """This process's limit on memory in bytes (ulimit -v or -d), or None if it has none."""
    if sys.platform == "win32":
        return None
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((one for one in limits if one != resource.RLIM_INFINITY), default=None)
