"""The loop's side of the queue: it hands calls to the core and results back to their callers."""

import itertools
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from .._qnn.abi import CData
from .._qnn.library import Library
from .._tasks.protocol import Callback, Loop
from .._tasks.wakeup import check_timeout
from .._tasks.workers import spawn
from ..errors import AbortedError, ClosedError, InputError, QnnError, TimedOutError
from . import extension, logs
from .admission import Admission
from .call import Call
from .call_modes import CallMode
from .core import Conversion, Converter, Core, Plan, Slot
from .delays import Delay, delay_of, explain
from .history import CallLog, History
from .tokens import Token, state_of

#: Fires a slot's abort signal, for as long as `running()`. Blocks.
Trigger = Callable[[int, Callable[[], bool]], None]

#: A later graph of a chain: its plan, its arrays, and any memory handles for them.
Link = tuple[Plan, Sequence[np.ndarray[Any, Any]], Sequence[CData | None] | None]


def window(lanes: int) -> int:
    """The most jobs that may run at once on a backend that was opened with this many `lanes`.

    With several lanes it is one more, which is kept for a job of higher priority than all those
    that are running. With one lane it is 1.
    """
    return 1 if lanes == 1 else lanes + 1


class Dispatcher:
    """Submits calls to the core, and hands their results back to the tasks that wait for them.

    It creates the core, which calls the QNN `library`. `slots` has the signals and profile handles
    for running jobs, and `trigger` fires a slot's abort signal. `lanes` jobs may run at once, and
    `max_pending` calls may be in the queue. Use it on the thread of `loop`, except where a method
    says otherwise.

    A signal handler may raise between any two bytecodes here. So a job's buffers are referenced
    from before the core gets the job until the core has forgotten it, and every step is safe to
    repeat.
    """

    core: Core

    def __init__(
        self,
        loop: Loop,
        library: Library,
        slots: Sequence[Slot],
        trigger: Trigger,
        lanes: int,
        max_pending: int,
    ) -> None:
        """Create the core, whose lanes call the QNN `library`. This blocks, on any thread.

        Results will be delivered on `loop`, once `listen` has been awaited. `slots` has the signals
        and profile handles for running jobs, and `trigger` fires a slot's abort signal. `lanes`
        jobs may run at once, and `max_pending` calls may be in the queue.
        """
        Plan.parse_types()
        self.loop, self._trigger = loop, trigger
        self.admission = Admission(max_pending)
        self.calls: dict[int, Call] = {}  # those that have a caller
        self._in_flight: dict[int, tuple[Call, Any]] = {}  # by job number, with the job
        self._delivered: list[Any] = []  # jobs that the core has yet to forget
        self._tickets, self._numbers = itertools.count(1), itertools.count(1)
        self.forked = False
        self.given_up = False  # the backend hung past the grace period of a close
        self.history, self._lanes = History(), lanes
        self._reader, self._writer = socket.socketpair()
        self._close_reader: Callback = self._reader.close
        for end in (self._reader, self._writer):  # a loop may end with `close` still in its queue
            weakref.finalize(self, end.close).atexit = False
        try:
            self._reader.setblocking(False)
            self._writer.setblocking(False)
            if self._writer.family != getattr(socket, "AF_UNIX", None):  # TCP, on Windows
                self._writer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.core = _core_class()(library, slots, lanes, window(lanes), self._writer)
        except BaseException:
            self._reader.close()
            self._writer.close()
            raise
        #: Without one, no job may be given conversions.
        self.converter = self.core if isinstance(self.core, Converter) else None

    async def listen(self) -> None:
        self._close_reader = await self.loop.watch(self._reader, self.deliver)

    def begin(
        self, what: str, owner: object, priority: int, timeout: float | None, token: Token | None
    ) -> Call:
        """Register and return a new call, with a `timeout` in seconds and a cancel `token`.

        Nothing is queued yet, and `end` must follow. `what` is how errors name the call, and
        `owner` is the model whose closing fails it. `priority` runs from 0, the lowest, to 3. A
        timeout or token of the wrong type raises `InputError`.
        """
        if timeout is not None:
            check_timeout(timeout)
        if token is not None and not isinstance(token, Token):
            raise InputError(f"cancel is {token!r}. Give an aioqnn.CancelToken, or None.")
        state = None if token is None else state_of(token)
        ticket = next(self._tickets)
        self.calls[ticket] = call = Call(self, ticket, what, owner, priority, timeout, state)
        return call

    def end(self, call: Call) -> None:
        """Forget a call that is over, and give its place in the queue to a waiting call.

        It is safe to repeat, which completes an `end` that Ctrl-C interrupted.
        """
        if call.ticket not in self.calls:
            return
        if call.token is not None:
            call.token.unsubscribe(call.token_cancelled)
        call._waiter = None
        self.admission.leave(call)
        del self.calls[call.ticket]

    def note_failure(self, log: CallLog, error: BaseException) -> Delay:
        """Record in a call's `log` that it has ended with `error`.

        Returns how long the call waited and ran, and which models held the device meanwhile. That
        account is also added to the message of a timeout. If other calls held the device, a
        cancelled or closed call's error gets it as a note.
        """
        log.outcome = "error"
        if isinstance(error, TimedOutError):
            log.outcome = "timeout"
        elif isinstance(error, AbortedError) or not isinstance(error, Exception):
            log.outcome = "cancelled"
        log.model.failures[log.outcome] += 1
        jobs = () if self.forked else self.core.running()
        if not isinstance(error, GeneratorExit | KeyboardInterrupt | SystemExit):
            self.deliver()  # so that every job is either among those, or in the history
        delay = delay_of(log, perf_counter_ns(), self.history, self._calls_of(jobs))
        if not (log.started or delay.running_since):
            log.ended = delay.end
        explain(error, delay, self._lanes)
        return delay

    def delay(self, log: CallLog) -> Delay:
        """How long a successful call waited and ran, and who held the device meanwhile."""
        return delay_of(log, log.ended, self.history, self.running())

    def running(self) -> dict[CallLog, int]:
        """The calls that are on the device now, each with its start in `time.perf_counter_ns`.

        Any thread may ask.
        """
        return self._calls_of(self.core.running()) if self._in_flight and not self.forked else {}

    def _calls_of(self, jobs: Sequence[tuple[int, int]]) -> dict[CallLog, int]:
        entries = [(self._in_flight.get(number), start) for number, start in jobs]
        return {entry[0].log: start for entry, start in entries if entry and entry[0].log}

    def submit(
        self,
        call: Call,
        plan: Plan,
        profile: int,
        mode: CallMode,
        arrays: Sequence[np.ndarray[Any, Any]],
        memory: Sequence[CData | None] | None,
        rest: Sequence[Link] = (),
        before: Sequence[Conversion] = (),
        after: Sequence[Conversion] = (),
    ) -> None:
        """Queue a job for `call` that runs the graph of `plan` on `arrays`: inputs, then outputs.

        It returns at once, or raises if the call is already cancelled or out of time. When
        `call.job` is None again, `call.result` has the job's result. `profile` is 0 for no profile,
        1 for a basic one and 2 for a detailed one. `mode` is whether to use executeAsync, and the
        kind of signal. `memory` has QNN's handle for each array that is shared memory and None for
        the others, or is None if no array is.

        `rest` has further graphs for the same job to run afterwards, and `call.passed` then gets
        the results of all but the last. `before` and `after` are the inputs for a lane to quantize
        first, and the outputs for it to dequantize. The Python core cannot do that, and ignores
        them.
        """
        call.check()
        number = next(self._numbers)
        job = self.core.prepare(
            plan, number, call.ticket, call.priority, call.deadline, profile, mode, arrays, memory
        )
        if (before or after) and self.converter:
            self.converter.add_conversions(job, before, after)
        if rest:
            its = number, call.ticket, call.priority, call.deadline, profile, mode
            job = self.core.chain([job, *(self.core.prepare(p, *its, a, m) for p, a, m in rest)])
            call.passed = ()
        try:
            self._in_flight[number] = call, job
            call.job = job
            self.core.submit(job)
        except BaseException:
            if number in self._in_flight:
                self.cancel(job)  # so that it comes back, whether or not the core has seen it
            raise

    def deliver(self) -> None:
        """Hand the results of finished jobs to their calls, and wake the tasks that wait for them.

        The core then forgets those jobs, and anything that QNN has logged goes to Python's logger.
        """
        if self.forked:
            return
        results = self.core.finished()
        for result in results:
            if (entry := self._in_flight.get(result[0])) is not None:
                call, job = entry
                if call.job is job:
                    if call.passed is not None:
                        call.passed = self.core.passed(job)
                        for link in call.passed:
                            if call.log is not None:
                                call.log.ran_on_device(link[2], link[3])
                    call.result, call.job = result, None
                    if result[2] and call.log is not None:
                        call.log.ran_on_device(result[2], result[3])
                call.wake()
                self._delivered.append(job)
                del self._in_flight[result[0]]
        logged = self.core.forget(len(results))
        self._delivered.clear()
        if logged:
            logs.flush()

    def cancel(self, job: Any) -> None:
        """Drop a queued job, or ask the device to abort a running one that has an abort signal.

        It does not wait for the job to end. Any thread may call this.
        """
        if not self.forked and self.core.cancel(job):
            spawn(self._abort, job)

    def withdraw(self, call: Call) -> bool:
        """Take the job of `call` out of the queue, unless it has started or could start now.

        A stream does this to run the call on a newer input instead. Returns whether the job is now
        withdrawn.
        """
        has_started = call.log is not None and call.log.started
        if call.job is not None and not (call.is_withdrawn or has_started or self.forked):
            call.is_withdrawn = self.core.withdraw(call.job)
        return call.is_withdrawn

    def _abort(self, job: Any) -> None:
        """Trigger the abort signal of `job`, if it has one and is still running.

        The job's slot is reserved meanwhile, so that the signal cannot abort the slot's next job.
        This runs on a worker thread, where Ctrl-C cannot skip the slot's release.
        """
        if (slot := self.core.pin(job)) >= 0:
            try:
                self._trigger(slot, lambda: self.core.is_running(job))
            finally:
                self.core.unpin(slot)

    def fail(self, owner: object | None, closed: str) -> None:
        """Fail the calls to the model `owner` with `ClosedError`, or all calls if it is None.

        `closed` is how the error names what was closed. Any thread may call this.
        """

        def error(what: str) -> Callable[[], QnnError]:
            return lambda: ClosedError(
                f"{closed} was closed before {what} finished. Await the calls before closing."
            )

        # Newest first, so that the end of a running call lets none of the others start.
        for call in reversed([*self.calls.values()]):
            if owner is None or call.owner is owner:
                call.interrupt(error(call.what))

    def give_up(self) -> None:
        """Declare the backend hung, and wake every call so that none goes on waiting for it.

        Otherwise a call that has failed waits until the backend stops writing to its `out` arrays.
        """
        self.given_up = True
        for call in self.calls.values():
            call.wake()

    def disown(self) -> None:
        """Detach from the wake-up socket in a forked child, which must not read from it."""
        self.forked = self.given_up = True
        if self._reader.fileno() >= 0:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as silent:
                silent.setblocking(False)
                os.dup2(silent.fileno(), self._reader.fileno(), inheritable=False)

    def close(self) -> None:
        """Deliver the last results and close the sockets, after the core has stopped.

        Call it on the loop's thread, or on any thread once the loop has ended.
        """
        try:
            self._close()
        except BaseException:
            self._close()  # finish despite the interrupt, since nothing calls this again
            raise

    def _close(self) -> None:
        while not self.forked and self.core.finished():
            self.deliver()
        if self._reader.fileno() >= 0:
            self._close_reader()
        self._writer.close()


def _core_class() -> Callable[..., Core]:
    if extension.wanted():
        from .c_core import CCore

        return CCore
    from .python_core import PythonCore

    return PythonCore
