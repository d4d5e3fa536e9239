"""`open_graph`: loads a model in one step, on a `Backend` that such graphs share."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from ._borrowing import borrow, is_last_borrower
from ._dispatch.tokens import state_of
from ._opening import opener
from ._runtime.choices import Priority, ProfileLevel, level_of
from ._tasks.wakeup import seconds_until
from .backend import Backend
from .signal import CancelToken

if TYPE_CHECKING:
    from ._model.options import Fallback, Verify
    from ._model.sizes import Dims
    from ._model.source import ModelSource
    from .context import Context
    from .graph import Graph
    from .options import Options


async def _close(context: Context, backend: Backend, borrowed: bool) -> None:
    """Close a graph's `context`, unless its `backend` is about to close and will do that itself.

    That is so if the backend is `borrowed`, meaning shared between `open_*` calls, and this graph
    is its last user. A hung backend then delays the close only once.
    """
    if not (borrowed and is_last_borrower(backend)):
        await context.aclose()


@opener
async def open_graph(
    stack: AsyncExitStack,
    /,
    source: ModelSource,
    *,
    backend: str | os.PathLike[str] | Backend = "htp",
    graph: str | None = None,
    profile: ProfileLevel | None = None,
    soc: int | str | None = None,
    name: str | None = None,
    priority: Priority = "normal",
    dims: Dims | None = None,
    fallback: Fallback = "cpu",
    pad: Mapping[str, object] | None = None,
    verify: Verify = None,
    rewrite: bool = True,
    sha256: str | None = None,
    options: Options | None = None,
    progress: Callable[[str], object] | None = None,
    timeout: float | None = None,
    cancel: CancelToken | None = None,
) -> Graph:
    """Load a model and give its graph, for the length of the block or until `aclose`.

        async with aioqnn.open_graph("model.onnx", dims={"batch_size": 1}) as graph:
            outputs = await graph.execute({"image": image})

        graph = await aioqnn.open_graph("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")

    `source` is a path, bytes or an ``hf://`` name, and `graph` names the graph to give if the model
    has several. `backend` is a name, a library's path or an open `Backend`. Graphs that are opened
    with the same backend name or path on one loop share one `Backend`, and so one queue. `soc` is
    the chip to emulate, and cannot be given with an open `Backend`. `options` are the backend's
    settings for this model. `profile` and `priority` are the defaults for the graph's calls, and
    `name` labels its spans and errors.

    For an ONNX model, `dims` gives sizes to open dimensions, and `pad` gives inputs the values to
    pad them with. With ``fallback=None``, a node that the backend refuses or gets wrong raises
    `ModelError` instead of running on the CPU. `verify` holds inputs for the check against the CPU,
    or is False to skip that check. ``rewrite=False`` keeps the patterns that the backend gets
    wrong, instead of replacing them.

    With `sha256`, a file with any other content is refused. `progress` is called with a phrase as
    each step of a compile starts. `timeout`, in seconds, and `cancel` apply to the opening only.
    `Backend.load` says more.
    """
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
        progress=progress,
        timeout=timeout,
        cancel=cancel,
    )
    stack.push_async_callback(_close, context, backend, borrowed)
    chosen = context.graph(graph)
    if level is not None:
        from .graph import set_default_level  # opening the Backend has imported it

        set_default_level(chosen, level)
    return chosen
