"""Bringing contexts back after an NPU restart has killed their handles."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from .._dispatch import logs
from .._qnn.status import RESTARTED
from ..errors import QnnError
from .native_context import NativeContext

if TYPE_CHECKING:
    from .engine import Engine

_ATTEMPTS = 3  # the NPU may restart again during a reload


def recover(engine: "Engine") -> None:
    """Blocks. The caller has the backend to itself."""
    core, residents = engine.dispatcher.core, [*engine.residents]
    if not engine.is_stale():
        return
    for attempt in range(_ATTEMPTS):
        engine.restarts += 1
        for resident in reversed([*engine.residents]):  # all of them, before any is loaded again
            resident.release()
        epoch = core.counts().epoch
        if _reload(engine, residents, last=attempt == _ATTEMPTS - 1):
            break
    # Until here the new handles had the old epoch: a job could not be queued with one that a
    # later step frees, and callers saw that there was something to wait for.
    for resident in engine.residents:
        resident.epoch = epoch
        for program in resident.programs:
            program.attach(program.handle)
    engine.epoch = epoch


def _reload(engine: "Engine", residents: list[NativeContext], *, last: bool) -> bool:
    """False if the NPU restarted again, and that is worth another attempt."""

    def restarted(error: Exception) -> bool:
        return isinstance(error, QnnError) and error.code == RESTARTED and not last

    for hook in engine.on_restart:
        if (error := _failure([hook])) is not None:
            if restarted(error):
                return False
            logging.getLogger("aioqnn").warning("after an NPU restart, %s", error)
    for resident in residents:
        if resident.closed or resident.lost or engine.closed:
            continue
        if resident.source is None:
            resident.lost = "it was composed here, so it cannot be reloaded."
        elif (error := _failure([resident.load, *resident.on_reload])) is not None:
            if restarted(error):
                return False
            resident.lost = str(error)
            resident.close()
    return True


def _failure(steps: Iterable[Callable[[], object]]) -> Exception | None:
    try:
        with logs.attached():
            for step in steps:
                step()
    except Exception as error:
        return error
    return None
