"""Reading the inputs of many calls from files and folders, for check, compile and quantize.

These commands have no loaded graph, so the shapes of the inputs come from the model's file.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import aioqnn
from aioqnn._formats.onnx.dims import checked_dims, suggested
from aioqnn._formats.onnx.reader import Value
from aioqnn._model.arrays import Array
from aioqnn._prepare.given_dims import by_lengths
from aioqnn.cli.input_files import Arrays, InputFile, parse_argument, read_inputs
from aioqnn.cli.input_lists import read_input_list
from aioqnn.errors import InputError, ModelError
from aioqnn.tensor import TensorInfo

_ARRAY_SUFFIXES = (".npy", ".npz", ".raw", ".bin")


class InputSets(NamedTuple):
    calls: list[Arrays]
    files: list[Path]  # all that were read


async def inputs_of(
    model: Path, dims: Mapping[str, int | list[int]] | None, reference: Path | None = None
) -> dict[str, TensorInfo]:
    """Read the names, dtypes and shapes of a model's inputs from its file, without loading it.

    Of a model with several graphs, the first is read. An open dimension gets its size from `dims`,
    and is None if that gives it no single size. With `reference`, the float model that `model` was
    made from, the inputs are that model's, with the shapes of `model` where those can be read.
    Without one, `dims` that do not suit the model's open dimensions raise InputError.
    """
    inputs, dims = await _declared(reference or model), dims or {}
    if reference:
        with suppress(ModelError):  # a DLC does not tell
            for name, own in (await _declared(model)).items():
                if name in inputs and len(own.shape) == len(inputs[name].shape):
                    inputs[name] = replace(inputs[name], shape=own.shape)
    elif any(isinstance(size, str) for one in inputs.values() for size in one.shape):
        _check_dims(model, _values(inputs), {**suggested(_values(inputs)), **dims})

    def sized(shape: tuple[Any, ...]) -> tuple[int | None, ...]:
        sizes = (dims.get(size, size) for size in shape)
        return tuple(size if isinstance(size, int) else None for size in sizes)

    return {name: replace(one, shape=sized(one.shape)) for name, one in inputs.items()}


async def _declared(path: Path) -> dict[str, TensorInfo]:
    """The inputs that the model at `path` declares, with each open dimension as its name."""
    return dict(next(iter((await aioqnn.inspect(path)).graphs.values())).inputs)


def _values(inputs: Mapping[str, TensorInfo]) -> list[Value]:
    return [Value(one.name, one.dtype, one.shape) for one in inputs.values()]


def _check_dims(model: Path, values: Sequence[Value], dims: Mapping[str, int | list[int]]) -> None:
    lists = {name: sizes for name, sizes in dims.items() if isinstance(sizes, list)}
    checked_dims(str(model), values, {**dims, **{n: s[0] for n, s in lists.items()}}, lists)


async def check_all_sized(model: Path, dims: Mapping[str, int | list[int]] | None) -> None:
    """Raise InputError unless `dims` gives a size to every open dimension of the model's inputs.

    This is for a command that was given no input files to take the sizes from.
    """
    try:
        _check_dims(model, _values(await _declared(model)), dims or {})
    except InputError as error:
        raise InputError(f"{error} Or give inputs, to take the sizes from.") from None


async def batches_of_one(model: Path) -> dict[str, int]:
    """Return ``{name: 1}`` for the open batch dimension of `model`, or {} if it has none.

    The result is for ``dims``, to compile the model for one row at a time. A dimension counts as
    the batch if its name or position suggests so, it is the first axis of every input and no other
    axis, and every input has at least two axes.
    """
    values = _values(await _declared(model))
    shapes = [value.shape or () for value in values]
    return {
        name: 1
        for name, size in suggested(values).items()
        if size == 1
        and all(one[:1] == (name,) and len(one) > 1 and name not in one[1:] for one in shapes)
    }


async def one_size_of(
    model: Path, dims: Mapping[str, Any], calls: Sequence[Arrays]
) -> dict[str, Any]:
    """Return `dims`, extended with a size for each of the model's other open dimensions.

    Those sizes come from the input arrays in `calls`. Raises InputError if the calls differ in one,
    because a quantized model has a single size.
    """
    values = _values(await _declared(model))
    (lengths, _), *others = by_lengths(str(model), values, dims, calls)
    if others:
        name = next(name for name, length in lengths.items() if others[0][0][name] != length)
        raise InputError(
            f'a quantized model has one size, and the inputs have "{name}" {lengths[name]} and '
            f"{others[0][0][name]}. Pad or resize them to the size that it is to have."
        )
    return {**dims, **lengths}


def read_sets(
    inputs: Mapping[str, TensorInfo], arguments: Sequence[str], input_list: Path | None
) -> InputSets:
    """Read the inputs of many calls, and return each call's arrays and the files that were read.

    The files are named either by `arguments`, each a file or a folder as ``[NAME=]PATH``, or by
    `input_list`, a text file for Qualcomm's qnn-net-run with a line for each call. Giving both
    raises InputError, and giving neither returns no calls.

    `inputs` describes the model's inputs. One array may hold many calls along its first axis. The
    first array of each input makes the first call, and so on, and unequal numbers raise InputError.
    """
    if arguments and input_list:
        raise InputError("give input files or --input-list, not both.")
    if input_list:
        files = [one for line in read_input_list(input_list, inputs).calls for one in line.sources]
    else:
        files = [one for each in arguments for one in _files(parse_argument(inputs, each))]
    arrays: dict[str, list[Array]] = {name: [] for name in inputs}
    for file in files:
        for name, array in read_inputs(inputs, [file]).items():
            arrays[name] += _one_for_each_call(array, inputs[name], file.path)
    if len({len(each) for each in arrays.values()}) > 1:
        counts = ", ".join(f'{len(each)} for "{name}"' for name, each in arrays.items())
        raise InputError(f"each input needs as many arrays as the others, and there are {counts}.")
    calls = [dict(zip(arrays, call, strict=True)) for call in zip(*arrays.values(), strict=True)]
    return InputSets(calls, [*(file.path for file in files), *filter(None, [input_list])])


def _files(given: InputFile) -> Iterator[InputFile]:
    if not given.path.is_dir():
        yield given
        return
    found = sorted(
        path
        for path in given.path.iterdir()
        if path.suffix.lower() in _ARRAY_SUFFIXES and not path.name.startswith(".")
    )
    if not found:
        raise InputError(
            f"{given.path} holds no .npy, .npz, .raw or .bin files. Prepare each input as the "
            "model takes it, and write it there with numpy.save."
        )
    yield from (given._replace(path=path) for path in found)


def _one_for_each_call(array: Array, info: TensorInfo, path: Path) -> list[Array]:
    """Split `array`, read from `path`, into one array for each call, shaped as the input `info`.

    It may be one such array, or a stack of them. If the input's first axis has a fixed length, it
    may also hold the rows of several whole batches, and if that length is 1, it may be one row
    without that axis. Any other shape raises InputError.
    """

    def fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
        return len(shape) == len(wanted) and all(
            one in (size, None) for size, one in zip(shape, wanted, strict=True)
        )

    if fits(array.shape, info.shape):
        return [array]
    if array.size and fits(array.shape[1:], info.shape):
        return list(array)
    if rows := info.shape and info.shape[0]:
        if rows == 1 and fits(array.shape, info.shape[1:]):
            return [array[None]]
        if array.size and array.ndim and fits(array.shape[1:], info.shape[1:]):
            if len(array) % rows:
                raise InputError(
                    f'input "{info.name}" takes batches of {rows}, and {path} has {len(array)} '
                    f"rows. Give a multiple of {rows}."
                )
            return [array[start : start + rows] for start in range(0, len(array), rows)]
    raise InputError(
        f'input "{info.name}" needs shape {info.shape}, or several of those along the first axis, '
        f"and {path} has {array.shape}. Transpose, resize or pad the array."
    )
