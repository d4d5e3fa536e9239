"""Creates, triggers and frees QnnSignal handles, with which QNN aborts or times out a call."""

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

_INITIAL_TIMEOUT = 3600.0  # a timeout signal needs one, until a call sets its own


def _trigger(library: Library, signal: CData, running: Callable[[], bool]) -> None:
    """Trigger the abort signal `signal`, and block until the QNN call that uses it has stopped.

    The call may not have taken the signal yet, so the trigger is retried while QNN reports the
    signal as idle and `running()` says that the call is still under way. If QNN refuses the trigger
    for another reason, this returns without an error, and the call runs on.
    """
    pause = 0.0001
    # IDLE means that the call has not yet got as far as taking the signal.
    while running() and code_of(library.status("signalTrigger", signal)) == SIGNAL_IDLE:
        time.sleep(pause)
        pause = min(2 * pause, 0.01)


class SignalPool:
    """A backend's QnnSignal handles, which abort running calls or time them out.

    It creates them in `library`, for the QNN handle `backend`. The lists `aborts` and `timeouts`
    each have `slots` of them, one for each call that can run at once, or are empty if the backend
    cannot make that kind. Only running calls hold a signal, so a few serve any number of calls and
    cancel tokens.
    """

    def __init__(self, library: Library, backend: CData, slots: int) -> None:
        self._library, self._backend = library, backend
        with logs.probing():
            self.aborts = self._create(properties.ABORT_SIGNALS, slots, None)
            self.timeouts = self._create(properties.TIMEOUT_SIGNALS, slots, _INITIAL_TIMEOUT)

    def _create(self, capability: int, count: int, timeout: float | None) -> list[CData]:
        """Create `count` QnnSignal handles.

        They are abort signals if `timeout` is None, and otherwise time out after that many seconds.
        `capability` is the QNN property by which a backend claims to have such signals. The list is
        empty if the backend does not claim it, or claims it and then cannot make them all.
        """
        signals: list[CData] = []
        for _ in range(count if self._library.supports(capability) else 0):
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
    """The QnnSignal for one load or finalize, which another thread can trigger with `abort`.

    `lend` creates it in `library`, for the QNN handle `backend`. An abort that comes before that
    takes effect once the signal exists. An abort has no effect if `lend` made a timeout signal.
    """

    def __init__(self, library: Library, backend: CData) -> None:
        self._library, self._backend = library, backend
        self._lock = threading.Lock()
        self._in_use: CData | None = None
        self._fired: threading.Event | None = None
        self._aborted = False

    @contextmanager
    def lend(self, timeout: float | None) -> Iterator[CData]:
        """A context manager that creates a QnnSignal, gives its handle, and frees it afterwards.

        It is an abort signal if `timeout` is None, and otherwise a signal that times out after that
        many seconds. The handle is NULL if the backend cannot make one. This blocks, so use it on a
        worker thread.
        """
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
