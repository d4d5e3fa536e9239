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
    """The handles that a job has to itself while it runs. None stands for NULL."""

    signals: Sequence[CData | None]  # by kind: NO_SIGNAL, ABORT, TIMEOUT
    profiles: Sequence[CData | None]  # by level: off, basic, detailed


class Counts(NamedTuple):
    queued: int
    running: int
    busy: int  # nanoseconds with at least one job on the device
    epoch: int  # rises when the NPU restarts, which kills every graph's handle


class Plan:
    """How to call one graph: its handle, and tensor structs that lack only their data."""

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
    """Made with ``(library, slots, lanes, limit, socket)``. Any thread may call any method.

    Up to `lanes` jobs run at once, and up to `limit` while the last outranks all the others.
    A job that was submitted or cancelled ends up in `finished`, and a byte on `socket` says so.

    A signal handler may raise anywhere on the loop's thread, and a return value is then lost. So
    `submit`, `cancel` and `forget` happen whole or not at all, and give nothing that must be kept.
    """

    name: str

    def new_context_queue(self) -> Any:
        """The queue for one context's jobs. Only one of them is inside a QNN call at a time."""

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
        """Make a job, whose result will bear `number`. Keep it until the core forgets it.

        `ticket` orders the jobs of one priority, lowest first. A call keeps it when it is retried.

        `mode` is whether to use executeAsync, and the kind of signal. An entry in `memory` is a
        memory handle to pass in place of that array.
        """

    def chain(self, jobs: Sequence[Any]) -> Any:
        """One job that runs these in turn, for as long as they succeed and it is not cancelled.

        Its result is that of the last link that it reached. From its start to its end no job of a
        lower priority starts.
        """

    def passed(self, job: Any) -> Sequence[Result]:
        """For a finished chain, the results of the links before the last. Ask before `forget`."""

    def submit(self, job: Any) -> None:
        """Queue a job by priority and then ticket, unless it has been cancelled."""

    def cancel(self, job: Any) -> bool:
        """Drop a job that has not started. True if it is running, and its signal can abort it."""

    def withdraw(self, job: Any) -> bool:
        """Drop a job only if it waits behind others, and say whether it did.

        Its call will submit another, so the times that it was overtaken still count.
        """

    def is_running(self, job: Any) -> bool: ...

    def running(self) -> Sequence[tuple[int, int]]:
        """The number and start of each job on the device. A chain's start is its first link's."""

    def pin(self, job: Any) -> int:
        """Reserve a running job's slot until `unpin`, so that its abort signal can be triggered.

        Otherwise a late trigger could abort the slot's next job. Gives the slot's index, or -1 if
        the job is not running, has no abort signal, or was pinned before.
        """

    def unpin(self, slot: int) -> None: ...

    def finished(self) -> Sequence[Result]:
        """The results of the oldest finished jobs. Each is given again until `forget` drops it."""

    def forget(self, count: int) -> bool:
        """Drop the oldest `count` finished jobs. If more are left, the loop is woken again.

        Gives whether QNN may have logged anything, so that the caller reads the log only then.
        """

    def events(self, copied: Any, outline: bool = False) -> Any:
        """The `RawEvent`s of a result's last field. Works after `stop` too.

        An `outline` may leave out all ops but the first.
        """

    def hold(self, context_queue: Any | None, deadline: int) -> bool:
        """Pause a context's queue, or with None every queue, and block until its running jobs end.

        Gives False, and leaves nothing paused, if the deadline comes first. `release` resumes it.
        """

    def release(self, context_queue: Any | None) -> None: ...

    def invalidate(self, epoch: int) -> None:
        """Note an NPU restart: jobs whose plans are of `epoch` now come back as `STALE`."""

    def counts(self) -> Counts: ...

    def stop(self) -> None:
        """End the lanes' threads. Call it only after `hold(None, ...)` has paused every queue."""


#: The status of a job whose first conversion met a NaN. That of the next is one less, and so on.
REFUSED = -3
#: One tensor to convert: its quantizer (None only searches for NaN), its floats, and its codes.
Conversion = tuple[Any, np.ndarray[Any, Any], np.ndarray[Any, Any]]


@runtime_checkable
class Converter(Protocol):
    """A core whose lanes also convert, as the C core's do."""

    def add_conversions(
        self, job: Any, before: Sequence[Conversion], after: Sequence[Conversion]
    ) -> None:
        """Quantize `before` a job is queued, and dequantize `after` it has run. Not for a chain."""
