"""Lends one `Backend` to all the `open_*` calls of an event loop, and closes it after the last."""

import os
from collections.abc import Hashable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager

import anyio

from ._dispatch.tokens import state_of
from ._opening import Block
from ._qnn.socs import soc_number
from ._tasks.loops import current_loop
from ._tasks.wakeup import seconds_until
from ._tasks.workers import import_loop_support
from ._words import SOC_IS_FIXED
from .backend import Backend, engine_of
from .errors import InputError, TimedOutError
from .signal import CancelToken


class _Shared:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.users, self.is_open = 0, False
        self.opening = anyio.Lock()


_shared: dict[Hashable, _Shared] = {}


@contextmanager
def limited(limit: CancelToken, what: str) -> Iterator[None]:
    """Cancel the block when the token `limit` is cancelled or times out, and raise its error.

    `what` names the block's work in that error, such as "opening the Backend".
    """
    loop, token = current_loop(), state_of(limit)

    def cancel() -> None:
        loop.call_soon_threadsafe(scope.cancel)

    with anyio.move_on_after(seconds_until(token.deadline)) as scope:
        token.subscribe(cancel)
        try:
            yield
        finally:
            token.unsubscribe(cancel)
    if scope.cancelled_caught:
        raise token.error(what) or TimedOutError(
            f"{what} did not finish within its timeout. Allow more time."
        )


def borrow(
    library: str | os.PathLike[str] | Backend, soc: int | str | None, limit: CancelToken
) -> AbstractAsyncContextManager[Backend]:
    """Return a context manager that gives an open `Backend` for `library`, a name or a path.

    All who give the same name or path on one event loop share a backend, which is closed when the
    last of them leaves. The first opens it for the chip `soc`, and on the emulator a later one who
    asks for another chip gets `InputError`. The token `limit` cancels the wait for it to open.

    If `library` is a `Backend` already, it is given as it is and never closed, and `soc` must be
    None.
    """
    return Block(lambda stack: _borrow(stack, library, soc, limit))


async def _borrow(
    stack: AsyncExitStack,
    library: str | os.PathLike[str] | Backend,
    soc: int | str | None,
    limit: CancelToken,
) -> Backend:
    if isinstance(library, Backend):
        if soc is not None:
            raise InputError(SOC_IS_FIXED)
        return library
    await import_loop_support()
    fresh = _Shared(Backend(library, soc=soc))
    key = current_loop().key, os.path.normcase(library)
    shared = _shared.setdefault(key, fresh)
    shared.users += 1
    stack.push_async_callback(_give_back, key)
    with limited(limit, "opening the Backend"):
        async with shared.opening:
            if not shared.is_open:
                await shared.backend
                shared.is_open = True
    driver = engine_of(shared.backend).driver
    if soc is not None and soc_number(soc) != driver.soc and driver.emulated:
        raise InputError(
            f"the graphs open on this loop use SoC {shared.backend.info.soc}, not {soc}, and "
            "QNN keeps one SoC for a whole process. Give each the same soc=."
        )
    return shared.backend


async def _give_back(key: Hashable) -> None:
    shared = _shared[key]
    shared.users -= 1
    if not shared.users:
        del _shared[key]
        await shared.backend.aclose()


def is_last_borrower(backend: Backend) -> bool:
    """Whether `backend` is one that `open_*` calls share, and only one of them still uses it."""
    return any(one.backend is backend and one.users == 1 for one in [*_shared.values()])
