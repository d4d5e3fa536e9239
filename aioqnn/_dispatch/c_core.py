"""The C core as Python sees it: the methods of the `Core` protocol, which call the C extension."""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._qnn.abi import CData
from .._qnn.events import decode_events
from .._qnn.library import Library
from ..errors import QnnError
from . import extension
from .core import STARVATION_LIMIT, Conversion, Counts, Plan, Result, Slot

ffi, lib = extension.compiled().ffi, extension.compiled().lib
_addresses = extension.compiled().addresses

_FUNCTIONS = (
    "graphExecute",
    "graphExecuteAsync",
    "signalSetConfig",
    "profileGetEvents",
    "profileGetSubEvents",
    "profileGetEventData",
    "profileGetExtendedEventData",
)
_RESULT = struct.Struct("4q2Q")
_RESULTS = ffi.typeof("aq_result[]")
_CONVERSIONS = ffi.typeof("aq_conversion[]")
_BATCH = 256

# Calls through `lib` keep the GIL (see setup.py). Calls through a pointer let go of it.
_hold, _stop = ffi.addressof(lib, "aq_hold"), ffi.addressof(lib, "aq_stop")


def _pointers(handles: Sequence[CData | None]) -> list[CData]:
    return [handle or ffi.NULL for handle in handles]


def _read(structs: Any) -> list[Result]:
    results = []
    for number, status, start, end, block, size in _RESULT.iter_unpack(structs):
        events = ffi.unpack(ffi.cast("char *", block), size) if block else b""
        results.append((number, status, start, end, events))
    return results


class CCore:
    name = "c"
    events = staticmethod(decode_events)

    def __init__(
        self, library: Library, slots: Sequence[Slot], lanes: int, limit: int, socket: Any
    ) -> None:
        functions = [ffi.cast("aq_function", library.function(name)) for name in _FUNCTIONS]
        table = ffi.new("aq_functions *", functions)
        handles = ffi.new("aq_handles[]", [[_pointers(kind) for kind in slot] for slot in slots])
        core = lib.aq_create(
            table, handles, len(slots), lanes, limit, STARVATION_LIMIT, socket.fileno()
        )
        if not core:
            raise QnnError(
                "the system refused to start the threads for the backend's lanes. "
                "Lower lanes=, or raise the process's limits on threads and memory."
            )
        self._core, self._slot_count = core, len(slots)
        self.forget = functools.partial(lib.aq_forget, core)  # a method would slow every call
        self._results = ffi.new(_RESULTS, _BATCH)
        self._bytes = memoryview(ffi.buffer(self._results))

    def new_context_queue(self) -> Any:
        return ffi.new("char[]", lib.aq_context_queue_size())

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
        if plan.compiled is None:
            fields = [
                plan.graph,
                plan.context_queue,
                plan.tensors,
                plan.inputs,
                plan.outputs,
                plan.epoch,
            ]
            job_type = ffi.typeof(f"char[{lib.aq_job_size(len(plan.described))}]")
            plan.compiled = ffi.new("aq_plan *", fields), job_type
        native, job_type = plan.compiled
        job, kept = ffi.new(job_type), tuple(arrays)
        data, (asynchronous, signal) = _addresses(kept), mode
        handles = ffi.NULL if memory is None else _pointers(memory)
        lib.aq_prepare(
            job,
            native,
            number,
            ticket,
            priority,
            deadline,
            profile,
            asynchronous,
            signal,
            data,
            handles,
        )
        return [job, plan, kept]  # all that must stay alive while the core has the job

    def add_conversions(
        self, job: Any, before: Sequence[Conversion], after: Sequence[Conversion]
    ) -> None:
        fields = [
            (how.coding if how else ffi.NULL, *map(ffi.from_buffer, arrays), arrays[0].size)
            for how, *arrays in (*before, *after)
        ]
        conversions = ffi.new(_CONVERSIONS, fields)
        job.append((conversions, before, after))  # to keep them alive
        lib.aq_add_conversions(job[0], conversions, len(before), len(after))

    def chain(self, jobs: Sequence[Any]) -> Any:
        for job, then in itertools.pairwise(jobs):
            lib.aq_link(job[0], then[0])
        return jobs[0][0], jobs

    def passed(self, job: Any) -> Sequence[Result]:
        results = ffi.new(_RESULTS, len(job[1]))
        return _read(ffi.buffer(results, lib.aq_passed(job[0], results) * _RESULT.size))

    def submit(self, job: Any) -> None:
        lib.aq_submit(self._core, job[0])

    def cancel(self, job: Any) -> bool:
        return bool(lib.aq_cancel(self._core, job[0]))

    def withdraw(self, job: Any) -> bool:
        return bool(lib.aq_withdraw(self._core, job[0]))

    def is_running(self, job: Any) -> bool:
        return bool(lib.aq_is_running(self._core, job[0]))

    def running(self) -> Sequence[tuple[int, int]]:
        results = ffi.new(_RESULTS, self._slot_count)
        count = lib.aq_running(self._core, results)
        return [(results[at].number, results[at].started) for at in range(count)]

    def pin(self, job: Any) -> int:
        return int(lib.aq_pin(self._core, job[0]))

    def unpin(self, slot: int) -> None:
        lib.aq_unpin(self._core, slot)

    def finished(self) -> Sequence[Result]:
        count = lib.aq_finished(self._core, self._results, _BATCH)
        if count == 1:  # the usual case, in fewer steps
            number, status, start, end, block, _ = _RESULT.unpack_from(self._bytes)
            if not block:
                return ((number, status, start, end, b""),)
        return _read(self._bytes[: count * _RESULT.size])

    def hold(self, context_queue: Any | None, deadline: int) -> bool:
        return bool(_hold(self._core, context_queue or ffi.NULL, deadline))

    def release(self, context_queue: Any | None) -> None:
        lib.aq_release(self._core, context_queue or ffi.NULL)

    def invalidate(self, epoch: int) -> None:
        lib.aq_invalidate(self._core, epoch)

    def counts(self) -> Counts:
        counts = lib.aq_count(self._core)
        return Counts(counts.queued, counts.running, counts.busy, counts.epoch)

    def stop(self) -> None:
        _stop(self._core)
        self._core = ffi.gc(self._core, lib.aq_destroy)  # other threads may still ask it things
