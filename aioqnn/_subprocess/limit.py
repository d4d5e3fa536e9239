"""Keeps the number of child processes small, over all of the process's loops and threads.

Preparing a model is one step on a worker thread. If it turns out to need a child, that step
gives a `Later` instead, and the load waits for its turn on its own loop, holding no thread.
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
    """Blocking work that starts a child process, and has to wait for its turn. See `in_turn`.

    Two that have the same `subject`, such as one cache entry, never run at once.
    """

    subject: Hashable
    work: Callable[[], T]


@overload
async def in_turn(outcome: Later[T]) -> T: ...
@overload
async def in_turn(outcome: T | Later[T]) -> T: ...
async def in_turn(outcome: T | Later[T]) -> T:
    """Run a `Later` on a worker thread once there is room. Any other value is returned as it is."""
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
    """Take a turn if one is free and nobody is working on `subject`. Returns whether it did."""
    with _lock:
        running = _running.copy()
        if len(running) >= MOST_AT_ONCE or subject in running.values():
            return False
        _running[wakeup] = subject
    del _waiting[wakeup]
    return True


def _leave(wakeup: Wakeup) -> None:
    """Give up a turn or a place in the queue, and wake those who wait.

    It takes no lock, since the garbage collector may call it. It wakes every waiter, since the
    loops of some may be gone.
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
