"""Loading and finalizing: long native calls that can be profiled, timed out and cancelled."""

import functools
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from time import perf_counter_ns
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .._dispatch.call import Call
from .._dispatch.tokens import Token
from .._model.host_work import log_host_work
from .._model.model import Target
from .._model.options import ModelOptions
from .._model.report import AccuracyReport
from .._model.sizes import Dims, SizedModel
from .._model.source import ModelSource, name_of
from .._prepare.choice import prepare_any
from .._prepare.policy import announce
from .._qnn import handles
from .._qnn.abi import CData
from .._qnn.events import read_events
from .._qnn.properties import LOAD_SIGNAL
from .._qnn.status import DEVICE_STATES, NOT_SUPPORTED
from .._tasks.wakeup import seconds_until
from .._tasks.workers import Work, offload, spawn
from .._telemetry.operations import Operation
from ..errors import DeviceFullError, ModelError, QnnError, TimedOutError
from ..options._settings import Settings
from ..signal._pool import OneSignal
from .choices import DETAILED, Priority, rank_of
from .engine import Engine
from .native_context import NativeContext
from .native_model import NativeModel
from .placing import Placed, place

if TYPE_CHECKING:
    from ..options import OpPackage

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
    """A block with a span, whose awaits end with the timeout, the token, or a close."""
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
    """Run ``function(profile, signal)`` as `Engine.run` does, inside an `operation`."""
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
                driver.signal_on[takes_signal] = False  # it claimed what it cannot do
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


class Loaded(NamedTuple):
    model: NativeModel
    graphs: list[Placed]
    accuracy: AccuracyReport | None


async def load(
    engine: Engine,
    source: ModelSource,
    *,
    name: str | None,
    priority: Priority,
    dims: Dims | None,
    pad: Mapping[str, object] | None,
    model_options: ModelOptions,
    sha256: str | None,
    options: object,
    op_packages: tuple["OpPackage", ...],
    level: int,
    timeout: float | None,
    cancel: Token | None,
) -> Loaded:
    rank_of(priority)
    driver = engine.driver
    settings = Settings.resolve(driver.library.name, options, driver.settings)
    name = name_of(source) if name is None else str(name)
    with operation(engine, "load", name, timeout, cancel) as (call, record):
        target = await target_of(engine, settings, op_packages)
        was_cached = False

        async def attempt(*, rebuild: bool) -> Loaded:
            nonlocal was_cached
            model = await prepare_any(
                source,
                target,
                name=name,
                dims=dims,
                pad=pad,
                sha256=sha256,
                options=model_options,
                rebuild=rebuild,
            )
            if model.cache is None:  # it came compiled
                settings.check_for_binary(driver.settings, name)
            record.cache, record.stages = model.cache, model.stages
            accuracy = announce(model.accuracy, model_options.verify)
            log_host_work(model, name)
            was_cached = model.cache == "hit" or (
                isinstance(model, SizedModel)
                and any(one.cache == "hit" for one in model.models.values())
            )
            owner = NativeModel(name, priority)
            load_one = functools.partial(load_context, engine, call, record, owner, level)
            try:
                async with freeing_on_failure(engine, owner):
                    placed = await place(engine, owner, model, settings, load_one)
                    return Loaded(owner, placed, accuracy)
            finally:
                del model  # or a traceback would keep its file open

        try:
            loaded = await attempt(rebuild=False)
        except ModelError as error:
            # A new driver may refuse what the old one made. Compiling again makes no room, though.
            if not was_cached or isinstance(error, DeviceFullError) or error.code in DEVICE_STATES:
                raise
            loaded = await attempt(rebuild=True)
    loaded.model.profile = record.profile() if level else None
    return loaded


async def target_of(
    engine: Engine, settings: Settings, op_packages: tuple["OpPackage", ...]
) -> Target:
    driver, library = engine.driver, engine.driver.library
    return Target(
        library.path,
        driver.system_library or await offload(driver.find_system_library),
        library.name,
        library.backend_id,
        library.build_id,
        driver.emulated,
        driver.soc,
        settings,
        op_packages,
        loads=True,
        architecture=driver.chip.architecture if driver.chip else None,
    )


@asynccontextmanager
async def freeing_on_failure(engine: Engine, owner: NativeModel) -> AsyncIterator[None]:
    """A block that loads. A caller that gives up does not wait for what it had to be freed."""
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


async def load_context(
    engine: Engine,
    call: Call,
    record: Operation,
    owner: NativeModel,
    level: int,
    context: NativeContext,
) -> None:
    """Load one of a model's binaries. The record covers them all."""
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


def warn_of_priority(engine: Engine, model: NativeModel) -> None:
    if any(context.priority_refused for context in model.contexts):
        warnings.warn(
            f'{engine.driver.library.who} refused priority "{model.priority}" for '
            f"{model.name}. It still orders aioqnn's queue, but cannot pre-empt a running call.",
            RuntimeWarning,
            stacklevel=3,
        )
