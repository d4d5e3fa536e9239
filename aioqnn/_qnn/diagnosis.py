"""Explains why an NPU does not open or load a model, where QNN's status alone does not say.

The functions that look for the driver and the libraries block.
"""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import BackendNotFoundError, DeviceFullError, ModelError
from . import discovery, memory
from .hardware import DeviceInfo
from .library import Library
from .socs import described
from .status import CANNOT_START, INVALID_DEVICE_CONFIG
from .system import BinaryInfo

_DRIVER = "libcdsprpc.so"
_UPGRADE = "Upgrade Qualcomm's libraries (`pip install -U onnxruntime-qnn`, or a newer QAIRT SDK)"
# The codes that stand for anything from a missing file to a refused option.
_VAGUE = (1003, 1006, 1008, 1009, CANNOT_START, INVALID_DEVICE_CONFIG, 14002)


@contextmanager
def explaining(library: Library, chip: DeviceInfo | None, soc: int | None) -> Iterator[None]:
    """If opening the NPU fails in the block, put the likely cause in the error's message.

    This applies to a `BackendNotFoundError` from the backend `library` whose QNN status is vague.
    The cause may be a missing driver, or a chip that is too new. Other errors pass unchanged.

    `chip` describes the machine's NPU, or is None if there is none or it is not known. `soc` is
    QNN's number for the chip that the emulator was asked to imitate, if any.
    """
    try:
        yield
    except BackendNotFoundError as error:
        vague = library.name == "htp" and error.code in _VAGUE
        if not (vague and (found := _cause(library, chip, soc, error.code))):
            raise
        message = f"{library.who} could not open the NPU (QNN status {error.code}): {found}"
        raise BackendNotFoundError(message, code=error.code) from None


def _cause(
    library: Library, chip: DeviceInfo | None, soc: int | None, code: int | None
) -> str | None:
    """The likely cause of QNN's status `code` from opening the NPU, with a remedy, or None.

    `chip` describes the machine's NPU, if it is known. `soc` is QNN's number for the chip that the
    emulator was asked to imitate, if any.
    """
    sdk = f"QAIRT {library.build_id}"
    if code == CANNOT_START:
        return (
            f"{sdk} does not know this machine's chip, which is too new for it or is not a "
            f"Snapdragon. {_UPGRADE}. Without a Snapdragon, use another backend."
        )
    if chip is None:
        if library.emulated and soc and code == INVALID_DEVICE_CONFIG:
            return (
                f"{sdk} refused to stand for {described(soc, None)}, or refused a device option. "
                f"Check soc= and the options. If the chip is too new for it: {_UPGRADE}."
            )
        return None if library.emulated else _fault_in_driver(library)
    return _fault_in_driver(library) or _missing_stub(library, chip)


def _fault_in_driver(library: Library) -> str | None:
    """A message that says the NPU's driver is missing or misnamed, or None if it is there.

    On Windows, the driver is looked for first in the folder of the backend's `library`.
    """
    if sys.platform == "win32":
        return None if memory.fastrpc(library.path) else (
            "the NPU's driver is not installed. Get Qualcomm's Hexagon NPU driver from Windows "
            "Update or the laptop's maker, and check that Device Manager lists a neural processor."
        )  # fmt: skip
    if discovery.system_search(_DRIVER):
        return None
    if versioned := discovery.system_search(f"{_DRIVER}.1"):
        link = shlex.join(["ln", "-s", versioned, str(Path(versioned).with_name(_DRIVER))])
        return (
            f"the driver's library is there as {_DRIVER}.1, and QNN asks for it as {_DRIVER}. "
            f"Install FastRPC's development package, or as root run: {link}"
        )
    return (
        f"the NPU's driver is not installed: {_DRIVER} cannot be loaded. Install the board's "
        "FastRPC package, or put that library's folder in LD_LIBRARY_PATH. A container also needs "
        "the /dev/fastrpc-* devices."
    )


def _missing_stub(library: Library, chip: DeviceInfo) -> str | None:
    """A message that says `chip` is too new for the SDK of the backend `library`, or else None.

    An SDK has a "Stub" library, the CPU's side of calls to the NPU, for each generation of the NPU
    (Hexagon version) that it supports. The versions in the names of those beside `library` are
    compared with the chip's. If either is unknown, the result is None.
    """
    names = (path.name for path in Path(library.path).parent.glob("*QnnHtpV*Stub*"))
    versions = [int(match[1]) for name in names if (match := re.search(r"V(\d+)Stub", name))]
    if versions and chip.architecture and chip.architecture > max(versions):
        return (
            f"this chip, {described(chip.soc, chip.architecture)}, is too new for QAIRT "
            f"{library.build_id}, whose libraries go up to v{max(versions)}. {_UPGRADE}."
        )
    return None


def with_both_chips(error: ModelError, binary: BinaryInfo, chip: DeviceInfo) -> ModelError:
    """Return the `error` from loading a context binary, with a sentence added that names two chips.

    They are the one that `binary` was compiled for, and this machine's `chip`. An error about a
    full NPU is returned as it is.
    """
    if isinstance(error, DeviceFullError):
        return error
    sides = (
        f"It was compiled for {described(binary.soc, binary.architecture)}, and this device is "
        f"{described(chip.soc, chip.architecture)}."
    )
    return ModelError(f"{error.args[0]} {sides}", code=error.code, log=error.log)
