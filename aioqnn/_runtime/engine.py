"""The state of an open backend: its handles, queue and contexts, and the locks that guard them."""

import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter_ns
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from .._dispatch import logs
from .._dispatch.dispatcher import Dispatcher
from .._qnn.status import RESTARTED
from .._tasks.protocol import Loop
from .._tasks.wakeup import NEVER
from .._tasks.workers import Work, check_wanted, offload
from .._telemetry.recorder import Recorder
from ..errors import ClosedError, DeviceLostError
from ..options._settings import Settings
from . import process, recovery
from .driver import Driver
from .host import HostSession
from .info import BackendInfo, ModelStatistics, Statistics
from .native_context import ContextTable, NativeContext
from .native_model import NativeModel
from .restart_barrier import RestartBarrier
from .timeline import Timeline, timeline_of

T = TypeVar("T")


class Engine:
    """The state of an open backend, and the way to make every native call other than execute.

    `loop` is the event loop that it belongs to, and `lanes` is how many lanes its queue has.
    `opening.py` makes an engine, and then sets its `driver`, `dispatcher`, `recorder` and `info`.

    To avoid deadlock, a worker thread first pauses the queue and then takes `locks` in order, never
    the reverse.
    """

    driver: Driver
    dispatcher: Dispatcher
    recorder: Recorder
    info: BackendInfo

    def __init__(self, loop: Loop, lanes: int) -> None:
        self.loop, self.lanes = loop, lanes
        # AnyIO's own function looks up the running loop on each call. Newer versions give us the
        # implementation, which saves that.
        backend: Any = getattr(anyio.lowlevel.current_token(), "backend_class", anyio.lowlevel)
        self.checkpoint_if_cancelled: Callable[[], Awaitable[None]] = (
            backend.checkpoint_if_cancelled
        )
        self.table = ContextTable()
        # Its models' ONNX Runtime sessions, until they are freed.
        self.hosts: set[HostSession] = set()
        self.restart_barrier = RestartBarrier(loop)
        self.closed = self.forked = False
        #: Called on a worker, after a restart has freed every context and before they reload.
        self.on_restart: list[Callable[[], object]] = []
        #: Closed on a worker, after the contexts and before the backend's own handles.
        self.on_close = ExitStack()
        self._power_lock = threading.Lock()
        self._recovering = anyio.Lock()
        self._recovery: Work[None] | None = None  # outlives a caller that gives up
        self._stalled = 0  # how many calls wait for the recovery
        self._context_queues: dict[str, Any] = {}

    @property
    def locks(self) -> tuple[threading.Lock, threading.Lock]:
        """The engine's two locks, in the order to take them.

        The first is the QNN library's, which other engines share. The second guards changes of
        power mode.
        """
        return self.driver.library.lock, self._power_lock

    def check(self) -> None:
        """Raise `ClosedError` if the backend is closed, or belongs to another loop or process."""
        if self.forked:
            raise process.forked_error()
        if self.closed:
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

    def add_context(self, model: NativeModel, settings: Settings) -> NativeContext:
        """Add a context with these `settings` to `model`, and return it.

        The context has no QNN handle until it is loaded or created.
        """
        context_queue = self.dispatcher.core.new_context_queue()
        if settings.spill_fill:  # contexts that share that buffer never run at once
            context_queue = self._context_queues.setdefault(settings.spill_fill.name, context_queue)
        context = NativeContext(
            self.driver, self.table, context_queue, model.name, model.priority, settings
        )
        model.contexts.append(context)
        return context

    def add_host(self, model: NativeModel, session: HostSession) -> None:
        self._check_open()
        model.hosts.append(session)
        self.hosts.add(session)

    def free(self, model: NativeModel) -> None:
        """Free a model's host sessions and contexts, each even if another fails.

        It marks the model as closed first, and blocks until its running calls have ended.
        """
        model.mark_closed()
        with ExitStack() as steps:
            steps.callback(logs.flush)
            for context in model.contexts:
                steps.callback(self.free_context, context)
            for session in model.hosts:
                steps.callback(self.hosts.discard, session)
                steps.callback(session.close)

    def free_context(self, context: NativeContext) -> None:
        with self.exclusive(context):
            context.close()

    def gauges(self) -> tuple[int, int, float]:
        """Return the number of waiting calls, of running calls, and of busy seconds so far.

        The backend is busy while at least one call is inside it. Any thread may call this.
        """
        if self.forked:
            return 0, 0, 0.0  # the core's lock may have been held at the fork
        counts = self.dispatcher.core.counts()
        waiting = counts.queued + self.dispatcher.admission.waiting + self._stalled
        return waiting, counts.running, counts.busy / 1e9

    def statistics(self) -> Statistics:
        waiting, running, busy_time = self.gauges()
        models = self._model_statistics()
        return Statistics(
            waiting=waiting,
            running=running,
            completed=sum(model.completed for model in models.values()),
            failed=sum(model.failed for model in models.values()),
            cancelled=sum(model.cancelled for model in models.values()),
            timed_out=sum(model.timed_out for model in models.values()),
            restarts=self.table.restarts,
            busy_time=busy_time,
            models=models,
        )

    def _model_statistics(self) -> dict[str, ModelStatistics]:
        on_device = self.dispatcher.running()
        running = Counter(log.model for log in on_device)
        waiting = Counter(
            call.log.model
            for call in [*self.dispatcher.calls.values()]
            if call.log and call.is_waiting_for_device() and call.log not in on_device
        )
        return {
            model.name: ModelStatistics(
                waiting=waiting[model],
                running=running[model],
                completed=model.completed,
                failed=model.failures["error"],
                cancelled=model.failures["cancelled"],
                timed_out=model.failures["timeout"],
                busy_time=model.busy / 1e9,
                host_time=model.on_host / 1e9,
            )
            for model in [*self.dispatcher.history.models.values()]
        }

    def timeline(self) -> Timeline:
        running = self.dispatcher.running()
        return timeline_of([*self.dispatcher.history.calls], running, perf_counter_ns())

    # Native calls other than execute

    async def run(
        self,
        function: Callable[[], T],
        *,
        context: NativeContext | None = None,
        discard: Callable[[T], object] | None = None,
    ) -> T:
        """Call `function`, which makes QNN calls, on a worker thread, and return its result.

        It runs under the library's lock, with the queue of `context` paused if one is given, and
        once more if it fails because the NPU has restarted. If the caller is cancelled, the result
        is passed to `discard`, which frees it.
        """
        self.check()
        return await offload(self.run_blocking, function, context, discard=discard)

    def run_blocking(
        self,
        function: Callable[[], T],
        context: NativeContext | None = None,
        *,
        power: bool = False,
    ) -> T:
        """Call `function`, which makes QNN calls, under the library's lock, and return its result.

        If a `context` is given, its queue is paused meanwhile. With `power`, this takes the lock
        for power modes instead, so as not to wait for a load. If `function` fails because the NPU
        has restarted, it is called once more.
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
                    self.dispatcher.core.invalidate(self.table.epoch)
                raise

    @contextmanager
    def exclusive(
        self, context: NativeContext | None, *, power: bool = False, everything: bool = False
    ) -> Iterator[None]:
        """Hold the library's lock for the block, and pause the queue of `context` if one is given.

        With `power`, this takes the lock for power modes instead. With `everything`, or if there is
        only one lane, it pauses every queue and takes both locks. This blocks.
        """
        with ExitStack() as held:
            everything = everything or self.lanes == 1
            own = self._power_lock if power else self.driver.library.lock
            if context is not None and not everything:
                with own:  # wait for another's load first, while this context's calls go on
                    pass
            if everything or context is not None:
                context_queue = None if everything or context is None else context.context_queue
                self.dispatcher.core.hold(context_queue, NEVER)
                held.callback(self.dispatcher.core.release, context_queue)
            for lock in self.locks if everything else [own]:
                held.enter_context(lock)
            yield

    # NPU restarts

    def is_stale(self) -> bool:
        """Whether the NPU has restarted, and the contexts have yet to be reloaded."""
        return self.dispatcher.core.counts().epoch != self.table.epoch and not self.closed

    async def recover(self) -> None:
        """Reload the contexts if the NPU has restarted, and return when that is done.

        All callers share one reload, which goes on if they are cancelled.
        """
        self._stalled += 1
        try:
            async with self._recovering:  # one worker, however many callers
                if self.is_stale():
                    if self._recovery is None or self._recovery.done:
                        self._recovery = Work(self._recover)
                    await self._recovery.wait()
        finally:
            self._stalled -= 1

    def _recover(self) -> None:
        if self.is_stale():
            with self.exclusive(None, everything=True):
                if self.is_stale():
                    core, hooks = self.dispatcher.core, self.on_restart
                    recovery.recover(self.table, core, hooks, lambda: self.closed)
                    self.restart_barrier.hold(core, self.table.epoch)
