"""The event loop that all sessions share, and how a thread waits for work on it.

The loop has a thread of its own. But waking that thread and being woken by it take longer than all
the rest of a brief call. So after such a call the thread lends the loop out, and a caller who is
alone runs the loop itself until its result is there. The thread takes the loop back as soon as a
second caller comes, a call is not brief after all, or the calls pause.
"""

import asyncio
import contextvars
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, Generic, TypeVar

from opentelemetry import context as tracing

from .._tasks import threads
from .._tasks.loops import current_loop
from ..errors import AbortedError

T = TypeVar("T")

# Seconds between looks at `RunOptions.terminate`, which is a plain flag. Windows also lets Ctrl-C
# through only between two waits.
_LOOK_AGAIN = 0.02
#: A call of fewer seconds than this is brief.
BRIEF = 0.001
# The thread takes the loop back if no caller has started on it for this many seconds.
_LOAN = 0.005
# Handlers of these often raise, and inside a loop's callback the exception would only be logged.
_ENDING_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGALRM") if hasattr(signal, name)
]


class _Request(Generic[T]):
    """An async function, `work`, that a thread wants run on the sessions' shared event loop.

    The lock `done` is released once the function has left its `result` or `error` here. `may_lead`
    says that the waiting thread is free to run that loop itself, which is quicker for a brief call
    than waking the loop's own thread.
    """

    __slots__ = ("done", "error", "is_led", "may_lead", "result", "span", "task", "work")
    result: T

    def __init__(self, work: Callable[[], Awaitable[T]], *, may_lead: bool) -> None:
        self.work, self.span = work, tracing.get_current()
        #: Whether its caller's thread could run the loop, and whether it is doing so.
        self.may_lead, self.is_led = may_lead, False
        self.task: asyncio.Task[None] | None = None
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()


