"""The records in which a `Backend` describes itself: its identity, capabilities and statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """What an open `Backend` runs on.

    It has the library's name and path, the versions of its SDK and API, the chip, whether the NPU
    is emulated, and whether the queue's core is in C or in Python.
    """

    name: str  #: "htp", "cpu", ...
    path: str  #: of the backend's library
    sdk_version: str  #: its build id
    api_version: tuple[int, int, int]
    soc: str | None  #: the chip's part name, such as "SC8380XP"
    emulated: bool  #: whether an emulator on the CPU stands in for the NPU
    dispatcher: str  #: "c", or "python" for the core that needs no compiler


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The features that a backend has, as one flag each.

    They cover asynchronous calls, stopping a call, load or finalize, profiling, priorities, larger
    batches, composing graphs, saving context binaries, tensors that graphs share, custom ops,
    shared memory, and updates to weights (binary sections).

    A flag is true if the backend claims the feature and, where there is a harmless way to try it,
    it also works. There is no such way for ``execute_async``, ``abort`` and ``timeout``. So each of
    those turns false if the backend refuses it on a real call, and that call is then made without
    it.
    """

    execute_async: bool  #: calls go through QnnGraph_executeAsync
    abort: bool  #: cancelling stops a call that is running on the device
    timeout: bool  #: the device itself stops a running call at its deadline
    abort_load: bool
    abort_finalize: bool
    profiling: bool
    priorities: bool  #: QNN takes a context's priority; the queue always does
    batch_multiples: bool
    composition: bool
    caching: bool
    context_tensors: bool
    op_packages: bool
    shared_memory: bool
    binary_sections: bool


@dataclass(frozen=True, kw_only=True)
class ModelStatistics:
    """One model's share of a backend's `Statistics`: its calls by state, and their time in seconds.

    It counts the calls that are waiting and running now, and those that completed, failed, were
    cancelled or timed out. Their time on the backend and on the host is given apart. Models that
    have the same name are counted together.
    """

    waiting: int
    running: int
    completed: int
    failed: int
    cancelled: int
    timed_out: int
    busy_time: float  #: seconds with at least one of its calls inside the backend
    host_time: float  #: seconds that its calls ran on the host, added up


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A snapshot of a backend's queue, and totals of its `execute` calls since it opened.

    It counts the calls that are waiting and running now, and those that completed, failed, were
    cancelled or timed out. It also has the number of NPU restarts, the seconds that the backend was
    busy, and each model's share.
    """

    waiting: int  #: for room, in the queue, or for a reload after an NPU restart
    running: int  #: on the device, including those whose caller has gone
    completed: int
    failed: int
    cancelled: int
    timed_out: int
    restarts: int  #: of the NPU
    busy_time: float  #: seconds with at least one call inside the backend
    #: By name, each model that has been loaded, even if it is closed now.
    models: Mapping[str, ModelStatistics] = field(default_factory=dict, hash=False)
