"""Lets each `open_*` function be used with ``async with``, or be awaited and closed later.

    class Thing(Closable): ...

    @opener
    async def open_thing(stack: AsyncExitStack, /, folder: str) -> Thing:
        backend = await stack.enter_async_context(borrow(...))
        return Thing(backend)

An awaited object may be closed by another task, as a notebook's next cell is, or never. So the
stack must hold no task group and no cancel scope. Nor should it hold an async generator, since a
loop that shuts down closes all of those at once, in no order.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from contextlib import AsyncExitStack
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar


class Closable:
    """The base class of the objects that `open_graph` and the other `open_*` functions give.

    It adds `aclose`, for an object that was awaited rather than used in ``async with``.
    """

    _resources: AsyncExitStack | None = None

    async def aclose(self) -> None:
        """Close this object and free what was opened for it, as leaving its ``async with`` does.

        A second call does nothing.
        """
        if self._resources is not None:
            await self._resources.aclose()


P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=Closable)


class Block(Generic[T]):
    """An async context manager that is made from one coroutine function, `open`.

    Entering it calls `open` with an `AsyncExitStack`, and gives the result. Leaving it closes
    whatever `open` pushed on that stack.
    """

    def __init__(self, open: Callable[[AsyncExitStack], Awaitable[T]]) -> None:
        self._open = open
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> T:
        async with AsyncExitStack() as stack:
            result = await self._open(stack)
            self._resources = stack.pop_all()
        return result

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._resources.__aexit__(kind, error, traceback)


class Opening(Block[C]):
    """What `open_graph` and the other `open_*` functions return: await it, or use ``async with``.

    Either way gives the opened object, and nothing is opened until then. An object that was awaited
    stays open until its `aclose`.
    """

    async def __aenter__(self) -> C:
        result = await super().__aenter__()
        result._resources = self._resources  # noqa: SLF001
        return result

    def __await__(self) -> Generator[Any, None, C]:
        return self.__aenter__().__await__()


def opener(
    function: Callable[Concatenate[AsyncExitStack, P], Awaitable[C]],
) -> Callable[P, Opening[C]]:
    """Turn a coroutine function into one whose result can be awaited or used in ``async with``.

    `function` takes an `AsyncExitStack` first, and pushes on it whatever must be closed with its
    result. Callers of the decorated function leave that argument out.
    """
    whole = inspect.signature(function)
    public = whole.replace(parameters=[*whole.parameters.values()][1:])

    @functools.wraps(function)
    def opening(*args: P.args, **kwargs: P.kwargs) -> Opening[C]:
        return Opening(lambda stack: function(stack, *args, **kwargs))

    vars(opening)["__signature__"] = public
    return opening
