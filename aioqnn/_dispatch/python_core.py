"""The Python core: the queue's lanes as Python threads, for installs without a compiler.

It behaves as the C core does, but its lanes need the GIL between calls, and so does the callback of
executeAsync.
"""

import collections
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter_ns
from typing import Any, TypeVar

import numpy as np

from .._qnn import handles
from .._qnn.abi import CData, address, ffi
from .._qnn.events import read_events
from .._qnn.library import Library
from .._qnn.status import code_of
from .._tasks.wakeup import seconds_until
from ..errors import QnnError
from .core import ABORT, STALE, TIMEOUT, Counts, Plan, Result, Slot
from .python_queue import AWAITING, CALLING, NEW, RETURNED, ContextQueue, Job, Queue

T = TypeVar("T")

_MEMORY_HANDLE = 1

# One callback for the life of the process: a backend's thread may still be on its way out of it
# when its core is freed. Its parameter is the id of a job here.
_in_flight: dict[int, tuple["PythonCore", Job]] = {}


def _notified(parameter: CData, status: int) -> None:
    core, job = _in_flight.pop(address(parameter))
    core._notified(job, status)


_NOTIFY = ffi.callback("Qnn_NotifyFn_t", _notified)


class PythonCore:
    name = "python"

    def __init__(
        self, library: Library, slots: Sequence[Slot], lanes: int, limit: int, socket: Any
    ) -> None:
        self._library, self._slots, self._socket = library, slots, socket
        self._queue = Queue(len(slots), lanes, limit)
        self._returned: collections.deque[Job] = collections.deque()
        self._lock = threading.RLock()
        self._work = threading.Condition(self._lock)
        self._quiet = threading.Condition(self._lock)
        self._woken = self._stopping = False
        self._lanes: list[threading.Thread] = []
        try:
            for _ in range(limit):
                lane = threading.Thread(target=self._lane, name="aioqnn lane", daemon=True)
                lane.start()
                self._lanes.append(lane)
        except RuntimeError as error:
            self.stop()
            raise QnnError(f"the backend's lanes cannot start: {error}. Lower lanes=.") from None

    def new_context_queue(self) -> ContextQueue:
        return ContextQueue()

    @staticmethod
    def events(copied: Any, outline: bool = False) -> Any:
        return copied

    def prepare(
        self,
        plan: Plan,
        number: int,
        ticket: int,
        priority: int,
        deadline: int,
        profile: int,
        mode: tuple[bool, int],
        arrays: Sequence[np.ndarray[Any, Any]],
        memory: Sequence[CData | None] | None,
    ) -> Job:
        job = Job(plan, number, ticket, priority, deadline, profile, mode)
        job.data = list(map(ffi.from_buffer, arrays))
        job.tensors = ffi.new("Qnn_Tensor_t[]", len(arrays))
        ffi.memmove(job.tensors, plan.tensors, ffi.sizeof(job.tensors))
        for index, data in enumerate(job.data):
            tensor = job.tensors[index].v2
            if memory and memory[index]:
                tensor.memType, tensor.memHandle = _MEMORY_HANDLE, memory[index]
            else:
                tensor.clientBuf.data = data
        return job

    def chain(self, jobs: Sequence[Job]) -> Job:
        jobs[0].rest = jobs[1:]
        return jobs[0]

    def passed(self, job: Job) -> Sequence[Result]:
        return job.passed

    def submit(self, job: Job) -> None:
        self._change(self._add, job)

    def _add(self, job: Job) -> None:
        if job.state == NEW and job.plan.epoch == self._queue.epoch:
            self._queue.add(job)
        elif job.state == NEW:
            self._queue.complete(job, STALE)

    def _change(self, change: Callable[[T], None], subject: T) -> None:
        """Call ``change(subject)`` under the queue's lock, and wake whoever now has work.

        A signal handler may raise at any moment on this thread. If it does, the lock is still
        released, and a `subject` that is a job is dropped from the queue.
        """
        try:
            self._lock.acquire()
            change(subject)
            self._publish()
            self._lock.release()
        except BaseException:
            if not self._is_changing():
                self._lock.acquire()
            if isinstance(subject, Job):
                self._queue.drop(subject)
            self._woken = False
            self._work.notify_all()
            self._publish()
            self._lock.release()
            raise

    def _is_changing(self) -> bool:
        """Whether this thread holds the queue's lock, as it does while it changes the queue.

        A signal handler that calls into the core may have interrupted such a change.
        """
        return bool(self._lock._is_owned())  # type: ignore[attr-defined]

    def _publish(self) -> None:
        """Wake a lane if there is a job for one, and the event loop if results wait for it."""
        queue = self._queue
        if self._returned or (queue.queued and queue.choose()):
            self._work.notify()
        if queue.done and not self._woken and not self._stopping:
            self._woken = True
            with suppress(OSError):  # the loop has ended and closed its side
                self._socket.send(b"\0")

    def _lane(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._lock:
            while True:
                job = self._returned.popleft() if self._returned else self._queue.start()
                self._publish()
                if job is not None:
                    break
                if self._stopping:
                    return False
                self._work.wait()
            calling = job.state == CALLING
        if calling and not self._call(job):
            return True
        profile = self._slots[job.slot].profiles[job.profile]
        if profile and not job.status and not job.cancelled:
            job.events = read_events(self._library, profile)
        with self._lock:
            if calling:
                job.context.calling = False
            self._queue.finish(job)
            self._quiet.notify_all()
        return True

    def _call(self, job: Job) -> bool:
        """Call QNN's execute or executeAsync for a job, and record its status and times.

        Returns True if the job has ended, well or badly, and False if the callback of executeAsync
        is still to come.
        """
        library, plan, slot = self._library, job.plan, self._slots[job.slot]
        signal = slot.signals[job.signal]
        left = (job.deadline - job.picked) / 1e9
        if job.signal == TIMEOUT and not handles.set_signal_timeout(library, signal, left):
            signal = None
        tensors = job.tensors, plan.inputs, job.tensors + plan.inputs, plan.outputs
        arguments = plan.graph, *tensors, slot.profiles[job.profile] or ffi.NULL, signal or ffi.NULL
        job.started = perf_counter_ns()
        if job.asynchronous:
            _in_flight[id(job)] = self, job
            parameter = ffi.cast("void *", id(job))
            status = library.status("graphExecuteAsync", *arguments, _NOTIFY, parameter)
        else:
            status = library.status("graphExecute", *arguments)
        now = perf_counter_ns()
        with self._lock:
            if status or not job.asynchronous:
                _in_flight.pop(id(job), None)
                job.finished, job.status = now, code_of(status)
            elif not job.notified:
                job.state, job.context.calling = AWAITING, False
                return False
            job.state = RETURNED
        return True

    def _notified(self, job: Job, status: int) -> None:
        with self._lock:
            job.finished, job.status, job.notified = perf_counter_ns(), code_of(status), True
            if job.state == AWAITING:
                job.state = RETURNED
                self._returned.append(job)
                self._work.notify()

    def cancel(self, job: Job) -> bool:
        if self._is_changing():
            # A signal handler has interrupted a change. The call's task cancels when it wakes.
            return False
        job.cancelled = True
        self._change(self._queue.drop, job)
        return self._wants_trigger(job)

    def withdraw(self, job: Job) -> bool:
        self._change(self._queue.withdraw, job)
        return job.withdrawn

    def _wants_trigger(self, job: Job) -> bool:
        return job.signal == ABORT and not job.triggered and self.is_running(job)

    def is_running(self, job: Job) -> bool:
        return job.state in (CALLING, AWAITING) and not job.notified

    def running(self) -> Sequence[tuple[int, int]]:
        jobs = self._queue.running.copy().values()
        return [(job.number, job.passed[0][2] if job.passed else job.picked) for job in jobs]

    def pin(self, job: Job) -> int:
        with self._lock:
            if not self._wants_trigger(job):
                return -1
            job.triggered = True
            self._queue.pinned.add(job.slot)
            return job.slot

    def unpin(self, slot: int) -> None:
        with self._lock:
            self._queue.pinned.remove(slot)
            self._quiet.notify_all()
            self._publish()

    def finished(self) -> Sequence[Result]:
        return [*self._queue.done.copy().values()]

    def forget(self, count: int) -> bool:
        self._change(self._forget, count)
        return True

    def _forget(self, count: int) -> None:
        done = self._queue.done
        self._queue.done = dict([*done.items()][count:]) if count < len(done) else {}
        self._woken = False

    def hold(self, context: ContextQueue | None, deadline: int) -> bool:
        queue = self._queue

        def quiet() -> bool:
            return not (context.running if context else queue.running or queue.pinned)

        with self._lock:
            (context or queue).holds += 1
            held = self._quiet.wait_for(quiet, seconds_until(deadline))
        if not held:
            self.release(context)
        return held

    def release(self, context: ContextQueue | None) -> None:
        with self._lock:
            (context or self._queue).holds -= 1
            self._publish()

    def invalidate(self, epoch: int) -> None:
        with self._lock:
            self._queue.end_epoch(epoch)
            self._publish()

    def counts(self) -> Counts:
        queue = self._queue
        with self._lock:
            return Counts(queue.queued, len(queue.running), queue.busy, queue.epoch)

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._work.notify_all()
        for lane in self._lanes:
            lane.join()
