"""`open_graph`: the short way, on a `Backend` that such graphs share."""

import os
from collections.abc import AsyncIterator, Hashable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import anyio

from ._dispatch.call import state_of
from ._qnn.socs import soc_number
from ._runtime.choices import Priority, ProfileLevel, level_of
from ._tasks.loops import current_loop
from ._tasks.wakeup import seconds_until
from ._tasks.workers import import_loop_support
from .backend import Backend, engine_of
from .context import Context
from .errors import InputError, TimedOutError
from .formats import Dims, Fallback, ModelSource, Verify
from .graph import Graph, set_default_level
from .signal import CancelToken

if TYPE_CHECKING:
    from .options import Options


class _Shared:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.users, self.is_open = 0, False
        self.opening = anyio.Lock()


_shared: dict[Hashable, _Shared] = {}


@contextmanager
def limited(limit: CancelToken, what: str) -> Iterator[None]:
    """End the block's awaits with the token, where no call in a queue does that."""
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


@asynccontextmanager
async def borrow(
    library: str | os.PathLike[str] | Backend, soc: int | str | None, limit: CancelToken
) -> AsyncIterator[Backend]:
    """The Backend that was given, or else the one that this loop shares for that library."""
    if isinstance(library, Backend):
        if soc is not None:
            raise InputError("soc= cannot change a Backend that is open. Give it to the Backend.")
        yield library
        return
    await import_loop_support()
    fresh = _Shared(Backend(library, soc=soc))
    key = current_loop().key, os.path.normcase(library)
    shared = _shared.setdefault(key, fresh)
    shared.users += 1
    try:
        with limited(limit, "opening the Backend"):
            async with shared.opening:
                if not shared.is_open:
                    await shared.backend.__aenter__()
                    shared.is_open = True
        driver = engine_of(shared.backend).driver
        if soc is not None and soc_number(soc) != driver.soc and driver.chip is None:
            raise InputError(
                f"the graphs open on this loop use SoC {shared.backend.info.soc}, not {soc}, and "
                "QNN keeps one SoC for a whole process. Give each the same soc=."
            )
        yield shared.backend
    finally:
        shared.users -= 1
        if not shared.users:
            del _shared[key]
            await shared.backend.aclose()


async def _close(context: Context, backend: Backend, borrowed: bool) -> None:
    """The last borrower leaves it to the Backend's close, so as to outwait a hang only once."""
    if not (borrowed and any(s.backend is backend and s.users == 1 for s in [*_shared.values()])):
        await context.aclose()


@asynccontextmanager
async def open_graph(
    source: ModelSource,
    *,
    backend: str | os.PathLike[str] | Backend = "htp",
    graph: str | None = None,
    profile: ProfileLevel | None = None,
    soc: int | str | None = None,
    name: str | None = None,
    priority: Priority = "normal",
    dims: Dims | None = None,
    fallback: Fallback = None,
    pad: Mapping[str, object] | None = None,
    verify: Verify = None,
    rewrite: bool = True,
    sha256: str | None = None,
    options: "Options | None" = None,
    timeout: float | None = None,
    cancel: CancelToken | None = None,
) -> AsyncIterator[Graph]:
    """Load a model and give its graph, for the length of the block.

        async with aioqnn.open_graph("model.onnx", dims={"batch_size": 1}) as graph:
            outputs = await graph.execute({"image": image})

    `backend` is a name, a library's path or an open `Backend`. Graphs opened by name or path on
    one loop share one `Backend`, and so one queue. `graph` chooses among several. The rest is as
    for `Backend` and `Backend.load`.
    """
    async with AsyncExitStack() as stack:
        borrowed = not isinstance(backend, Backend)
        level = level_of(profile) if borrowed or profile is not None else None
        limit = (cancel if isinstance(cancel, CancelToken) else CancelToken()).child(timeout)
        backend = await stack.enter_async_context(borrow(backend, soc, limit))
        if borrowed and (left := seconds_until(state_of(limit).own_deadline)) is not None:
            timeout = round(left, 3)
        context = await backend.load(
            source,
            name=name,
            priority=priority,
            dims=dims,
            fallback=fallback,
            pad=pad,
            verify=verify,
            rewrite=rewrite,
            sha256=sha256,
            options=options,
            timeout=timeout,
            cancel=cancel,
        )
        stack.push_async_callback(_close, context, backend, borrowed)
        chosen = context.graph(graph)
        if level is not None:
            set_default_level(chosen, level)
        yield chosen
