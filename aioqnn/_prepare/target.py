"""Makes a `Target` for the tools that compile without opening a `Backend`."""

import os
from contextlib import ExitStack

from .._model.model import Target
from .._qnn import diagnosis, handles, hardware
from .._qnn.discovery import find_library, find_system_library
from .._qnn.library import Library, open_library
from .._qnn.socs import architecture_of, described
from .._tasks.workers import offload
from ..errors import InputError
from ..options._settings import Settings


async def make_target(
    backend: str | os.PathLike[str] = "htp", soc: int | str | None = None, options: object = None
) -> Target:
    """Work out the library, SoC and settings to compile for, without opening a `Backend`.

    The arguments are those of a `Backend`. `backend` is a name such as "htp", or a library's path.
    `soc` is the chip's name or number, or None for the default, and `options` are the backend's
    typed settings. A real NPU compiles only for itself, so there any other `soc` raises
    `InputError`.
    """
    return await offload(_target, backend, soc, options)


def _target(backend: str | os.PathLike[str], soc: int | str | None, options: object) -> Target:
    library = open_library(find_library(backend))
    settings = Settings.resolve(library.name, options)
    chosen = settings.chosen_soc(library, soc)
    with library.lock:
        if chip := hardware.own_chip(library, None):
            _check_is_for(chip, settings.asked_soc(soc))
            _try_to_open(library, chip)
    emulated = library.emulated and chip is None
    return Target(
        library=library.path,
        system_library=find_system_library(beside=library.path),
        backend=library.name,
        backend_id=library.backend_id,
        build_id=library.build_id,
        emulated=emulated,
        soc=chip.soc if chip else chosen if emulated else None,
        settings=settings,
        architecture=chip.architecture if chip else None,
    )


def _check_is_for(chip: hardware.DeviceInfo, asked: int | None) -> None:
    """Raise `InputError` if `asked`, the SoC number from `soc=`, is not this device's `chip`.

    `asked` is None if the user named no SoC, which always passes. A chip that does not report its
    SoC number passes for any SoC of its Hexagon version.
    """
    if not asked or asked == chip.soc:
        return
    if chip.soc or architecture_of(asked) != chip.architecture:
        raise InputError(
            f"this device is {described(chip.soc, chip.architecture)}, and a device compiles only "
            f"for itself. Leave soc= out, or compile for {described(asked, None)} on an x86-64 "
            "machine."
        )


def _try_to_open(library: Library, chip: hardware.DeviceInfo) -> None:
    """Open and close the device through the backend's `library`, to raise if its driver is missing.

    `chip` describes this machine's NPU, for the error's advice. The compiler needs the driver too,
    and does not say when that is what failed.
    """
    with diagnosis.explaining(library, chip, None), ExitStack() as undo:
        undo.callback(handles.free, library, "backend", handles.create_backend(library, None))
        undo.callback(handles.free, library, "device", handles.create_device(library, None))
