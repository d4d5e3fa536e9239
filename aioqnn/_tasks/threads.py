"""The threads that workers run on, which are kept for a moment and used again.

They are daemons and apart from the application's pools, so that a hung backend neither keeps the
process from exiting nor uses up the application's threads.

Nothing here waits for a lock or for a new thread: a finalizer may call in between any two steps,
and Ctrl-C may end a call there. Each step is one atomic operation on a dict, a set or a list.
"""

import _thread
import heapq
import itertools
import os
import sys
import threading
from collections.abc import Callable

from ..errors import QnnError
from .protocol import Callback

#: It may return a callback that tells of its end, which must not block. That is called once the
#: thread is free and has dropped the errand, so that whoever is told can use the same thread again.
Errand = Callable[[], Callback | None]

#: A thread with nothing to do ends after this long.
IDLE_SECONDS = 1.0
#: The most threads that compute at once. At least two, so that one long errand holds up no other.
COMPUTE_LIMIT = max(
    2, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
#: Each rank passes this many earlier errands: more than a backend admits, yet none is starved.
_HEAD_START = 1024

_Inbox = dict[str, Errand | None]  # takes one entry: an errand, or None for the thread to end

_alive: set[object] = set()
_idle: dict[_thread.LockType, _Inbox] = {}  # by the lock that each sleeps on; the warmest last
_computing: set[object] = set()
_queued: list[tuple[int, int, Errand]] = []  # a heap
_arrivals = itertools.count()


def refusal() -> QnnError:
    return QnnError(
        "the system refused a thread. Raise the process's limits on threads and memory "
        "(ulimit -u, or the container's limit on processes), or do less at once."
    )


def start(errand: Errand) -> None:
    """Run `errand` now, however many others are blocked. Raises `QnnError` if it cannot be."""
    while _idle:
        try:
            asleep, inbox = _idle.popitem()
        except KeyError:
            break
        if inbox.setdefault("next", errand) is errand:  # or it has just chosen to end
            asleep.release()
            return
    inbox = {"next": errand}
    try:
        _thread.start_new_thread(_serve, (inbox,))
    except RuntimeError:
        raise refusal() from None


def _serve(inbox: _Inbox) -> None:
    sys.settrace(threading.gettrace())  # as `threading` does, for debuggers and coverage
    sys.setprofile(threading.getprofile())
    asleep = threading.Lock()
    asleep.acquire()
    _alive.add(asleep)
    try:
        while errand := inbox["next"]:
            inbox["next"] = None
            tell = errand()
            del errand
            inbox = {}
            _idle[asleep] = inbox
            if tell is not None:
                tell()
                del tell
            if not asleep.acquire(timeout=IDLE_SECONDS) and inbox.setdefault("next", None):
                # An errand came at the last moment, and its wake-up may or may not follow.
                _alive.discard(asleep)
                asleep = threading.Lock()
                asleep.acquire()
                _alive.add(asleep)
    finally:
        inbox.setdefault("next", None)
        _alive.discard(asleep)
        _idle.pop(asleep, None)
        # Logging makes `threading` list the thread, and before Python 3.13 it does so for ever.
        vars(threading).get("_active", {}).pop(threading.get_ident(), None)


def any_busy() -> bool:
    return len(_alive) > len(_idle)


def end_idle() -> None:
    """Have the idle threads end now."""
    for asleep in list(_idle):
        if (inbox := _idle.pop(asleep, None)) is not None:
            inbox["next"] = None
            asleep.release()


def queue(errand: Errand, rank: int = 0) -> None:
    """Run an errand that only computes, on one of at most `COMPUTE_LIMIT` threads."""
    arrival, turn = next(_arrivals), object()
    try:
        heapq.heappush(_queued, (arrival - rank * _HEAD_START, arrival, errand))
        if len(_computing) < COMPUTE_LIMIT:
            _computing.add(turn)
            start(lambda: _compute(turn))
    except BaseException as error:
        _computing.discard(turn)
        if not (_computing and isinstance(error, QnnError)):  # one thread is enough
            raise


def _compute(turn: object) -> Callback | None:
    tell = None
    while True:
        try:
            errand = heapq.heappop(_queued)[2]
        except IndexError:
            _computing.discard(turn)
            if not _queued or len(_computing) >= COMPUTE_LIMIT:
                return tell
            _computing.add(turn)  # one came just now, and counted on this thread
            continue
        if tell is not None:
            tell()
        tell = errand()
        del errand


def _forget() -> None:
    """A forked child has none of its parent's threads."""
    for kept in _alive, _idle, _computing, _queued:
        kept.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
