"""`Device`: the hardware behind a backend, and its performance mode."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import cast

import anyio

from ._qnn import hardware
from ._qnn.hardware import DeviceInfo
from ._qnn.power import PerformanceMode
from ._runtime.engine import Engine
from ._runtime.power import PowerManager

__all__ = ["Device", "DeviceInfo"]


class Device:
    """The hardware behind a backend. It lists the chips, and sets their performance mode.

        async with backend.device.performance("burst"):
            outputs = await graph.execute(frame)

    It comes from ``backend.device``.
    """

    def __init__(self, backend: object, engine: Engine, power: PowerManager) -> None:
        self._backend, self._engine, self._power = backend, engine, power

    async def platform(self) -> tuple[DeviceInfo, ...]:
        """The devices that the backend sees. `HtpOptions` chooses among them and their cores."""
        driver = self._engine.driver
        return await self._engine.run(lambda: hardware.list_hardware(driver.library, driver.log))

    @property
    def performance_mode(self) -> PerformanceMode:
        """The performance mode that the device is in now, such as "burst" or "default"."""
        return cast(PerformanceMode, self._power.applied)

    async def set_performance(self, mode: PerformanceMode) -> None:
        """Put the device in a performance `mode`, such as "burst", until this is called again.

        An open ``async with device.performance(...)`` block takes precedence while it lasts. A
        backend other than the HTP raises `UnsupportedError`.
        """
        power = self._power
        before, power.setting = power.setting, power.check(mode)
        try:
            await power.settle()
        except Exception:
            power.setting = before
            power.update()
            raise

    @asynccontextmanager
    async def performance(self, mode: PerformanceMode) -> AsyncIterator[None]:
        """Keep the device in a performance `mode`, such as "burst", for the length of the block.

        If blocks are nested in one task, the innermost counts. If tasks ask for different modes,
        the fastest wins. A backend other than the HTP raises `UnsupportedError`.
        """
        power, scope = self._power, object()
        power.scopes[scope] = anyio.get_current_task().id, power.check(mode)
        try:
            await power.settle()
            yield
        finally:
            del power.scopes[scope]
            change = power.update()
        await power.wait(change)  # skipped after an error, so that a hang cannot delay a timeout

    def __repr__(self) -> str:
        return f"<Device of {self._engine.driver.library.who}, {self.performance_mode}>"


def suggesting(device: Device, mode: str | None) -> AbstractAsyncContextManager[None]:
    """Return a context manager that keeps `device` in the performance `mode` that a model prefers.

    It has no effect if `mode` is None, or while the user has chosen a mode.
    """
    return device._power.suggesting(mode)  # noqa: SLF001
