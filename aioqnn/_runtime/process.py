"""Handles what belongs to the whole process: QNN's process-wide settings, forking, and exit."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from .._qnn.library import Library
from .._qnn.socs import soc_name
from .._tasks.wakeup import deadline_after
from ..errors import ClosedError, InputError

#: Seconds that an exiting interpreter gives running calls to end.
EXIT_GRACE = 2.0
#: Seconds that it then gives ONNX Runtime to stop, which it does only between two steps of a load
#: or a run. A thread that left ONNX Runtime while Python was finalizing would abort the process.
HOST_GRACE = 60.0


class Closable(Protocol):
    def shut_down(self, deadline: int) -> bool: ...

    def close_hosts(self, deadline: int) -> bool: ...

    def disown(self) -> None: ...


#: Held while a backend's own handles are made or freed, which QNN does in process-wide state.
opening = threading.Lock()
#: The teardown of each engine that has native handles. This keeps its calls' buffers alive.
live: set[Closable] = set()

_claims: dict[int, list[int]] = {}
_used = _forked = False


def forked_error() -> ClosedError:
    return ClosedError(
        "QNN cannot be used in a process that was forked from one that used it. Start worker "
        'processes with multiprocessing.get_context("spawn"), and open a Backend in each.'
    )


def check_not_forked() -> None:
    global _used
    if _forked:
        raise forked_error()
    _used = True


@contextmanager
def soc_claimed(library: Library, soc: int) -> Iterator[None]:
    """Reserve `library` for the SoC numbered `soc` during the block.

    Raises `InputError` if another backend has reserved it for a different SoC, since a library
    compiles for the SoC that it was given last, by any backend. Hold this module's `opening` lock
    when entering and leaving.
    """
    claims = _claims.setdefault(library.identity, [])
    if claims and claims[0] != soc:
        raise InputError(
            f"{library.who} is open for {soc_name(claims[0])} and cannot change to "
            f"{soc_name(soc)}: QNN keeps one SoC for a whole process. Give every Backend the same "
            "soc=, or close the other one first."
        )
    claims.append(soc)
    try:
        yield
    finally:
        claims.pop()


def _after_fork() -> None:
    global _forked
    _forked = _used
    for teardown in live:
        teardown.disown()


def _at_exit() -> None:
    deadline = deadline_after(EXIT_GRACE)
    try:
        for teardown in () if _forked else [*live]:
            if not teardown.shut_down(deadline):
                teardown.close_hosts(deadline_after(HOST_GRACE))
    finally:  # an impatient Ctrl-C may end the wait
        if _forked or live:
            _leave_as_it_is()


def _leave_as_it_is() -> None:
    """Keep all native state from being freed when the process exits.

    This is for when a running call or a forked process's parent still uses that state. The objects
    that hold it are leaked, and on Linux the libraries' static destructors are skipped.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*live]))
    # The libraries' static destructors would crash or hang. This handler runs before them, after
    # Python has finished and flushed, and keeps the exit status. Windows ends other threads first.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
