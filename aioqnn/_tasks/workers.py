"""Runs functions on worker threads, and lets a task await their results.

`offload` and `spawn` are for work that may block, and each gets a thread at once. `compute` and
`compute_to_end` are for work that only needs a processor, and they share a few threads.
"""

import contextvars
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import anyio.lowlevel

from ..errors import AbortedError, QnnError
from . import threads
from .loops import AsyncioLoop, current_loop
from .protocol import Callback
from .wakeup import NEVER, Wakeup

T = TypeVar("T")


class _Caller:
    """Tells a function on a worker thread whether the task that awaits it has stopped waiting.

    It holds a flag, and the callbacks to call when that task stops.
    """

    __slots__ = ("callbacks", "gone")

    def __init__(self) -> None:
        self.gone = False
        self.callbacks: list[Callback] = []

    def leave(self) -> None:
        self.gone = True
        for callback in self.callbacks.copy():
            callback()


_caller: contextvars.ContextVar[_Caller] = contextvars.ContextVar("caller")


def spawn(function: Callable[..., object], *args: Any) -> bool:
    """Start ``function(*args)`` on a worker thread, and do not wait for it.

    It takes no lock, so it is safe to call from a finalizer. Returns True if the function was
    started, and False if the system refuses a thread, as it does while Python exits.
    """

    def work_item() -> None:
        contextvars.Context().run(function, *args)

    try:
        threads.start(work_item)
    except QnnError:
        return False
    return True


class Work(Generic[T]):
    """A call of ``function(*args)`` on a worker thread, whose result a task can await with `wait`.

    Creating the object starts the function, and raises `QnnError` if the system refuses a thread.
    """

    _value: T

    def __init__(self, function: Callable[..., T], *args: Any) -> None:
        self.done = False
        self._error: BaseException | None = None
        self._discard: Callable[[T], object] | None = None
        self._lock = threading.Lock()
        self._wakeup = Wakeup(current_loop())
        self._start(functools.partial(contextvars.copy_context().run, self._run, function, args))

    def _start(self, work_item: threads.WorkItem) -> None:
        threads.start(work_item)

    def _run(self, function: Callable[..., T], args: tuple[Any, ...]) -> Callback | None:
        try:
            self._value = function(*args)
        except BaseException as error:
            self._error = error
        with self._lock:
            self.done, discard = True, self._discard
        if discard is None:
            return self._wakeup.wake_threadsafe
        if self._error is None:
            discard(self._value)
        return None

    def result(self) -> T:
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:
            self._error = None  # its traceback holds this object

    async def wait(self, discard: Callable[[T], object] | None = None) -> T:
        try:
            while not self.done:
                await self._wakeup.wait()
        except BaseException:
            with self._lock:
                done, self._discard = self.done, discard
            if done and discard is not None and self._error is None:
                spawn(discard, self._value)
            raise
        return self.result()

    async def wait_shielded(self, deadline: int = NEVER) -> None:
        await self._wakeup.wait_shielded(lambda: self.done, deadline)


class Cleanup(Work[T]):
    """A function for a worker thread that must run even if the system refuses to start threads.

    It is used to free QNN's handles. After a refusal, awaiting `wait_shielded` keeps asking for a
    thread. It runs the function on the event loop itself as soon as `is_quick`, a test given to the
    constructor, says that the function would not block.
    """

    def __init__(self, is_quick: Callable[[], bool], function: Callable[..., T], *args: Any):
        self._is_quick = is_quick
        self._refused: threads.WorkItem | None = None
        super().__init__(function, *args)

    def _start(self, work_item: threads.WorkItem) -> None:
        try:
            threads.start(work_item)
        except QnnError:
            self._refused = work_item

    def _try_again(self) -> bool:
        work_item, self._refused = self._refused, None
        if work_item is not None:
            if self._is_quick():
                work_item()
            else:
                self._start(work_item)
        return self.done

    async def wait_shielded(self, deadline: int = NEVER) -> None:
        every = None if self._refused is None else 0.005
        await self._wakeup.wait_shielded(self._try_again, deadline, every)


