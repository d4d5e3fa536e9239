"""An open backend: its handles, its queue, its contexts, and whose turn it is to use them."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from .._dispatch import logs
from .._dispatch.dispatcher import Dispatcher, window
from .._qnn.discovery import find_library
from .._qnn.library import Library, open_library
from .._qnn.socs import soc_name
from .._qnn.status import RESTARTED
from .._tasks.loops import Loop, current_loop
from .._tasks.wakeup import NEVER
from .._tasks.workers import Work, check_wanted, import_loop_support, offload
from .._telemetry.recorder import Recorder
from ..errors import ClosedError, DeviceLostError
from ..profile import Tracing
from . import process, recovery
from .closing import Closer
from .driver import Driver
from .info import BackendInfo, Statistics
from .native_context import NativeContext

T = TypeVar("T")

_SPARE_SEATS = 2  # for calls that start while a trigger is still on its way to an old seat


class Engine:
    """A worker first holds the queue and then takes `locks` in order, never the reverse."""

    driver: Driver
    dispatcher: Dispatcher
    recorder: Recorder
    info: BackendInfo

    def __init__(self, loop: Loop, lanes: int) -> None:
        self.loop, self._lanes = loop, lanes
        # AnyIO's own function finds out anew on each call which loop runs. Newer ones tell us.
        its_half: Any = getattr(anyio.lowlevel.current_token(), "backend_class", anyio.lowlevel)
        self.checkpoint_if_cancelled: Callable[[], Awaitable[None]] = (
            its_half.checkpoint_if_cancelled
        )
        self.residents: dict[NativeContext, None] = {}  # those that have a handle, oldest first
        self.epoch = 0  # of their handles; the core's is higher after an NPU restart
        self.restarts = 0
        self.closed = self.forked = False
        #: Called on a worker, after a restart has freed every context and before they reload.
        self.on_restart: list[Callable[[], object]] = []
        #: Closed on a worker, after the contexts and before the backend's own handles.
        self.on_close = ExitStack()
        self._lock = threading.Lock()  # over native calls but execute, signalTrigger and power
        self._power_lock = threading.Lock()
        self.locks = self._lock, self._power_lock
        self.closer = Closer(self)
        self._recovering = anyio.Lock()
        self._recovery: Work[None] | None = None  # outlives a caller that gives up
        self._stalled = 0  # calls that wait for it
        self._gates: dict[str, Any] = {}

    @classmethod
    async def open(
        cls,
        library: str | os.PathLike[str],
        soc: int | str | None,
        options: object,
        lanes: int,
        max_pending: int,
        tracing: Tracing | None,
    ) -> "Engine":
        process.check_not_forked()
        await import_loop_support()
        engine = cls(current_loop(), lanes)
        await offload(engine._open, library, soc, options, max_pending, discard=Closer.shut_down)
        try:
            info = engine.info
            engine.recorder = Recorder(
                tracing,
                backend=info.name,
                soc=info.soc,
                emulated=info.emulated,
                gauges=engine._load,
            )
            await engine.dispatcher.listen()
        except BaseException:
            await engine.closer.free_everything()
            raise
        return engine

    def _open(
        self, library: str | os.PathLike[str], soc: int | str | None, options: object, room: int
    ) -> Closer:
        with self.closer.changing, ExitStack() as undo:
            process.live.add(self.closer)
            undo.callback(process.live.discard, self.closer)
            if _runs_one_at_a_time(open_library(find_library(library))):
                self._lanes = 1
            self.driver = driver = Driver(library, soc, options, window(self._lanes) + _SPARE_SEATS)
            undo.callback(driver.close)
            self.dispatcher = Dispatcher(
                self.loop, driver.library, driver.seats, driver.signals.trigger, self._lanes, room
            )
            undo.pop_all()
        self.info = BackendInfo(
            name=driver.library.name,
            path=driver.library.path,
            sdk_version=driver.library.build_id,
            api_version=driver.library.api_version,
            soc=soc_name(driver.soc) if driver.soc else None,
            emulated=driver.library.emulated,
            dispatcher=self.dispatcher.core.name,
        )
        return self.closer

    def check(self) -> None:
        """Raise unless the running task may use the backend."""
        if self.forked:
            raise process.forked_error()
        self._check_open()
        if not self.loop.is_current():
            raise ClosedError(
                "this Backend belongs to the event loop that opened it, and this is another. Open "
                "a Backend on each loop, or pass the call over with run_coroutine_threadsafe."
            )

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError(
                "the Backend is closed. Use its graphs inside its `async with` block."
            )

    def gate(self, group: str | None) -> Any:
        """A context's place in the queue. Contexts of one group never run at once."""
        gate = self.dispatcher.core.gate()
        return gate if group is None else self._gates.setdefault(group, gate)

    def _load(self) -> tuple[int, int, float]:
        """Calls waiting, calls running, and busy seconds. From any thread."""
        if self.forked:
            return 0, 0, 0.0  # the core's lock may have been held at the fork
        counts = self.dispatcher.core.counts()
        waiting = counts.queued + self.dispatcher.admission.waiting + self._stalled
        return waiting, counts.running, counts.busy / 1e9

    def statistics(self) -> Statistics:
        waiting, running, busy_time = self._load()
        return Statistics(
            waiting=waiting,
            running=running,
            completed=self.dispatcher.completed,
            failed=self.dispatcher.failed,
            cancelled=self.dispatcher.cancelled,
            timed_out=self.dispatcher.timed_out,
            restarts=self.restarts,
            busy_time=busy_time,
        )

    # Native calls other than execute

    async def run(
        self,
        function: Callable[[], T],
        *,
        context: NativeContext | None = None,
        discard: Callable[[T], object] | None = None,
    ) -> T:
        """`run_blocking`, off the loop. If the caller is cancelled, `discard` gets the result."""
        self.check()
        return await offload(self.run_blocking, function, context, discard=discard)

    def run_blocking(
        self,
        function: Callable[[], T],
        context: NativeContext | None = None,
        *,
        power: bool = False,
    ) -> T:
        """Make native calls: one worker at a time, and between the calls of `context`.

        `power` control has turns of its own, so as not to wait for a load. If the NPU restarts
        under `function`, it is called once more.
        """
        try:
            return self._attempt(function, context, power)
        except DeviceLostError as error:
            if error.code != RESTARTED:
                raise
        return self._attempt(function, context, power)

    def _attempt(self, function: Callable[[], T], context: NativeContext | None, power: bool) -> T:
        self._recover()
        with self.exclusive(context, power=power), logs.attached():
            check_wanted()
            self._check_open()
            if context is not None:
                context.check()
            try:
                return function()
            except DeviceLostError as error:
                if error.code is not None:
                    self.dispatcher.core.invalidate(self.epoch)
                raise

    @contextmanager
    def exclusive(
        self, context: NativeContext | None, *, power: bool = False, everything: bool = False
    ) -> Iterator[None]:
        with ExitStack() as held:
            everything = everything or self._lanes == 1
            if everything or context is not None:
                gate = None if everything or context is None else context.gate
                self.dispatcher.core.hold(gate, NEVER)
                held.callback(self.dispatcher.core.release, gate)
            own = self._power_lock if power else self._lock
            for lock in self.locks if everything else [own]:
                held.enter_context(lock)
            yield

    # NPU restarts

    def is_stale(self) -> bool:
        return self.dispatcher.core.counts().epoch != self.epoch and not self.closed

    async def recover(self) -> None:
        """Return once the contexts have been brought back from any restart so far."""
        self._stalled += 1
        try:
            async with self._recovering:  # one worker, and callers go on in the order they came
                if self.is_stale():
                    if self._recovery is None or self._recovery.done:
                        self._recovery = Work(self._recover)
                    await self._recovery.wait()
        finally:
            self._stalled -= 1

    def _recover(self) -> None:
        if self.is_stale():
            with self.exclusive(None, everything=True):
                recovery.recover(self)


def _runs_one_at_a_time(library: Library) -> bool:
    """QAIRT 2.47's emulator deadlocks within seconds when two contexts execute at once."""
    return library.emulated and library.api_version < (2, 40)
