"""Carries a caller's cancellation to the thread that works for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from ..._tasks.workers import offload
from ...errors import AbortedError

if TYPE_CHECKING:
    from subprocess import Popen

T = TypeVar("T")


class Job:
    """Blocking work on one thread, which may wait for a lock or for a child process."""

    def __init__(self) -> None:
        self._abandoned = threading.Event()
        self._child: Popen[bytes] | None = None

    @classmethod
    async def run(cls, work: Callable[["Job"], T]) -> T:
        job = cls()
        try:
            return await offload(work, job)
        finally:
            job._abandoned.set()
            if child := job._child:
                child.kill()  # the thread reaps it, and removes its files

    def pause(self, seconds: float = 0) -> None:
        """Wait, and raise if nobody wants the result any more."""
        if self._abandoned.wait(seconds):
            raise AbortedError("the load was cancelled.")

    @contextmanager
    def owning(self, child: "Popen[bytes]") -> Iterator[None]:
        self._child = child
        try:
            self.pause()  # a cancellation that came before there was a child to kill
            yield
            self.pause()
        finally:
            self._child = None
            child.kill()
