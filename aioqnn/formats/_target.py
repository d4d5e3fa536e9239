"""A `Target` for tools that compile without opening a backend."""

import os

from .._dispatch.workers import offload
from .._qnn.discovery import find_library, find_system_library
from .._qnn.library import open_library
from .._qnn.socs import SNAPDRAGON_X_ELITE, soc_name, soc_number
from ..errors import InputError
from ..options._settings import Settings
from ._model import Target


async def make_target(
    backend: str | os.PathLike[str] = "htp", soc: int | str | None = None, options: object = None
) -> Target:
    """The target of ``Backend(backend, soc=soc, options=options)``."""
    return await offload(_target, backend, soc, options)


def _target(backend: str | os.PathLike[str], soc: int | str | None, options: object) -> Target:
    library = open_library(find_library(backend))
    settings = Settings.resolve(library.name, options)
    number = settings.soc if soc is None else soc_number(soc)
    if number and settings.soc and number != settings.soc:
        raise InputError(
            f"soc is {soc_name(number)} and the options say {soc_name(settings.soc)}. Give one."
        )
    if number is None and library.emulated and library.name == "htp":
        number = SNAPDRAGON_X_ELITE
    return Target(
        library=library.path,
        system_library=find_system_library(beside=library.path),
        backend=library.name,
        backend_id=library.backend_id,
        build_id=library.build_id,
        emulated=library.emulated,
        soc=number,
        settings=settings,
    )
