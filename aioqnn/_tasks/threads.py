"""The pool of worker threads. An idle thread is kept for a second, so that it can be used again.

The threads are daemons and are separate from the application's pools, so that a hung backend
neither keeps the process from exiting nor uses up the application's threads.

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

#: A function for a worker thread to run. It may return a callback that reports its end and must not
#: block. The thread calls that once it is idle again, so that whoever is told can reuse the thread.
WorkItem = Callable[[], Callback | None]

#: A thread with nothing to do ends after this long.
IDLE_SECONDS = 1.0
#: The most threads that compute at once. At least two, so that one long item blocks no other.
COMPUTE_LIMIT = max(
    2, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
#: A work item overtakes this many earlier ones for each step of priority that it has over them.
#: That is more than a backend admits at once, and still finite, so that no item starves.
_HEAD_START = 1024

_Inbox = dict[str, WorkItem | None]  # one entry: a work item, or None for the thread to end

_alive: set[object] = set()
_idle: dict[_thread.LockType, _Inbox] = {}  # by the lock each sleeps on; most recently used last
_computing: set[object] = set()
_queued: list[tuple[int, int, WorkItem]] = []  # a heap
_arrivals = itertools.count()


def refusal() -> QnnError:
    """The error to raise when the operating system will not start another thread."""
    return QnnError(
        "the system refused a thread. Raise the process's limits on threads and memory "
        "(ulimit -u, or the container's limit on processes), or do less at once."
    )


def start(work_item: WorkItem) -> None:
    """Run the function `work_item` at once, on an idle worker thread or a new one.

    This does not wait for it. The function may return a callback, which the thread calls once it is
    idle again. Raises `QnnError` if the operating system will not start a thread.
    """
    while _idle:
        try:
            asleep, inbox = _idle.popitem()
        except KeyError:
            break
        if inbox.setdefault("next", work_item) is work_item:  # fails if the thread is ending
            asleep.release()
            return
    inbox = {"next": work_item}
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
        while work_item := inbox["next"]:
            inbox["next"] = None
            tell = work_item()
            del work_item
            inbox = {}
            _idle[asleep] = inbox
            if tell is not None:
                tell()
                del tell
            if not asleep.acquire(timeout=IDLE_SECONDS) and inbox.setdefault("next", None):
                # A work item came at the last moment, and its wake-up may or may not follow.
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


def queue(work_item: WorkItem, priority: int = 0) -> None:
    """Queue `work_item`, a function that only computes and never blocks, for a worker thread.

    At most `COMPUTE_LIMIT` such functions run at once, which is about one for each processor. One
    with a higher `priority` overtakes those that are waiting, up to 1,024 of them for each step of
    priority, so that none starves. The function may return a callback, which the thread calls after
    it to report its end. Raises `QnnError` if the operating system will not start a thread and none
    is computing already.
    """
    arrival, turn = next(_arrivals), object()
    try:
        heapq.heappush(_queued, (arrival - priority * _HEAD_START, arrival, work_item))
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
            work_item = heapq.heappop(_queued)[2]
        except IndexError:
            _computing.discard(turn)
            if not _queued or len(_computing) >= COMPUTE_LIMIT:
                return tell
            _computing.add(turn)  # an item came just now, and no thread was started for it
            continue
        if tell is not None:
            tell()
        tell = work_item()
        del work_item


def _forget() -> None:
    """Reset the pool in a forked child, which has none of its parent's threads."""
    for kept in _alive, _idle, _computing, _queued:
        kept.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
