"""Frees a backend and its models in the right order, when they are closed or garbage collected."""

import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .._tasks.wakeup import NEVER, deadline_after, seconds_until
from .._tasks.workers import Cleanup, spawn
from . import process
from .engine import Engine
from .native_model import NativeModel

#: Seconds that closing waits for the backend's calls to end, before it warns and returns.
GRACE = 10.0


class Teardown:
    """Frees the models and native handles of one `engine` in the right order.

    It serves an explicit close, garbage collection and Python's exit. For the last of those, this
    object is in the process-wide set `process.live` for as long as the engine has handles.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: Held while the engine opens or shuts down.
        self.changing = threading.Lock()
        self._deadlines: weakref.WeakKeyDictionary[object, list[int]] = weakref.WeakKeyDictionary()

    async def close_model(self, model: NativeModel) -> None:
        engine = self._engine
        if not engine.forked and not engine.closed:
            model.mark_closed()
            engine.dispatcher.fail(model, model.name)
            await self._free(model, model.name, engine.free, model)

    async def aclose(self) -> None:
        engine = self._engine
        if engine.forked:
            return
        self._stop_calls()
        try:
            await self.free_everything()
        finally:
            if self in process.live:
                engine.loop.call_soon_threadsafe(engine.dispatcher.give_up)
            if engine.loop.is_current():
                await engine.recorder.aclose()
            else:
                engine.recorder.close()

    async def free_everything(self) -> None:
        await self._free(self, "the Backend", self.shut_down)

    async def _free(self, who: object, name: str, free: Callable[..., Any], *args: Any) -> None:
        """Call ``free(*args)`` on a worker thread and wait for it, even if this task is cancelled.

        `who` is the object that is being freed, and all who close it share one deadline of `GRACE`
        seconds. After that, this warns that `name` is still in use and returns, and the worker goes
        on alone. Once one wait for `who` has ended, a later call returns at once and does nothing.
        """
        # All who close it share one deadline. The list is emptied once a wait has ended.
        deadlines = self._deadlines.setdefault(who, [deadline_after(GRACE)])
        if not deadlines:
            return
        work = Cleanup(self._is_idle, free, *args)
        try:
            await work.wait_shielded(deadlines[0])
        finally:
            first, deadlines[:] = bool(deadlines), []
            if first and not work.done:
                warnings.warn(
                    f"{self._engine.driver.library.who} has not let go of {name} {GRACE:g} s after "
                    "it was closed: it is hung, or busy with a long call or load. The memory stays "
                    "allocated until it does.",
                    RuntimeWarning,
                    stacklevel=4,
                )
        if work.done:
            work.result()

    def _is_idle(self) -> bool:
        """Whether no call, load or host session is running, so that freeing need not wait."""
        engine = self._engine
        if self not in process.live:
            return not self.changing.locked()
        busy = any(lock.locked() for lock in (self.changing, *engine.locks))
        busy = busy or any(session.is_running for session in [*engine.hosts])
        return not busy and not engine.dispatcher.core.counts().running

    def _stop_calls(self) -> None:
        self._engine.closed = True
        self._engine.dispatcher.fail(None, "the Backend")

    def shut_down(self, deadline: int = NEVER) -> bool:
        """Free everything that the engine holds: host sessions, contexts, and then its own handles.

        This blocks until running calls have ended. Returns True once all is freed, or False if
        `deadline` (in nanoseconds of `perf_counter_ns`) came first.
        """
        engine = self._engine
        with ExitStack() as held:
            if not _acquire(held, self.changing, deadline):
                return False
            if self not in process.live:
                return True
            self._stop_calls()
            if not self.close_hosts(deadline):
                return False
            core = engine.dispatcher.core
            if not core.hold(None, deadline):
                return False
            if not all(_acquire(held, lock, deadline) for lock in engine.locks):
                return False
            core.invalidate(core.counts().epoch)
            with ExitStack() as steps:  # last first, and each even if another fails
                steps.callback(process.live.discard, self)
                steps.callback(self._stop_listening)
                steps.callback(engine.driver.close)
                steps.push(engine.on_close)
                for context in engine.table.live:
                    steps.callback(context.close)
                steps.callback(core.stop)
        return True

    def close_hosts(self, deadline: int) -> bool:
        """Stop the loads and runs of the engine's ONNX Runtime sessions, and free the sessions.

        Returns True once all are freed, or False if `deadline` (in nanoseconds of
        `perf_counter_ns`) came first.
        """
        return all(session.close(deadline) for session in [*self._engine.hosts])

    def _stop_listening(self) -> None:
        dispatcher = self._engine.dispatcher
        if not self._engine.loop.call_soon_threadsafe(dispatcher.close):
            dispatcher.close()

    def dropped(self, model: NativeModel | None = None) -> None:
        """Free a `model` that was garbage collected unclosed, or the whole backend if None.

        A worker thread does the freeing, so this never blocks.
        """
        if self._engine.forked or self._engine.closed:
            return
        if model is None:
            spawn(self._close_collected)
        elif not model.closed:
            spawn(self._free_collected, model)

    def _free_collected(self, model: NativeModel) -> None:
        model.mark_closed()
        self._engine.dispatcher.fail(model, model.name)  # its compiles in the background
        self._engine.free(model)

    def _close_collected(self) -> None:
        self.shut_down()
        self._engine.recorder.close()

    def disown(self) -> None:
        """Mark the engine as unusable in a forked child, since its handles are the parent's."""
        self._engine.forked = True
        if hasattr(self._engine, "dispatcher"):
            self._engine.dispatcher.disown()


class Lease:
    """Keeps a `model` loaded, and has `teardown` free it when this object is garbage collected.

    It also keeps alive the `backend` that loaded the model, and gives access to its `engine`. A
    `Context` and all its graphs hold the same lease. If the graphs held their context instead, that
    would be a reference cycle, and only a full collection would free the model.
    """

    def __init__(
        self, backend: object, engine: Engine, teardown: Teardown, model: NativeModel
    ) -> None:
        self._backend = backend  # which closes when it is collected
        self.engine, self.teardown, self.model = engine, teardown, model
        weakref.finalize(self, teardown.dropped, model).atexit = False

    def check(self) -> None:
        self.engine.check()
        self.model.check()


def _acquire(held: ExitStack, lock: threading.Lock, deadline: int) -> bool:
    """Take `lock` until `held` closes, and return True. Returns False if `deadline` comes first."""
    seconds = seconds_until(deadline)
    if acquired := lock.acquire(timeout=-1 if seconds is None else seconds):
        held.callback(lock.release)
    return acquired
