"""Chooses one power mode from all those that the user and the models ask for, and applies it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from .._qnn.power import MODES, PowerClient
from .._tasks.threads import refusal
from .._tasks.workers import spawn
from ..errors import ClosedError, InputError, QnnError
from .engine import Engine

_FASTEST_FIRST = list(MODES)


class _Change:
    """A pending change of power mode, which its requesters can wait for.

    Further requests join the same change until a worker thread has `begun` to apply it. The event
    `done` is set when it is over, and `error` says why it failed, if it did.
    """

    def __init__(self) -> None:
        self.begun = False
        self.done = anyio.Event()
        self.error: Exception | None = None


class PowerManager:
    """Keeps the device of `engine` in the power mode that is wanted, such as "burst".

    The user's open ``async with`` blocks come first, then the user's lasting setting, and then the
    modes that models at work suggest. Only the innermost block of each task counts, and among
    those, or among suggestions, the fastest wins. The loop's thread chooses the mode, and a worker
    applies it.
    """

    def __init__(self, engine: Engine) -> None:
        device_id, core_id = engine.driver.settings.placement
        self._engine = engine
        self._client = PowerClient(engine.driver.library, device_id or 0, core_id or 0)
        self.setting: str | None = None  # None until the user chooses a mode
        #: The modes that models at work ask for. They count only while the user has chosen none.
        self.suggestions: dict[object, str] = {}
        #: The task and mode of each open `async with` block that asks for a mode, oldest first.
        self.scopes: dict[object, tuple[int, str]] = {}
        self.applied = self._wanted = "default"
        self._change: _Change | None = None  # the latest change
        engine.on_restart.append(self._restore)
        engine.on_close.callback(self._client.withdraw)

    def check(self, mode: object) -> str:
        self._engine.check()
        if not isinstance(mode, str) or mode not in MODES:
            raise InputError(f"{mode!r} is not a performance mode. Choose from {_FASTEST_FIRST}.")
        self._client.check_offered()
        return mode

    def update(self) -> _Change | None:
        """Work out which power mode is wanted now, and have a worker thread apply it.

        Returns the change, which `wait` can await, or None if the device is in that mode already.
        The change goes on if the caller is cancelled.
        """
        innermost = dict(self.scopes.values())
        modes = innermost.values() or [*filter(None, [self.setting])] or self.suggestions.values()
        self._wanted = min(modes, key=_FASTEST_FIRST.index, default="default")
        latest = self._change
        if latest is not None and not latest.begun:
            return latest
        if self._wanted == self.applied and (latest is None or latest.done.is_set()):
            return None
        change = _Change()
        if not spawn(self._make, change):
            raise refusal()
        self._change = change
        return change

    @asynccontextmanager
    async def suggesting(self, mode: str | None) -> AsyncIterator[None]:
        """Ask for the power mode that a model prefers, for as long as the block runs.

        Any mode that the user has chosen takes precedence, and a refusal by the device is ignored.
        A `mode` of None asks for nothing.
        """
        if mode is None:
            yield
            return
        self.suggestions[key := object()] = mode
        try:
            with suppress(QnnError):
                await self.settle()
            yield
        finally:
            del self.suggestions[key]
            with suppress(QnnError):
                self.update()

    async def settle(self) -> None:
        await self.wait(self.update())

    @staticmethod
    async def wait(change: _Change | None) -> None:
        if change is not None:
            await change.done.wait()
            if change.error is not None:
                raise change.error

    def _make(self, change: _Change) -> None:
        def apply() -> None:
            change.begun = True
            self._apply()

        try:
            self._engine.run_blocking(apply, power=True)
        except ClosedError:
            pass  # closing withdraws the vote
        except Exception as error:
            change.error = error
        change.begun = True
        self._engine.loop.call_soon_threadsafe(change.done.set)

    def _apply(self) -> None:
        # Read here, under the engine's lock: then whichever worker comes last sets the latest.
        if (mode := self._wanted) != self.applied:
            self._client.vote(mode)
            self.applied = mode

    def _restore(self) -> None:
        # The client's id may date from after the restart, and so still be valid.
        self._client.withdraw()
        self.applied = "default"
        self._apply()
