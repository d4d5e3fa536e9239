"""Finds what is wrong with a context binary before a device sees it."""

import re

from .._model.model import Target
from .._model.source import Source
from .._qnn.discovery import BACKEND_IDS
from .._qnn.socs import architecture_of, described
from .._qnn.system import BinaryInfo, open_system
from .._words import DOWNLOAD_AGAIN
from ..errors import InputError, ModelError


def backend_name(backend_id: int) -> str:
    """The name of the backend whose id in QNN is `backend_id`, such as "htp".

    An id that aioqnn does not know gives a text such as "number 99".
    """
    names = (name for name, number in BACKEND_IDS.items() if number == backend_id)
    return next(names, f"number {backend_id}")


def ends_in_zeros(view: memoryview, count: int) -> bool:
    return view[-count:].tobytes() == bytes(count)


def describe(binary: Source, label: str, system_library: str) -> BinaryInfo:
    """Read a context binary's graphs and tensors, and which backend and chip it was compiled for.

    `system_library` is the path of QNN's System library, which does the reading. If it cannot, this
    raises `ModelError`, in which `label` names the model.
    """
    with binary.open() as view:
        try:
            return open_system(system_library).binary_info(view)
        except ModelError as error:
            raise ModelError(
                f"{label} starts like a context binary, but its {len(view):,} bytes are truncated "
                f"or damaged, or from an SDK too new for {system_library} to read "
                f"(QNN status {error.code}). {DOWNLOAD_AGAIN}",
                code=error.code,
            ) from None


def check_fits(info: BinaryInfo, label: str, target: Target) -> None:
    """Raise `ModelError` if the context binary that `info` describes cannot run on `target`.

    That is so if it is for another backend or a newer SDK, or if the emulator would have to load
    weights that its graphs share. It is also so if it is for a newer Hexagon version than a real
    device has. That last check is skipped on the emulator, and for a chip that aioqnn does not
    know. `label` names the model in the error.
    """
    if info.backend_id != target.backend_id:
        theirs, ours = backend_name(info.backend_id), target.backend.upper()
        raise ModelError(
            f"{label} was compiled for the {theirs.upper()} backend, and this is the {ours} "
            f'backend. Load it on Backend("{theirs}"), or compile the model for {ours}.'
        )
    built, running = _release(info.build_id), _release(target.build_id)
    if built and running and built > running:
        raise ModelError(
            f"{label} was compiled with QAIRT {info.build_id}, which is newer than the QAIRT "
            f"{target.build_id} of {target.library}. Upgrade Qualcomm's libraries "
            "(`pip install -U onnxruntime-qnn`), or compile the model with these."
        )
    if target.emulated:
        if target.loads and info.shares_weights:
            raise ModelError(
                f"{label} has weights that its graphs share, and Qualcomm's emulator cannot load "
                "those. Load it on an NPU, or compile the model without weight sharing."
            )
    # Many SoCs share a Hexagon version, so only the versions are compared. For an SoC that our
    # table lacks, QNN decides.
    elif known := architecture_of(target.soc or 0):
        needed = info.architecture or architecture_of(info.soc or 0)
        if needed and needed > (target.architecture or known):
            raise ModelError(
                f"{label} was compiled for {described(info.soc, needed)}, and this device is "
                f"{described(target.soc, target.architecture)}, which is older. Get or compile "
                f"the model for {target.soc_name}."
            )


def check_sha256(expected: object, actual: str, source: Source) -> None:
    """Raise `ModelError` unless the SHA-256 that the user `expected` is the file's `actual` one.

    `source` is that file, for the error. If `expected` is no SHA-256 at all, this raises
    `InputError`.
    """
    if not isinstance(expected, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", expected.strip()):
        raise InputError(f"sha256 must be 64 hexadecimal digits, and got {expected!r}.")
    if actual != expected.strip().lower():
        raise ModelError(
            f"{source.label} has SHA-256 {actual}, and {expected} was expected. It is damaged or "
            f"is another file. {DOWNLOAD_AGAIN}"
        )


def _release(build_id: str) -> tuple[int, ...]:
    """The major and minor version in a build id of Qualcomm's SDK, or () if it has none."""
    match = re.match(r"v?(\d{1,9})\.(\d{1,9})", build_id)
    return tuple(map(int, match.groups())) if match else ()