class _Computation(Work[T]):
    def __init__(
        self, priority: int, caller: _Caller, function: Callable[..., T], *args: Any
    ) -> None:
        self._priority = priority
        super().__init__(_run_if_wanted, caller, function, args)

    def _start(self, work_item: threads.WorkItem) -> None:
        threads.queue(work_item, self._priority)


def _run_for(caller: _Caller, function: Callable[..., T], args: tuple[Any, ...]) -> T:
    _caller.set(caller)
    return function(*args)


def _run_if_wanted(caller: _Caller, function: Callable[..., T], args: tuple[Any, ...]) -> Any:
    return None if caller.gone else _run_for(caller, function, args)


async def import_loop_support() -> None:
    """Import AnyIO's backend for the running loop on a worker, since that takes 20 ms."""
    name = f"anyio._backends._{'asyncio' if isinstance(current_loop(), AsyncioLoop) else 'trio'}"
    with suppress(ImportError):
        await import_off_loop([name])


#: Modules that are fully imported. `sys.modules` also lists those that a thread is still importing.
_imported: set[str] = set()


async def import_off_loop(names: Sequence[str]) -> None:
    """Import the modules `names` on a worker, so that later imports do not block the event loop."""
    if not _imported.issuperset(names):
        await Work(lambda: [importlib.import_module(name) for name in names]).wait()
        _imported.update(names)


async def offload(
    function: Callable[..., T], *args: Any, discard: Callable[[T], object] | None = None
) -> T:
    """Run ``function(*args)`` on a worker thread, and return its result.

    If the awaiting task is cancelled, it resumes at once and the function goes on. The function can
    call `check_wanted` to find that out. A result that nobody awaits any more is passed to
    `discard` on a worker thread, so that it can be freed.
    """
    caller = _Caller()
    await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        work: Work[T] = Work(_run_for, caller, function, args)
        return await work.wait(discard)
    finally:
        caller.leave()


def check_wanted() -> None:
    """On a worker thread, raise `AbortedError` if the task that awaits this work was cancelled.

    Call it after waiting for a lock. By then the cancelled task may have gone on to other things,
    which the function could undo. It never raises in a function that neither `offload` nor
    `compute` started.
    """
    if _caller.get(_Caller()).gone:
        raise AbortedError("the call was given up before it began.")


@contextmanager
def when_given_up(callback: Callback) -> Iterator[None]:
    """Call `callback` if the task that awaits this worker thread is cancelled during the block.

    It is a context manager for a function on a worker thread. It lets the function wake from a
    blocking wait, and then call `check_wanted`, which raises. The callback runs on any thread, at
    once if the task is already cancelled, and perhaps twice or just after the block. So it should
    only set an event or notify a condition.
    """
    caller = _caller.get(_Caller())
    caller.callbacks.append(callback)
    try:
        if caller.gone:
            callback()
        yield
    finally:
        caller.callbacks.remove(callback)


async def compute(function: Callable[..., T], *args: Any, priority: int = 0) -> T:
    """Run ``function(*args)``, which must never block, on a worker, and return its result.

    Such functions take turns on a few threads, and one with a higher `priority` gets its turn
    sooner. A cancelled caller resumes at once, and if the function has not started by then, it
    never does.
    """
    caller = _Caller()
    await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        return await _Computation(priority, caller, function, *args).wait()
    finally:
        caller.leave()


async def compute_to_end(function: Callable[..., T], *args: Any, priority: int = 0) -> T:
    """Run ``function(*args)``, which must never block, on a worker, and return its result.

    A cancellation takes effect only when the function has returned. Such functions take turns on a
    few threads, and one with a higher `priority` gets its turn sooner.
    """
    caller = _Caller()
    try:
        work = _Computation(priority, caller, function, *args)
        await work.wait_shielded()
    finally:
        caller.leave()
    return work.result()
