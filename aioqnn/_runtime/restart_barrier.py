"""Keeps calls in their order across an NPU restart."""

import threading
from collections import deque

from .._dispatch.call import Call
from .._dispatch.core import Core
from .._tasks.protocol import Callback, Loop
from .._tasks.wakeup import NEVER
from .._tasks.workers import spawn

#: Used in place of an epoch, for a call that is still on its way to the queue.
NOT_QUEUED = -1


class RestartBarrier:
    """Pauses the queue after an NPU restart, until each interrupted call is queued again or over.

    The calls come back one by one, on the event loop `loop`. Without the pause a lane would start
    the first to return, or a new call, out of order.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._epochs: dict[Call, int] = {}  # the epoch of each unfinished call's last job
        self._holds: deque[tuple[Callback, int]] = deque()  # each hold's release function and epoch
        self._missing: list[Call] = []

    def hold(self, core: Core, epoch: int) -> None:
        """Pause the queue (`core`) after an NPU restart, to keep interrupted calls in order.

        `epoch` is the epoch that the restart began. The queue resumes once every call from an
        earlier epoch has submitted a new job or has ended. The worker thread that has reloaded the
        contexts calls this before it ends its own pause, so that no lane can start a job in
        between.
        """
        once = threading.Lock()

        def release() -> None:
            if once.acquire(blocking=False):
                core.release(None)

        core.hold(None, NEVER)
        self._holds.append((release, epoch))
        self._loop.call_soon_threadsafe(self._release_if_complete)

    def note(self, call: Call, epoch: int) -> None:
        """Record the `epoch` in which `call` submits its job, so that a restart can wait for it.

        `epoch` is `NOT_QUEUED` for a call that is still on its way to the queue. If the queue is
        paused after a restart, and this was the last call that it waited for, it resumes. `forget`
        must be called when the call ends.
        """
        self._epochs[call] = epoch
        if self._holds:
            self._release_if_complete()

    def forget(self, call: Call) -> None:
        self._epochs.pop(call, None)
        if self._holds:
            self._release_if_complete()

    def _release_if_complete(self) -> None:
        while self._holds and not self._is_any_missing(self._holds[0][1]):
            release = self._holds[0][0]
            if not spawn(release):  # on a worker, where no signal handler can cut it short
                release()
            self._holds.popleft()

    def _is_any_missing(self, epoch: int) -> bool:
        # The list spares each call that comes back a search through all the others.
        while self._missing and self._epochs.get(self._missing[-1], epoch) >= epoch:
            self._missing.pop()
        if not self._missing:
            self._missing = [call for call, its in self._epochs.items() if its < epoch]
        return bool(self._missing)
