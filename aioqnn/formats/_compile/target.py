"""A `Target` for tools that compile without opening a backend."""

import os

from ..._qnn.discovery import find_library, find_system_library
from ..._qnn.library import open_library
from ..._tasks.workers import offload
from ...options._settings import Settings
from .._model.model import Target


async def make_target(
    backend: str | os.PathLike[str] = "htp", soc: int | str | None = None, options: object = None
) -> Target:
    """The target of ``Backend(backend, soc=soc, options=options)``."""
    return await offload(_target, backend, soc, options)


def _target(backend: str | os.PathLike[str], soc: int | str | None, options: object) -> Target:
    library = open_library(find_library(backend))
    settings = Settings.resolve(library.name, options)
    return Target(
        library=library.path,
        system_library=find_system_library(beside=library.path),
        backend=library.name,
        backend_id=library.backend_id,
        build_id=library.build_id,
        emulated=library.emulated,
        soc=settings.chosen_soc(library, soc),
        settings=settings,
    )
