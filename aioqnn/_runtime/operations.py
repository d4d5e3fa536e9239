"""Runs loads and finalizes: long native calls that can be profiled, timed out and cancelled."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from time import perf_counter_ns
from typing import TypeVar

from .._dispatch.call import Call
from .._dispatch.tokens import Token
from .._qnn import handles
from .._qnn.abi import CData
from .._qnn.events import read_events
from .._qnn.properties import LOAD_SIGNAL
from .._qnn.status import DEVICE_STATES, NOT_SUPPORTED
from .._tasks.wakeup import seconds_until
from .._tasks.workers import Work, spawn
from .._telemetry.operations import Operation
from ..errors import DeviceFullError, ModelError, QnnError, TimedOutError
from ..signal._pool import OneSignal
from .choices import DETAILED
from .engine import Engine
from .native_context import NativeContext
from .native_model import NativeModel

T = TypeVar("T")


@contextmanager
def operation(
    engine: Engine,
    kind: str,
    name: str,
    timeout: float | None,
    cancel: Token | None,
    owner: NativeModel | None = None,
) -> Iterator[tuple[Call, Operation]]:
    """Run the block as one traced, cancellable step of the model `name`, such as its load.

    `kind` names the step and its span. The block is cancelled, and an error raised, after `timeout`
    seconds, when `cancel` fires, or when the backend of `engine` or the model `owner` is closed.
    This yields the step's `Call`, and the record from which its span is made.
    """
    engine.check()
    call = engine.dispatcher.begin(f"the {kind} of {name}", owner, 0, timeout, cancel)
    try:
        with engine.recorder.operation(kind, name) as record, call.interruptible():
            yield call, record
    finally:
        engine.dispatcher.end(call)


async def perform(
    engine: Engine,
    call: Call,
    record: Operation,
    function: Callable[[CData | None, CData | None], T],
    *,
    level: int,
    takes_signal: int,
    context: NativeContext | None = None,
    discard: Callable[[T], object] | None = None,
) -> T:
    """Make the QNN call of a load or a finalize on a worker thread, and return its result.

    That call is ``function(profile, signal)``. It gets a profile handle unless the profile `level`
    is 0. It gets a signal handle if the backend has signals and the QNN property `takes_signal`.
    That signal stops it at the deadline of `call`. It also does so when `call` is cancelled, unless
    the kind chosen was QNN's timeout signal. If the backend refuses the signal, `function` is
    called again without one. The call's timing and profile events are stored in `record`.

    The queue of `context` is paused meanwhile. If the caller is cancelled, the result is passed to
    `discard`, which frees it.
    """
    driver = engine.driver
    signals = OneSignal(driver.library, driver.backend)
    timed = driver.signals.timeouts and (call.token is None or not driver.signals.aborts)

    def native() -> T:
        with ExitStack() as stack:
            profile = signal = None
            if level:
                profile = driver.create_profile(min(level, DETAILED))
                stack.callback(handles.free, driver.library, "profile", profile)
            if driver.signal_on[takes_signal] and (
                driver.signals.aborts or driver.signals.timeouts
            ):
                timeout = seconds_until(call.deadline) if timed else None
                signal = stack.enter_context(signals.lend(timeout))
            start = perf_counter_ns()
            try:
                result = function(profile, signal)
            except QnnError as error:
                if not signal or error.code != NOT_SUPPORTED:
                    raise
                result = function(profile, None)
                # The backend claimed to take a signal, and does not.
                driver.signal_on[takes_signal] = False
            record.timing = start, perf_counter_ns()
            if profile:
                record.events = read_events(driver.library, profile)
            return result

    try:
        return await engine.run(native, context=context, discard=discard)
    except TimedOutError:
        call.check()  # say which limit it was
        raise
    except BaseException:
        signals.abort()
        raise


@asynccontextmanager
async def freeing_on_failure(engine: Engine, owner: NativeModel) -> AsyncIterator[None]:
    """Free the model `owner` if the block that loads it raises.

    After a `QnnError`, this waits for the freeing. After any other exception, such as a
    cancellation, it does not wait, and the freeing goes on in a worker thread.
    """
    try:
        yield
    except BaseException as error:
        holds = bool(owner.hosts) or any(context.handle for context in owner.contexts)
        if not isinstance(error, QnnError):
            if holds or len(owner.contexts) > 1:
                spawn(engine.free, owner)
        elif holds:
            await Work(engine.free, owner).wait()
        else:
            for context in owner.contexts:
                context.source = None  # or its file would stay open until the collector runs
        raise


def may_need_rebuilding(error: ModelError) -> bool:
    """Whether compiling a cached model again may cure this load error, as after a driver update.

    It is true of any `error`, except one that says that the device is full or is itself in a bad
    state.
    """
    return not isinstance(error, DeviceFullError) and error.code not in DEVICE_STATES


async def load_context(
    engine: Engine,
    call: Call,
    record: Operation,
    owner: NativeModel,
    level: int,
    context: NativeContext,
) -> None:
    """Load `context`, one binary of the model `owner`, under the timeout and token of `call`.

    `level` says how closely to profile the load, with 0 for not at all. Its timing and profile
    events are added to `record`, which covers the load of the whole model. If the caller is
    cancelled and the load still succeeds, all of `owner` is freed.
    """
    timing, events = record.timing, record.events
    record.events = ()
    await perform(
        engine,
        call,
        record,
        context.load,
        level=level,
        takes_signal=LOAD_SIGNAL,
        discard=lambda _: engine.free(owner),
    )
    record.events = [*events, *record.events]
    if timing is not None and record.timing is not None:
        record.timing = timing[0], record.timing[1]
