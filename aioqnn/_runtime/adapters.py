"""Applying binary sections, such as LoRA adapters. Everything here blocks."""

from .._qnn import sections
from .._qnn.system import BinaryInfo, open_system
from ..errors import ModelError, QnnError, UnsupportedError
from ..formats._model.source import Source
from .native_context import NativeContext, NativeGraph, Opener


def apply(program: NativeGraph, given: object) -> None:
    resident, section = program.resident, Source.of(given).held()
    library = resident.engine.driver.library
    if not section.size:
        raise ModelError(f"{section.label} is empty, so it is no binary section. Fetch it again.")
    _check_section(program, section)

    def work() -> None:
        with section.open() as data:
            sections.apply(library, resident.handle, program.handle, data, program.name)
        program.reapply = work  # each section replaces the one before

    resident.engine.run_blocking(work, resident)


def _describe(resident: NativeContext, source: Opener) -> BinaryInfo:
    system = open_system(resident.engine.driver.find_system_library())
    with source() as data:
        return system.binary_info(data)


def _check_section(program: NativeGraph, section: Source) -> None:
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
