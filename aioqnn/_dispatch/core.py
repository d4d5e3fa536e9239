"""The interface that the C core and the Python core share: a queue, and lanes that serve it.

A lane is a thread that takes jobs from the queue and calls QNN. A job is one attempt at a call.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from .._qnn.abi import CData, ffi
from .._qnn.tensors import NativeTensor, write_tensor

PRIORITIES = 4
#: How many calls of higher priority may overtake a waiting call before it goes first.
STARVATION_LIMIT = 16

NO_SIGNAL, ABORT, TIMEOUT = range(3)

#: Statuses of jobs that never reached the device. Others are QNN's codes.
DROPPED = -1  # cancelled, or past its deadline
STALE = -2  # the NPU has restarted since its plan was made

#: A job's number, status, native start and end, and its profile's events as the core has them.
Result = tuple[int, int, int, int, Any]


class Slot(NamedTuple):
    """The QNN signals and profile handles that a job has to itself while it runs.

    `signals` is indexed by the kind of signal: `NO_SIGNAL`, `ABORT` or `TIMEOUT`. `profiles` is
    indexed by the profile level: off, basic or detailed. None stands for NULL.
    """

    signals: Sequence[CData | None]
    profiles: Sequence[CData | None]


class Counts(NamedTuple):
    """How many jobs a core has `queued` and `running` now, and two of its totals.

    `busy` is the nanoseconds so far with at least one job on the device. `epoch` rises when the NPU
    restarts, which makes every graph's handle invalid.
    """

    queued: int
    running: int
    busy: int
    epoch: int


class Plan:
    """How to call one `graph`: its QNN handle, and tensor structs that lack only their data.

    The structs are made from `inputs` and `outputs`, which describe the tensors in the order of a
    job's arrays. `context_queue` is the core's queue for the graph's context. `epoch` is the count
    of NPU restarts when the handle was made, since a later restart makes it invalid.
    """

    @staticmethod
    def parse_types() -> None:
        """Have cffi parse the types that a plan uses, which takes too long to do on the loop."""
        for name in ("Qnn_Tensor_t[]", "Qnn_ScaleOffset_t[]", "uint32_t[]", "char[]"):
            ffi.typeof(name)

    def __init__(
        self,
        graph: CData,
        context_queue: Any,
        epoch: int,
        inputs: Sequence[NativeTensor],
        outputs: Sequence[NativeTensor],
    ) -> None:
        self.graph, self.context_queue, self.epoch = graph, context_queue, epoch
        self.inputs, self.outputs = len(inputs), len(outputs)
        self.described = (*inputs, *outputs)
        self.tensors = ffi.new("Qnn_Tensor_t[]", len(self.described))
        self._keep = []
        for struct, tensor in zip(self.tensors, self.described, strict=True):
            self._keep.append(write_tensor(struct, tensor))
            struct.v2.clientBuf.dataSize = tensor.nbytes
        self.compiled: Any = None  # the core's own form of it


class Core(Protocol):
    """The interface of the queue and its lanes, which the C core and the Python core both have.

    A core is made with ``(library, slots, lanes, limit, socket)``. It calls the QNN `library`, and
    gives each running job one of `slots`. Normally up to `lanes` jobs run at once. Past that, and
    up to `limit`, a job starts only if its priority is higher than that of every running job. A job
    that has ended or was cancelled is listed by `finished`, and a byte is written to `socket` to
    wake the event loop. Any thread may call any method.

    A signal handler may raise anywhere on the loop's thread, and a return value is then lost. So
    `submit`, `cancel` and `forget` happen whole or not at all, and give nothing that must be kept.
    """

    name: str

    def new_context_queue(self) -> Any:
        """Make the queue for one context's jobs, of which one at a time is inside a QNN call."""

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
    ) -> Any:
        """Make and return a job that runs the graph of `plan` on `arrays`: inputs, then outputs.

        The caller submits the job, and must keep it until the core forgets it. The job's result
        will bear `number`. `ticket` orders the jobs of one `priority`, lowest first, and a call
        keeps its ticket when it is retried. `deadline` is in `time.perf_counter_ns`, or 0 for none.

        `profile` is 0 for no profile, 1 for a basic one and 2 for a detailed one. `mode` is whether
        to use executeAsync, and the kind of signal. An entry in `memory`, unless it is None, is a
        QNN memory handle to pass in place of the array at that index.
        """

    def chain(self, jobs: Sequence[Any]) -> Any:
        """Join prepared `jobs` into one that runs them in turn, until one fails or is cancelled.

        It returns that job, which has yet to be submitted. Its result is that of the last of them
        that it reached. From its start to its end, no job of a lower priority starts.
        """

    def passed(self, job: Any) -> Sequence[Result]:
        """The results of the graphs that a finished chain ran before its last one, in order.

        Ask before the core forgets the job.
        """

    def submit(self, job: Any) -> None:
        """Queue a job behind those of its priority that came earlier, unless it is cancelled.

        A job whose plan was made before the last NPU restart ends at once, with the status `STALE`.
        """

    def cancel(self, job: Any) -> bool:
        """Drop a job from the queue if it has not started.

        Returns True if it is running with an abort signal, which the caller should then trigger.
        """

    def withdraw(self, job: Any) -> bool:
        """Take a job out of the queue so that its call can replace it. Returns whether it did.

        It does so only if the job is waiting behind others. The queue counts how often higher
        priorities have overtaken a job, to keep it from starving, and that count is kept for the
        replacement.
        """

    def is_running(self, job: Any) -> bool: ...

    def running(self) -> Sequence[tuple[int, int]]:
        """The number and the start time of each job that is on the device now.

        Times are in `time.perf_counter_ns`. A chain's start is that of its first graph.
        """

    def pin(self, job: Any) -> int:
        """Reserve a running job's slot until `unpin`, so that its abort signal can be triggered.

        Otherwise a late trigger could abort the slot's next job. Gives the slot's index, or -1 if
        the job is not running, has no abort signal, or was pinned before.
        """

    def unpin(self, slot: int) -> None: ...

    def finished(self) -> Sequence[Result]:
        """The oldest finished jobs' results: each one's number, status, times and profile.

        A result is given again by every call until `forget` drops it.
        """

    def forget(self, count: int) -> bool:
        """Drop the oldest `count` finished jobs. If more are left, the loop is woken again.

        Gives whether QNN may have logged anything, so that the caller reads the log only then.
        """

    def events(self, copied: Any, outline: bool = False) -> Any:
        """Decode the profile events that the core `copied` into a job's result, as `RawEvent`s.

        With `outline` it may leave out all ops but the first, to save time. It works after `stop`
        too.
        """

    def hold(self, context_queue: Any | None, deadline: int) -> bool:
        """Pause a context's queue, or with None every queue, and block until its running jobs end.

        Returns True once they have, and `release` then resumes the queue. Returns False, with
        nothing paused, if `deadline` comes first. That is in `time.perf_counter_ns`, or 0 for none.
        """

    def release(self, context_queue: Any | None) -> None: ...

    def invalidate(self, epoch: int) -> None:
        """Note that the NPU has restarted, which ends the epoch numbered `epoch`.

        Jobs whose plans are of that epoch now end with the status `STALE`, and never reach QNN.
        """

    def counts(self) -> Counts: ...

    def stop(self) -> None:
        """End the lanes' threads. Call it only after `hold(None, ...)` has paused every queue."""


#: The status of a job whose first conversion met a NaN. That of the next is one less, and so on.
REFUSED = -3
#: One tensor to convert: its quantizer (None only searches for NaN), its floats, and its codes.
Conversion = tuple[Any, np.ndarray[Any, Any], np.ndarray[Any, Any]]


@runtime_checkable
class Converter(Protocol):
    """A core whose lanes can also quantize a job's inputs and dequantize its outputs."""

    def add_conversions(
        self, job: Any, before: Sequence[Conversion], after: Sequence[Conversion]
    ) -> None:
        """Have a lane quantize a job's inputs before it runs, and dequantize its outputs after.

        `before` lists the inputs and `after` the outputs, each as its quantizer, its floats and its
        codes. An input whose quantizer is None is only searched for NaN. A NaN in an input ends the
        job before it reaches QNN. The job must not be a chain.
        """
