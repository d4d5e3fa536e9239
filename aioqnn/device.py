"""`Device`: the hardware behind a backend, and how fast it runs."""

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
    """What ``backend.device`` gives.

    async with backend.device.performance("burst"):
        outputs = await graph.execute(frame)
    """

    def __init__(self, backend: object, engine: Engine, power: PowerManager) -> None:
        self._backend, self._engine, self._power = backend, engine, power

    async def platform(self) -> tuple[DeviceInfo, ...]:
        """The devices that the backend sees. `HtpOptions` chooses among them and their cores."""
        driver = self._engine.driver
        return await self._engine.run(lambda: hardware.list_hardware(driver.library, driver.log))

    @property
    def performance_mode(self) -> PerformanceMode:
        """The mode that is in force."""
        return cast(PerformanceMode, self._power.applied)

    async def set_performance(self, mode: PerformanceMode) -> None:
        """Choose the mode for when no `performance` scope is open."""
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
        """Hold a mode for the length of the block.

        Within a task the innermost scope counts. Among tasks, the fastest mode wins.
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
    """Hold a model's own performance mode for a block, unless the user has chosen one."""
    return device._power.suggesting(mode)  # noqa: SLF001