class _Portal:
    """The event loop on which all blocking ONNX Runtime sessions run their async calls.

    Making it starts a thread that runs the loop. After a brief call, that thread pauses and lends
    the loop out, so that a lone caller can run it on its own thread, which is quicker.
    """

    def __init__(self) -> None:
        # Windows' default loop has no `add_reader`, and so takes longer to hear from a lane.
        self._loop = asyncio.SelectorEventLoop()
        self.tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly
        #: Held by the thread that runs the loop.
        self._running = threading.RLock()
        self._is_lent = False
        self.loans = 0  # how many calls have run the loop themselves
        self._wanted_back = threading.Event()
        try:
            threading.Thread(target=self._serve, name="aioqnn loop", daemon=True).start()
        except RuntimeError:
            self._loop.close()
            raise threads.refusal() from None

    def _serve(self) -> None:
        """Run the shared event loop for ever. This is the body of the loop's own thread.

        After a brief call the loop stops, so that the next callers can run it on their own threads.
        This thread then waits, and runs it again once the calls pause or a waiting caller asks it
        to.
        """
        while True:
            while not self._running.acquire(timeout=_LOAN / 10):
                self._stop_soon()
            try:
                self._loop.run_forever()
            finally:
                self._running.release()
            seen = None
            while self._is_lent and seen != self.loans:
                seen = self.loans
                if self._wanted_back.wait(_LOAN):
                    break
            self._is_lent = False
            self._wanted_back.clear()

    def _stop_soon(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _start(self, request: _Request[T]) -> None:
        # Only the caller's span is carried over: its context variables may say that trio runs.
        request.task = self._loop.create_task(self._run(request), context=contextvars.Context())
        self.tasks.add(request.task)

    async def _run(self, request: _Request[T]) -> None:
        began = perf_counter()
        try:
            if request.span:
                tracing.attach(request.span)  # to the task's own context, which ends with it
            request.result = await request.work()
        except BaseException as error:
            request.error = error
        finally:
            self.tasks.discard(request.task)
            request.task = None
            if request.is_led:
                self._loop.stop()
            elif request.may_lead and not self.tasks and perf_counter() - began < BRIEF:
                self._is_lent = True
                self._loop.stop()
            request.done.release()

    def _cancel(self, request: _Request[T]) -> None:
        if (task := request.task) is not None:
            task.add_done_callback(self.tasks.discard)  # in case it never starts
            task.cancel()

    def _lead(self, request: _Request[T]) -> bool:
        """Start `request`, and run the shared event loop on the calling thread until it stops.

        That saves waking the loop's own thread. Returns False, with nothing started, if another
        thread is running the loop. True means that the request was started. It has usually finished
        too, but not if the loop's own thread took the loop back first, or Ctrl-C stopped it.
        """
        try:
            if not self._running.acquire(blocking=False):
                return False
            self.loans += 1
            request.is_led = True
            self._start(request)
            self._loop.run_forever()
            return True
        finally:
            request.is_led = False
            with suppress(RuntimeError):  # it was not acquired
                self._running.release()

    def _lead_on_main_thread(self, request: _Request[T]) -> bool:
        """Start `request` and run the shared event loop on the main thread, with Ctrl-C deferred.

        Ctrl-C stops the loop and is handled afterwards, or it could be raised inside another
        caller's task. Returns True if the request was started, though it may not have finished.
        Returns False, with nothing started, if another thread is running the loop, or if the
        program has a handler for SIGTERM or SIGALRM, which might raise inside the loop too.
        """
        if any(callable(signal.getsignal(number)) for number in _ENDING_SIGNALS):
            request.may_lead = False
            return False
        if not callable(handler := signal.getsignal(signal.SIGINT)):
            return self._lead(request)
        caught: list[Any] = []

        def put_off(*arguments: Any) -> None:
            caught[:] = arguments
            self._stop_soon()

        try:
            signal.signal(signal.SIGINT, put_off)
            return self._lead(request)
        finally:
            signal.signal(signal.SIGINT, handler)
            if caught:
                handler(*caught)

    def start_soon(self, request: _Request[T]) -> None:
        """Schedule `request` on the event loop. This takes no lock, so a finalizer may call it."""
        self._loop.call_soon_threadsafe(self._start, request)

    def finish(self, request: _Request[T], run_options: Any) -> None:
        """Start `request` on the shared event loop, and block until it holds its result or error.

        `run_options` is ONNX Runtime's `RunOptions`, or None. If its `terminate` is set during the
        wait, the request is cancelled and `AbortedError` is raised. An interruption such as Ctrl-C
        cancels it too. An error of the request's own is left in it, and not raised.
        """
        try:
            is_started = False
            if self._is_lent and request.may_lead:
                is_main = threading.current_thread() is threading.main_thread()
                is_started = self._lead_on_main_thread(request) if is_main else self._lead(request)
            if not is_started:
                self.start_soon(request)
            if request.done.acquire(blocking=False):
                return
            if self._is_lent:
                self._wanted_back.set()
            while not request.done.acquire(timeout=_LOOK_AGAIN):
                if run_options is not None and run_options.terminate:
                    raise AbortedError("RunOptions.terminate was set.")
        except BaseException:
            self._loop.call_soon_threadsafe(self._cancel, request)
            raise


_starting = threading.Lock()
_portal: _Portal | None = None


def shared_portal() -> _Portal:
    global _portal
    with _starting:
        if _portal is None:
            _portal = _Portal()
        return _portal


def _runs_no_loop() -> bool:
    try:
        current_loop()
    except RuntimeError:
        return True
    return False


def call(work: Callable[[], Awaitable[T]], run_options: Any = None) -> T:
    """Run the async function `work` on the sessions' shared event loop, and block for its result.

    It runs under the caller's current span. Ctrl-C cancels it. So does setting `terminate` on
    `run_options`, an ONNX Runtime `RunOptions`, which raises AbortedError.
    """
    request = _Request(work, may_lead=_runs_no_loop())
    (_portal or shared_portal()).finish(request, run_options)
    if request.error is None:
        return request.result
    try:
        raise request.error
    finally:
        request.error = None  # its traceback holds the request


def call_soon(work: Callable[[], Awaitable[object]]) -> None:
    """Start the async function `work` on the sessions' shared event loop, without waiting for it.

    This takes no lock, so a finalizer may call it. It does nothing if that loop has not been
    started.
    """
    if _portal is not None:
        _portal.start_soon(_Request(work, may_lead=False))


def _after_fork() -> None:
    """In a forked child, forget the parent's shared event loop, so that the child starts its own.

    The old loop is kept alive, because closing it would break the parent's.
    """
    global _portal, _starting
    _inherited.append(_portal)
    _portal, _starting = None, threading.Lock()


_inherited: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
