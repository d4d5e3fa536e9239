"""Applies binary sections, such as LoRA adapters, to a loaded graph. Everything here blocks."""

from .._model.source import Source
from .._qnn import sections
from .._qnn.system import BinaryInfo, open_system
from ..errors import ModelError, QnnError, UnsupportedError
from .engine import Engine
from .native_context import NativeContext, NativeGraph, Opener


def apply(engine: Engine, graph: NativeGraph, given: object) -> None:
    """Apply a binary section, such as a LoRA adapter, to a `graph` that is loaded on `engine`.

    A binary section is QNN's update to the weights of a loaded graph. `given` is its path or its
    bytes. It replaces any earlier section, and is applied again after an NPU restart. A section
    that is empty or does not suit the graph raises. This blocks.
    """
    context, section = graph.context, Source.of(given).held()
    library = context.driver.library
    if not section.size:
        raise ModelError(f"{section.label} is empty, so it is no binary section. Fetch it again.")
    _check_section(graph, section)

    def work() -> None:
        with section.open() as data:
            sections.apply(library, context.handle, graph.handle, data, graph.name)
        graph.reapply = work  # each section replaces the one before

    engine.run_blocking(work, context)


def _describe(context: NativeContext, source: Opener) -> BinaryInfo:
    system = open_system(context.driver.find_system_library())
    with source() as data:
        return system.binary_info(data)


def _check_section(graph: NativeGraph, section: Source) -> None:
    """Refuse a binary `section`, such as a LoRA adapter, that is not safe to apply to `graph`.

    It raises `UnsupportedError` if the section changes how an input or output is quantized, and
    `ModelError` if the graph's model has no tensors that can be updated. A section that QNN cannot
    describe passes.
    """
    context = graph.context
    try:
        described = _describe(context, section.open)
    except QnnError:
        return  # it has no description to check, and the backend refuses bad bytes by itself
    # A section may requantize inputs and outputs, and calls would go on with the old scales.
    ours = {tensor.name: tensor.quantization for tensor in (*graph.inputs, *graph.outputs)}
    for theirs in (one for one in described.graphs if one.name == graph.name):
        for tensor in (*theirs.inputs, *theirs.outputs):
            if ours.get(tensor.name, tensor.quantization) != tensor.quantization:
                raise UnsupportedError(
                    f'{section.label} changes the quantization of "{tensor.name}", and a graph\'s '
                    "inputs and outputs are fixed. Build the adapter with the base model's "
                    "encodings for them."
                )
    # The HTP backend crashes on this mistake.
    if context.source is None or not _describe(context, context.source).updatable:
        raise ModelError(
            f"{context.name} has no updatable tensors, so {section.label} is not a section of "
            "it. Load the base model that the adapter was built with, and apply the adapter."
        )
