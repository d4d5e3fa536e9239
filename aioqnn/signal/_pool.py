"""A backend's QnnSignal handles."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._dispatch import logs
from .._qnn import handles, properties
from .._qnn.abi import CData
from .._qnn.library import Library
from .._qnn.status import SIGNAL_IDLE, code_of
from .._tasks.workers import spawn

_UNTIL_SET = 3600.0  # a timeout signal needs some duration; each call sets its own


def _trigger(library: Library, signal: CData, running: Callable[[], bool]) -> None:
    """Trigger an abort signal, retrying while `running()`. Blocks until the call has stopped."""
    pause = 0.0001
    # IDLE means that the call has not yet got as far as taking the signal.
    while running() and code_of(library.status("signalTrigger", signal)) == SIGNAL_IDLE:
        time.sleep(pause)
        pause = min(2 * pause, 0.01)


class SignalPool:
    """An abort and a timeout signal for each slot in the queue, if the backend can make them.

    Only running calls hold a signal, so a few serve any number of calls and tokens.
    """

    def __init__(self, library: Library, backend: CData, slots: int) -> None:
        self._library, self._backend = library, backend
        with logs.probing():
            self.aborts = self._create(properties.ABORT_SIGNALS, slots, None)
            self.timeouts = self._create(properties.TIMEOUT_SIGNALS, slots, _UNTIL_SET)

    def _create(self, claim: int, count: int, timeout: float | None) -> list[CData]:
        """`count` signals, or none: some backends claim signals and cannot make one."""
        signals: list[CData] = []
        for _ in range(count if self._library.supports(claim) else 0):
            if not (signal := handles.create_signal(self._library, self._backend, timeout)):
                self._free(signals)
                break
            signals.append(signal)
        return signals

    def _free(self, signals: list[CData]) -> None:
        while signals:
            handles.free(self._library, "signal", signals.pop())

    def trigger(self, slot: int, running: Callable[[], bool]) -> None:
        _trigger(self._library, self.aborts[slot], running)

    def close(self) -> None:
        self._free(self.aborts)
        self._free(self.timeouts)


class OneSignal:
    """The signal of one load or finalize, which `abort` can reach from another thread."""

    def __init__(self, library: Library, backend: CData) -> None:
        self._library, self._backend = library, backend
        self._lock = threading.Lock()
        self._in_use: CData | None = None
        self._fired: threading.Event | None = None
        self._aborted = False

    @contextmanager
    def lend(self, timeout: float | None) -> Iterator[CData]:
        """An abort signal, or with `timeout` a timeout signal; NULL if there is none. Blocks."""
        signal = handles.create_signal(self._library, self._backend, timeout)
        with self._lock:
            self._in_use = signal if timeout is None else None
        if self._aborted:  # while the signal was being made
            self.abort()
        try:
            yield signal
        finally:
            with self._lock:
                self._in_use, fired = None, self._fired
            if fired is not None:
                fired.wait()
            handles.free(self._library, "signal", signal)

    def abort(self) -> None:
        with self._lock:
            self._aborted = True
            if self._in_use and self._fired is None:
                self._fired = fired = threading.Event()
                if not spawn(self._fire, self._in_use, fired):
                    fired.set()

    def _fire(self, signal: CData, fired: threading.Event) -> None:
        try:
            _trigger(self._library, signal, lambda: bool(self._in_use))
        finally:
            fired.set()
