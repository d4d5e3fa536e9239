"""Submits a call's job to the queue, and retries it when the failure is not the caller's.

That covers an NPU restart, an abort that was meant for another call, and a way of calling QNN that
the backend turns out to lack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .._dispatch import logs
from .._dispatch.call import Call, WithdrawnError
from .._dispatch.call_modes import PLAIN, CallMode
from .._dispatch.core import DROPPED, NO_SIGNAL, REFUSED, STALE, Plan, Result
from .._dispatch.dispatcher import Link
from .._model.arrays import Array
from .._qnn.abi import CData, address_of
from .._qnn.status import ABORTED, INVALID_ARGUMENT, NOT_SUPPORTED, RESTARTED, TIMED_OUT, error_for
from .._runtime.engine import Engine
from .._runtime.native_context import NativeGraph
from .._runtime.restart_barrier import NOT_QUEUED
from .._runtime.shared_memory import region_of
from ..errors import ExecutionError, QnnError
from .arrays import nan_error
from .fast_path import Bound, MemoryHandles

#: Stopping one call may abort all that the backend has queued, so an aborted job is retried. After
#: this many aborts in a row with no other call stopped, the call fails instead.
_UNASKED_ABORTS = 200


@dataclass(slots=True)
class Step:
    """One graph of a chain, with its input and then its output `arrays`, as the device uses them.

    `shared` says that some of the arrays may be in memory that is shared with the NPU. `memory`
    then remembers their QNN memory handles, once those have been looked up.
    """

    graph: NativeGraph
    arrays: list[Array]
    shared: bool = False
    memory: MemoryHandles | None = None


class _Chain:
    """Submits several graphs as one job that runs them back to back, and resubmits the rest.

    `steps` has each graph with its arrays. The core's result of each step that succeeds, other than
    the last, is added to `ran`, and that step is left out of any later attempt.
    """

    def __init__(self, steps: Sequence[Step], ran: list[Result]) -> None:
        self._steps, self._ran = steps, ran

    async def submit(self, engine: Engine, call: Call, level: int, mode: CallMode) -> Plan:
        """Queue one job for `call` on the `engine`, to run the chain's remaining graphs in a row.

        Returns the plan of the first of them, without waiting for the job. `level` says how closely
        to profile the call, with 0 for not at all. `mode` says whether to use executeAsync, and
        which kind of signal to pass to QNN.
        """
        links: list[Link] = []
        for step in self._steps:
            plan, memory = step.graph.plan(1), None
            if step.shared:
                engine.restart_barrier.note(call, NOT_QUEUED)
                memory = await _memory_handles(call, step.graph, plan, step)
            links.append((plan, step.arrays, memory))
        first, *rest = links
        engine.dispatcher.submit(call, first[0], level, mode, first[1], first[2], rest)
        return first[0]

    def go_on(self, call: Call) -> NativeGraph:
        """Drop the steps that the call's last job got past, and return the graph where it ended.

        That is the graph that failed, or the last one if all succeeded. The results of the graphs
        before it are added to the chain's list of results.
        """
        passed, call.passed = call.passed or (), None
        self._ran += passed
        self._steps = self._steps[len(passed) :]
        return self._steps[0].graph


async def run_chain(
    engine: Engine, call: Call, steps: Sequence[Step], level: int, ran: list[Result]
) -> None:
    """Run several graphs back to back as one job of `call`, and wait until all have run.

    `steps` has each graph with its arrays, into which the outputs are written. The status, times
    and profile events of each graph that succeeds are appended to `ran`. `level` says how closely
    to profile the call, with 0 for not at all.

    A step that is tried again, as after an NPU restart, must find its inputs as they were, so no
    step may write over what it reads. If this raises, the device may go on writing to the arrays
    until `call.released()` returns.
    """
    ran.append(await run(engine, call, steps[0].graph, _Chain(steps, ran), level))


def start(engine: Engine, call: Call, graph: NativeGraph, bound: Bound, level: int) -> Plan | None:
    """Queue a call's first job at once, so that the caller can go on working while the device does.

    The job runs `graph` on the arrays in `bound`, and is profiled as closely as `level` says, with
    0 for not at all. It returns the job's plan, which the caller must pass to `run` before it
    awaits anything else. For shared arrays, or a context that shares scratch memory with others,
    it queues nothing and returns None, and `run` then queues the job.
    """
    if bound.shared or graph.context.shares_spill_fill:
        return None
    mode = engine.driver.modes.to_try[call.deadline != 0, call.token is not None][0]
    plan = graph.plan(bound.multiple)
    engine.dispatcher.submit(
        call, plan, level, mode, bound.arrays, None, (), bound.before, bound.after
    )
    return plan


async def run(
    engine: Engine,
    call: Call,
    graph: NativeGraph,
    bound: Bound | _Chain,
    level: int,
    started: Plan | None = None,
) -> Result:
    """Run a graph on the arrays in `bound` as a job of `call`, and wait until it has succeeded.

    The outputs are written into those arrays. It returns the job's number, status, start, end and
    profile events. `level` says how closely to profile the call, with 0 for not at all. `bound` may
    also be a chain of graphs, of which `graph` is the first, and the result is then that of the
    last. `started` is the plan of the first job if `start` has queued that already, or else None.

    The job is submitted again after an NPU restart, after an abort that was meant for another call,
    and in another way if the backend refuses executeAsync or a signal. Any other failure raises, as
    does the call's timeout or cancellation, or a second restart while this job is running. A job
    that a stream took back, to run a newer input, raises `WithdrawnError`.
    """
    dispatcher, barrier, modes = engine.dispatcher, engine.restart_barrier, engine.driver.modes
    to_try = modes.to_try[call.deadline != 0, call.token is not None]
    if graph.context.shares_spill_fill:  # executeAsync would let the next call at that buffer
        to_try = [mode for mode in to_try if not mode[0]]
    refused = restarts = aborts = stopped = 0
    try:
        while True:
            mode = to_try[refused]
            if started is not None:
                plan, started = started, None
            elif isinstance(bound, Bound):
                plan, memory = graph.plan(bound.multiple), None
                if bound.shared:
                    barrier.note(call, NOT_QUEUED)
                    memory = await _memory_handles(call, graph, plan, bound)
                dispatcher.submit(
                    call, plan, level, mode, bound.arrays, memory, (), bound.before, bound.after
                )
            else:
                plan = await bound.submit(engine, call, level, mode)
            barrier.note(call, plan.epoch)
            while call.job is not None:  # this is `call.pause()`, inlined for speed
                if call.deadline or call.error is not None:
                    call.check()
                await call.wait(call.deadline, call.abandon)
            if isinstance(bound, _Chain):
                graph = bound.go_on(call)
            result = call.result
            assert result is not None
            status = result[1]
            if status == 0 and call.error is None:
                if refused:
                    modes.forget(to_try[:refused])
                barrier.forget(call)
                return result
            call.check()
            if call.is_withdrawn:
                raise WithdrawnError
            if status == STALE or (status == RESTARTED and not restarts):
                restarts += status == RESTARTED
                with call.interruptible():
                    await engine.recover()
                engine.check()
                graph.context.check()
            elif status in (ABORTED, TIMED_OUT, DROPPED) and aborts < _UNASKED_ABORTS:
                earlier, stopped = stopped, dispatcher.history.failures()
                aborts = aborts + 1 if stopped == earlier else 0
            elif status <= REFUSED and isinstance(bound, Bound):
                raise nan_error(bound.called[REFUSED - status])
            elif _may_be_refusal(status, mode):
                refused += 1
            else:
                raise _failure(graph, result)
    except BaseException:  # not `finally`, which an interrupt could cut short after a success
        try:
            barrier.forget(call)
        finally:
            barrier.forget(call)  # or one interrupt here would hold the queue after a restart
        raise


def _may_be_refusal(status: int, mode: CallMode) -> bool:
    """Whether a job's `status` may mean that the backend lacks executeAsync or its signal.

    `mode` says whether the job used executeAsync, and which kind of signal it had.
    """
    if status == INVALID_ARGUMENT:
        return mode[1] != NO_SIGNAL
    return status == NOT_SUPPORTED and mode != PLAIN


def _failure(graph: NativeGraph, result: Result) -> QnnError:
    """The error for a job of `graph` that failed, with the lines that QNN logged while it ran."""
    _, status, start, end, _ = result
    who, doing = graph.context.driver.library.who, f"run {graph.context.name}"
    error = error_for(status, who=who, doing=doing, error=ExecutionError)
    if status in (ABORTED, TIMED_OUT):  # no caller asked for the abort, so it is a failure
        error = ExecutionError(error.args[0], code=status)
    return logs.explain(error, start, end)


async def _memory_handles(
    call: Call, graph: NativeGraph, plan: Plan, bound: Bound | Step
) -> list[CData | None]:
    """Get the QNN memory handle of each array that `call` passes to `graph`.

    `bound` holds the arrays, and `plan` describes their tensors. The list has None for an array
    that is not in shared memory.

    The handles are remembered in `bound`, which a language model submits again for each token. They
    are looked up again when `plan` changes, as it does after an NPU restart.
    """
    if bound.memory is not None and bound.memory[0] is plan:
        return bound.memory[1]
    handles: list[CData | None] = []
    for array, tensor in zip(bound.arrays, plan.described, strict=True):
        handle = None
        if region := region_of(array):
            place = graph.context, address_of(array), tensor
            try:
                handle = region.known_handle(*place)
            except KeyError:
                with call.interruptible():
                    handle = await region.handle(*place)
        handles.append(handle)
    bound.memory = plan, handles
    return handles
