"""Limits how many child processes run at once, across all of the application's loops and threads.

A model is prepared by one function on a worker thread. If the model turns out to need a child
process, that function returns the remaining work as a `Later`. The load then waits for its turn on
its own event loop, so that it holds no thread meanwhile.
"""

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar, overload

from .._tasks.loops import current_loop
from .._tasks.wakeup import Wakeup
from .._tasks.workers import offload

T = TypeVar("T")

#: A compile takes a core, and several times its model's size in memory.
MOST_AT_ONCE = 4

_lock = threading.Lock()
_running: dict[Wakeup, Hashable] = {}
_waiting: dict[Wakeup, None] = {}  # in the order of their coming


@dataclass(frozen=True)
class Later(Generic[T]):
    """Blocking work that starts a child process, put off until few enough children are running.

    `in_turn` waits for that, and then calls `work`. Two of these that have the same `subject`, such
    as the path of one cache entry, never run at once.
    """

    subject: Hashable
    work: Callable[[], T]


@overload
async def in_turn(outcome: Later[T]) -> T: ...
@overload
async def in_turn(outcome: T | Later[T]) -> T: ...
async def in_turn(outcome: T | Later[T]) -> T:
    """Return the result that `outcome` stands for, running it first if it is deferred work.

    A `Later` is blocking work that starts a child process. It runs on a worker thread, once fewer
    than `MOST_AT_ONCE` others are running and none of them has the same subject, such as the same
    cache entry. Any other `outcome` is a result already, and is returned as it is.
    """
    if not isinstance(outcome, Later):
        return outcome
    later, wakeup = outcome, Wakeup(current_loop())

    def work() -> T:
        try:
            return later.work()
        finally:
            _leave(wakeup)  # here too, since the caller's loop may have stopped

    try:
        _waiting[wakeup] = None
        while not _enter(wakeup, later.subject):
            await wakeup.wait()
        return await offload(work)
    finally:
        _leave(wakeup)


def _enter(wakeup: Wakeup, subject: Hashable) -> bool:
    """Take a turn to run a child process, if one is free. Returns whether a turn was taken.

    `wakeup` identifies the waiting task. `subject` is what the child will work on, such as a cache
    entry, and no turn is given while another child has the same subject.
    """
    with _lock:
        running = _running.copy()
        if len(running) >= MOST_AT_ONCE or subject in running.values():
            return False
        _running[wakeup] = subject
    del _waiting[wakeup]
    return True


def _leave(wakeup: Wakeup) -> None:
    """Give up a task's turn to run a child process, or its place among those that wait for one.

    `wakeup` identifies the task. If a turn has come free, every waiting task is woken, since the
    loops of some may be gone. No lock is taken, since the garbage collector may call this.
    """
    _waiting.pop(wakeup, None)
    if _running.pop(wakeup, None) is not None:
        for other in _waiting.copy():
            other.wake_threadsafe()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _running.clear()
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
