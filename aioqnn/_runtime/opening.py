"""Opens a backend: makes its handles and queue, registers op packages and sets the power mode."""

import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from .._dispatch.dispatcher import Dispatcher, window
from .._qnn import packages
from .._qnn.discovery import find_library
from .._qnn.library import Library, open_library
from .._qnn.socs import described, soc_name
from .._tasks.loops import current_loop
from .._tasks.workers import offload
from .._telemetry.recorder import Recorder
from . import process, shared_memory
from .closing import Teardown
from .driver import Driver
from .engine import Engine
from .info import BackendInfo
from .power import PowerManager
from .request import BackendArguments

if TYPE_CHECKING:
    from ..options import OpPackage

_SPARE_SLOTS = 2  # for calls that start while an abort is still on its way to an old slot


class Opened(NamedTuple):
    engine: Engine
    teardown: Teardown
    power: PowerManager


async def open_backend(request: BackendArguments) -> Opened:
    engine = Engine(current_loop(), request.lanes)
    teardown = Teardown(engine)
    await offload(_open_handles, engine, teardown, request, discard=lambda _: teardown.shut_down())
    try:
        _warn_of_other_soc(engine.driver, request.soc)
        info = engine.info
        engine.recorder = Recorder(
            request.tracing,
            backend=info.name,
            soc=info.soc,
            emulated=info.emulated,
            gauges=engine.gauges,
        )
        await engine.dispatcher.listen()
    except BaseException:
        await teardown.free_everything()
        raise
    try:
        return Opened(engine, teardown, await _set_up(engine, request.op_packages))
    except BaseException:
        await teardown.aclose()
        raise


def _open_handles(engine: Engine, teardown: Teardown, request: BackendArguments) -> None:
    with teardown.changing, ExitStack() as undo:
        process.live.add(teardown)
        undo.callback(process.live.discard, teardown)
        library = open_library(find_library(request.library))
        if _runs_one_at_a_time(library):
            engine.lanes = 1
        with library.lock, ExitStack() as opened:
            slots = window(engine.lanes) + _SPARE_SLOTS
            engine.driver = driver = Driver(library, request.soc, request.options, slots)
            opened.callback(driver.close)
            engine.dispatcher = Dispatcher(
                engine.loop,
                library,
                driver.slots,
                driver.signals.trigger,
                engine.lanes,
                request.max_pending,
            )
            opened.pop_all()
        undo.pop_all()
    engine.info = BackendInfo(
        name=library.name,
        path=library.path,
        sdk_version=library.build_id,
        api_version=library.api_version,
        soc=soc_name(driver.soc) if driver.soc else None,
        emulated=driver.emulated,
        dispatcher=engine.dispatcher.core.name,
    )


def _warn_of_other_soc(driver: Driver, given: int | str | None) -> None:
    asked, chip = driver.settings.asked_soc(given), driver.chip
    if asked and chip and chip.soc not in (None, asked):
        warnings.warn(
            f"soc= asks for {soc_name(asked)}, and is ignored: a device compiles only for itself, "
            f"and this is {described(chip.soc, chip.architecture)}. To compile for another chip, "
            "use an x86-64 machine.",
            RuntimeWarning,
            stacklevel=1,
        )


def _runs_one_at_a_time(library: Library) -> bool:
    """Whether the library needs a single lane.

    QAIRT 2.47's emulator deadlocks within seconds when two contexts execute at once.
    """
    return library.emulated and library.api_version < (2, 40)


async def _set_up(engine: Engine, op_packages: tuple["OpPackage", ...]) -> PowerManager:
    driver = engine.driver

    def register(*, again: bool) -> None:
        for one in op_packages:
            where = one.path, one.interface_provider, one.target
            packages.register(driver.library, driver.backend, *where, again=again)

    def first() -> None:
        register(again=engine.table.restarts > 0)
        driver.shared_memory = shared_memory.probe(driver)

    await engine.run(first)
    engine.on_restart.append(lambda: register(again=True))
    power = PowerManager(engine)
    power.setting = driver.settings.performance
    await power.settle()
    return power
