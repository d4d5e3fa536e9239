"""Chooses one power mode from a backend's setting and its open scopes."""

from contextlib import suppress

from .._dispatch.workers import Work
from .._qnn.power import MODES, PowerClient
from ..errors import ClosedError, InputError
from .engine import Engine

_FASTEST_FIRST = list(MODES)


class Governor:
    """The loop's thread says which mode is wanted, and workers bring the device to it."""

    def __init__(self, engine: Engine) -> None:
        device_id, core_id = engine.driver.settings.placement
        self._engine = engine
        self._client = PowerClient(engine.driver.library, device_id or 0, core_id or 0)
        self.setting = "default"
        #: The task and mode of each open scope, oldest first.
        self.scopes: dict[object, tuple[int, str]] = {}
        self.applied = self._wanted = "default"
        self._workers: list[Work[None]] = []
        engine.on_restart.append(self._restore)
        engine.on_close.callback(self._client.withdraw)

    def check(self, mode: object) -> str:
        self._engine.check()
        if not isinstance(mode, str) or mode not in MODES:
            raise InputError(f"{mode!r} is not a performance mode. Choose from {_FASTEST_FIRST}.")
        self._client.check_offered()
        return mode

    def update(self) -> Work[None] | None:
        """Start to apply the mode that is now wanted. It goes on if the caller is cancelled."""
        innermost = dict(self.scopes.values())
        self._wanted = min(innermost.values(), key=_FASTEST_FIRST.index, default=self.setting)
        self._workers = [work for work in self._workers if not work.done]
        if self._wanted == self.applied and not self._workers:
            return None
        self._workers.append(Work(self._apply_unless_closed))
        return self._workers[-1]

    async def settle(self) -> None:
        if work := self.update():
            await work.wait()

    def _apply_unless_closed(self) -> None:
        with suppress(ClosedError):  # closing withdraws the vote
            self._engine.run_blocking(self._apply)

    def _apply(self) -> None:
        # Read here, under the engine's lock: then whichever worker comes last sets the latest.
        if (mode := self._wanted) != self.applied:
            self._client.vote(mode)
            self.applied = mode

    def _restore(self) -> None:
        self._client.withdraw()  # its id may be from after the restart, and so alive
        self.applied = "default"
        self._apply()
