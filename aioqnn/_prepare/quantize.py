"""Validates a float model and its calibration inputs, and has a child process quantize it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._formats.onnx.dims import checked_dims, with_dims
from .._formats.onnx.reader import reading
from .._model.arrays import Tensors
from .._model.model import Stages
from .._model.source import ModelSource, Source
from .._subprocess import run as child
from .._subprocess.limit import Later, in_turn
from .._subprocess.messages.record import checked_inputs
from .._subprocess.messages.scheme import Scheme
from .._tasks.workers import offload
from ..errors import InputError, ModelError
from .export import write_files
from .inspect import plain_info
from .load import examine
from .locate import model_in


async def float_model(given: ModelSource) -> Source:
    """Find the model in `given`, such as a path, and return its source, to be quantized.

    It raises `ModelError` unless the model is plain ONNX, and is not quantized already.
    """

    def work() -> Source:
        source = model_in(given, None, Stages())[0]
        remedy = "Give the float ONNX model that it was made from."
        if not examine(source, None).plain_onnx:
            raise ModelError(f"{source.label} is not plain ONNX. {remedy}")
        if how := plain_info(source).quantization:
            raise ModelError(f"{source.label} is quantized already ({how}). {remedy}")
        return source

    return await offload(work)


async def quantize_to(
    path: Path, source: Source, dims: object, calls: Sequence[Tensors], scheme: Scheme
) -> None:
    """Have a child quantize the float model `source`, and write it to `path` as one QDQ file.

    `dims` fixes its open dimensions. `calls` are the calibration inputs, a dict of arrays for each
    run, and `scheme` has the settings of the quantization, such as its bits. It raises `InputError`
    for an array that does not fit the model, or that holds NaN or plus infinity.
    """

    def work() -> None:
        with source.open() as view, reading(view, source.label) as model:
            sizes = checked_dims(source.label, model.inputs, dims)
            values = [with_dims(value, sizes) for value in model.inputs]
        inputs = checked_inputs(calls, source.label, values)
        for number, call in enumerate(inputs, 1):
            # Minus infinity is allowed, since attention masks hold it.
            for name in (name for name, array in call.items() if not np.all(array < np.inf)):
                raise InputError(
                    f'array {number} of input "{name}" holds NaN or infinity, which no scale '
                    "covers. Leave it out."
                )
        with child.scratch_folder() as scratch:
            arguments = source.on_disk(scratch), source.label, sizes, inputs, scheme, scratch
            function = "aioqnn._compiler.tasks:quantize"
            made = child.run(scratch, f"quantize {source.label}", function, *arguments)
            write_files({path: Source.of_file(made).chunks()})

    await in_turn(Later(object(), work))
