"""Running a command's coroutine, and opening the model that it names."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import anyio

import aioqnn
from aioqnn.cli import terminal
from aioqnn.cli.parameters import parse_dims

T = TypeVar("T")

# Enough to end a compile's child and delete its files; not enough to outwait a slow model.
_CLEAN_UP_SECONDS = 0.5


def run(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but Ctrl-C does not wait for a call that the device cannot stop."""

    async def supervise() -> T:
        threads = set(threading.enumerate())
        task = asyncio.create_task(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            with anyio.move_on_after(_CLEAN_UP_SECONDS):
                # A cancelled compile's thread deletes its files after the task has ended.
                while not task.done() or set(threading.enumerate()) - threads:
                    await asyncio.sleep(0.005)
            terminal.leave_now()

    return asyncio.run(supervise())


@asynccontextmanager
async def open_model(
    model: Path,
    backend: str,
    soc: str | None,
    dims: list[str] | None,
    graph: str | None,
    **backend_options: Any,
) -> AsyncIterator[tuple[aioqnn.Backend, aioqnn.Graph]]:
    """Open what the common parameters name, given as they came from the command line."""
    sizes = parse_dims(dims)
    async with aioqnn.Backend(backend, soc=soc, **backend_options) as opened:
        with terminal.progress(f"Loading {model.name}"):
            context = await opened.load(model, dims=sizes)
        if graph is None and len(context.graphs) > 1:
            raise aioqnn.InputError(
                f"{model.name} holds several graphs. "
                f"Choose one with --graph: {', '.join(context.graphs)}"
            )
        yield opened, context.graph(graph)
