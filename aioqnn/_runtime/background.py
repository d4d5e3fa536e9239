"""Runs the work that goes on between a model's calls: compiles, and comparisons with the CPU."""

import copy
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio

from .._dispatch.call import Call
from .._telemetry.operations import Operation
from ..errors import AbortedError, QnnError
from .engine import Engine
from .native_model import NativeModel
from .operations import operation

T = TypeVar("T")


def _copy(error: Exception) -> Exception:
    """Return a copy of `error` without its traceback, if it is one of aioqnn's errors.

    Any other error is returned as it is, since it may not survive copying.
    """
    return copy.copy(error) if isinstance(error, QnnError) else error


class Task(Generic[T]):
    """One background task, such as a compile, with its result or its error.

    Any number of calls may wait for it. A call that gives up does not cancel it.
    """

    _value: T

    def __init__(self) -> None:
        self._ended, self._scope = anyio.Event(), anyio.CancelScope()
        self.error: Exception | None = None

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> None:
        self._scope.cancel()

    async def wait(self, call: Call) -> None:
        """Wait for the task to end, without raising its error if it failed.

        It raises if the waiting `call` times out or is cancelled.
        """
        if not self.done:
            with call.interruptible():
                await self._ended.wait()
            call.check()

    async def result(self, call: Call) -> T:
        """Return the task's value or raise its error, waiting for as long as `call` allows."""
        await self.wait(call)
        if self.error is not None:
            raise _copy(self.error)  # each caller's gets a traceback of its own
        return self._value

    async def run(self, work: Callable[[], Awaitable[T]]) -> None:
        self.error = AbortedError("the work in the background was cancelled.")
        try:
            with self._scope:
                self._value = await work()
                self.error = None
        except Exception as error:
            self.error = _copy(error)  # without the frames, which hold a call's inputs
        finally:
            self._ended.set()


class Background:
    """The background tasks of one model, such as its compiles.

    They run on the event loop of `engine`, and `owner` is the model. Closing the model or its
    backend cancels them, and they do not keep either from being collected.
    """

    def __init__(self, engine: Engine, owner: NativeModel) -> None:
        self._engine, self._owner = engine, owner
        self._tasks: dict[Task[Any], None] = {}

    def start(self, kind: str, work: Callable[[Call, Operation], Awaitable[T]]) -> Task[T]:
        """Start the async function `work` as a background task of the model, and return that task.

        `kind`, such as "compile", names the task and its span. `work` gets a `Call`, which closing
        the model interrupts, and the record from which the span is made. Its result or its error is
        kept in the task.
        """
        engine, owner, task = self._engine, self._owner, Task[T]()

        async def traced() -> T:
            try:
                owner.check()
                with operation(engine, kind, owner.name, None, None, owner) as (call, record):
                    return await work(call, record)
            finally:
                self._tasks.pop(task, None)

        self._tasks[task] = None
        engine.loop.start_task(lambda: task.run(traced), f"aioqnn {kind} {owner.name}")
        return task

    async def wait(self, call: Call) -> None:
        """Wait until no background task is left, including any that the running ones start.

        Raises if the waiting `call` times out or is cancelled first.
        """
        while self._tasks:
            await (task := next(iter(self._tasks))).wait(call)
            self._tasks.pop(task, None)
