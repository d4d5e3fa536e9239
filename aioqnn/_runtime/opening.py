"""What a backend gets once it is open: op packages, a power mode, and the shared memory probe."""

from typing import TYPE_CHECKING

from .._qnn import packages
from ..options import _checks
from . import shared_memory
from .engine import Engine
from .power import Governor

if TYPE_CHECKING:
    from ..options import OpPackage


def checked_packages(given: object) -> tuple["OpPackage", ...]:
    if given == ():
        return ()
    from ..options import OpPackage

    check = _checks.each(_checks.instance_of(OpPackage))
    return tuple(dict.fromkeys(check("op_packages", given)))  # QNN refuses one a second time


async def set_up(engine: Engine, op_packages: tuple["OpPackage", ...]) -> Governor:
    driver = engine.driver

    def register(*, again: bool) -> None:
        for one in op_packages:
            where = one.path, one.interface_provider, one.target
            packages.register(driver.library, driver.backend, *where, again=again)

    def first() -> None:
        register(again=engine.restarts > 0)
        driver.shared_memory = shared_memory.probe(driver)

    await engine.run(first)
    engine.on_restart.append(lambda: register(again=True))
    governor = Governor(engine)
    governor.setting = driver.settings.performance or governor.setting
    await governor.settle()
    return governor
