"""Reloads a backend's contexts after an NPU restart has made their handles invalid."""

import logging
from collections.abc import Callable, Iterable, Sequence

from .._dispatch import logs
from .._dispatch.core import Core
from .._qnn.status import RESTARTED
from ..errors import QnnError
from .native_context import ContextTable, NativeContext

Hook = Callable[[], object]

_ATTEMPTS = 3  # the NPU may restart again during a reload


def recover(
    table: ContextTable, core: Core, hooks: Sequence[Hook], is_closed: Callable[[], bool]
) -> None:
    """Free every context in `table` after an NPU restart, and load each again. This blocks.

    The caller must have paused the queue (`core`) and taken the engine's locks. `hooks` are called
    after the freeing and before the reloads. Reloading stops once `is_closed()` says that the
    backend has been closed.

    A context that cannot be reloaded is marked as lost, and its later calls raise. If the NPU
    restarts again meanwhile, all this is repeated, for three attempts at most.
    """
    contexts = [*table.live]
    for attempt in range(_ATTEMPTS):
        table.restarts += 1
        for context in reversed([*table.live]):  # all of them, before any is loaded again
            context.release()
        epoch = core.counts().epoch
        if _reload(contexts, hooks, is_closed, last=attempt == _ATTEMPTS - 1):
            break
    # Until here the new handles had the old epoch: a job could not be queued with one that a
    # later step frees, and callers saw that there was something to wait for.
    for context in table.live:
        context.epoch = epoch
        for graph in context.graphs:
            graph.attach(graph.handle)
    table.epoch = epoch


def _reload(
    contexts: list[NativeContext],
    hooks: Sequence[Hook],
    is_closed: Callable[[], bool],
    *,
    last: bool,
) -> bool:
    """Call each of `hooks`, and then reload `contexts`, until `is_closed()` is true of the backend.

    A context that cannot be reloaded is marked as lost. Returns False if the NPU restarted again
    meanwhile, so that the caller tries anew, and otherwise True. On the `last` attempt, a restart
    counts as any other failure.
    """

    def restarted(error: Exception) -> bool:
        return isinstance(error, QnnError) and error.code == RESTARTED and not last

    for hook in hooks:
        if (error := _failure([hook])) is not None:
            if restarted(error):
                return False
            logging.getLogger("aioqnn").warning("after an NPU restart, %s", error)
    for context in contexts:
        if context.closed or context.lost or is_closed():
            continue
        if context.source is None:
            context.lost = "it was composed here, so it cannot be reloaded."
        elif (error := _failure([context.load, *context.on_reload])) is not None:
            if restarted(error):
                return False
            context.lost = str(error)
            context.close()
    return True


def _failure(steps: Iterable[Hook]) -> Exception | None:
    try:
        with logs.attached():
            for step in steps:
                step()
    except Exception as error:
        return error
    return None
