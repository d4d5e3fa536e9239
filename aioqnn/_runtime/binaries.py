"""A context's binary: taking it out, and applying sections to it. Everything here blocks."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._atomic import replacing
from .._qnn import discovery, handles, sections
from .._qnn.system import BinaryInfo, open_system
from ..errors import InputError, ModelError, QnnError, UnsupportedError
from ..formats._source import Source
from .resident import Program, Resident
from .resident import Source as Opener

_PIECE = 1 << 20


@contextmanager
def _binary(resident: Resident) -> Iterator[bytes | memoryview]:
    if (source := resident.source) is not None:  # QNN will not serialise what it has loaded
        with source() as binary:
            yield binary
        return
    engine = resident.engine
    yield engine.run_blocking(
        lambda: handles.context_binary(engine.driver.library, resident.handle), resident
    )


def to_bytes(resident: Resident) -> bytes:
    with _binary(resident) as binary:
        whole = io.BytesIO()  # in pieces, or the copy would hold the GIL from start to end
        for start in range(0, len(binary), _PIECE):
            whole.write(binary[start : start + _PIECE])
        return whole.getvalue()


def save(resident: Resident, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"save takes a path, not {type(path).__name__}. See also to_bytes().")
    with _binary(resident) as binary:
        try:
            # Through a link, it is the file that is replaced and not the link.
            with replacing(Path(os.path.realpath(os.path.expanduser(path)))) as file:
                file.write(binary)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{resident.name} cannot be saved as {os.fspath(path)}: "
                f"{getattr(error, 'strerror', None) or error}. Check that the folder exists, can "
                "be written to and has room."
            ) from None


def apply_section(program: Program, given: object) -> None:
    resident, section = program.resident, Source.of(given)
    library = resident.engine.driver.library
    if not section.size:
        raise ModelError(f"{section.label} is empty, so it is no binary section. Fetch it again.")
    _check_section(program, section)

    def apply() -> None:
        with section.open() as data:
            sections.apply(library, resident.handle, program.handle, data, program.name)
        program.reapply = apply  # each section replaces the one before

    resident.engine.run_blocking(apply, resident)


def _describe(resident: Resident, source: Opener) -> BinaryInfo:
    system = open_system(discovery.find_system_library(resident.engine.driver.library.path))
    with source() as data:
        return system.binary_info(data)


def _check_section(program: Program, section: Source) -> None:
    resident = program.resident
    try:
        described = _describe(resident, section.open)
    except QnnError:
        return  # it describes nothing, and the backend refuses such bytes by itself
    # A section may requantize inputs and outputs, and calls would go on with the old scales.
    ours = {tensor.name: tensor.quantization for tensor in (*program.inputs, *program.outputs)}
    for graph in (graph for graph in described.graphs if graph.name == program.name):
        for tensor in (*graph.inputs, *graph.outputs):
            if ours.get(tensor.name, tensor.quantization) != tensor.quantization:
                raise UnsupportedError(
                    f'{section.label} changes the quantization of "{tensor.name}", and a graph\'s '
                    "inputs and outputs are fixed. Build the adapter with the base model's "
                    "encodings for them."
                )
    # The HTP backend crashes on this mistake.
    if resident.source is None or not _describe(resident, resident.source).updatable:
        raise ModelError(
            f"{resident.name} has no updatable tensors, so {section.label} is not a section of "
            "it. Load the base model that the adapter was built with, and apply the adapter."
        )
