"""Reading a graph's inputs from ``.npy``, ``.npz`` and raw files, told apart by content."""

import dataclasses
import io
import math
import os
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from aioqnn._formats import zips
from aioqnn._model.arrays import Array
from aioqnn._model.samples import sample_inputs
from aioqnn._model.source import spellings
from aioqnn._words import did_you_mean, quoted
from aioqnn.cli.output_files import npz_keys
from aioqnn.errors import InputError
from aioqnn.tensor import TensorInfo

Arrays = dict[str, Array]

MAX_ARRAY_BYTES = 2**32  # QNN counts a tensor's bytes in 32 bits
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_MADE_BY_MACOS = re.compile(r"(^|/)(__MACOSX/|\._)")
_NOT_ARRAYS = {
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"): (
        "It is an image or a sound: decode it, and write the array with numpy.save."
    ),
    (b"version https://git-lfs",): "It is a Git LFS pointer: run `git lfs pull`.",
}


class InputFile(NamedTuple):
    """The `path` of a file of input data, and the `name` of the model's input that it is for.

    `name` is None if the user gave only a path.
    """

    name: str | None
    path: Path


def given_or_sample(
    inputs: Mapping[str, TensorInfo],
    arguments: Sequence[str] | None,
    as_given: Mapping[str, TensorInfo] | None = None,
) -> Arrays:
    """Read one call's inputs from the files in `arguments`, or make samples if there are none.

    Each argument is ``PATH`` or ``NAME=PATH``. `inputs` describes the graph's inputs, and gives the
    samples their shapes. `as_given`, if passed, is used in its place to read the files. It
    describes the same inputs with None for each axis that the graph pads, so that a file may be
    shorter there.
    """
    if not arguments:
        return sample_inputs(inputs)
    return read_inputs(as_given or inputs, [parse_argument(inputs, each) for each in arguments])


def parse_argument(inputs: Mapping[str, TensorInfo], argument: str) -> InputFile:
    """Split an `argument` ``PATH``, ``NAME=PATH`` or ``NAME:=PATH`` into a name and a path.

    The name is None for a bare path. Names and paths may both hold ``=``, so the names of the
    model's `inputs` decide where to split. A name that is not among them raises InputError, unless
    the whole argument is a path that exists.
    """
    for name in sorted(inputs, key=len, reverse=True):
        for prefix in (f"{name}=", f"{name}:="):
            if argument.startswith(prefix):
                return InputFile(name, Path(os.path.expanduser(argument.removeprefix(prefix))))
    if "=" in argument and not os.path.exists(argument):
        raise unknown_input(inputs, argument.partition("=")[0].removesuffix(":"))
    return InputFile(None, Path(argument))


def unknown_input(inputs: Mapping[str, TensorInfo], name: str) -> InputError:
    hint = did_you_mean(name, inputs, f"Its inputs are {quoted(inputs)}.")
    return InputError(f'the model has no input "{name[:200]}".{hint}')


def read_inputs(
    inputs: Mapping[str, TensorInfo], sources: Iterable[InputFile], *, raw: bool = False
) -> Arrays:
    """Read the files in `sources` as the arrays of one call, for a model with these `inputs`.

    Returns the arrays by input name. A file is a .npy, a .npz or bare values with no header. Those
    normally are float32 or the input's own dtype. With `raw`, they are the type that the device
    stores, such as quantized integers. A file that cannot be used raises InputError.
    """
    arrays: Arrays = {}
    for source in sources:
        for name, array in _read(inputs, source, raw).items():
            if name in arrays:
                raise InputError(
                    f'input "{name}" is given twice, the second time by {source.path}.'
                )
            arrays[name] = array
    return arrays


def _read(inputs: Mapping[str, TensorInfo], source: InputFile, raw: bool) -> Arrays:
    path = source.path
    with path.open("rb") as opened:
        file: IO[bytes] = opened if opened.seekable() else io.BytesIO(opened.read(MAX_ARRAY_BYTES))
        start, size = file.read(32), file.seek(0, os.SEEK_END)
        file.seek(0)
        if start.startswith(_ZIP_MAGICS):
            return _read_npz(inputs, source, file)
        name = _only_input(inputs, source)
        if start.startswith(npy.MAGIC_PREFIX):
            return {name: _read_array(file, str(path))}
        hint = next((text for magics, text in _NOT_ARRAYS.items() if start.startswith(magics)), "")
        if size == 0 or path.suffix.lower() in (".npy", ".npz"):
            problem = "is not a NumPy file" if size else "is empty"
            raise InputError(f"{path} {problem}. {hint or 'Write it again with numpy.save.'}")
        if path.suffix.lower() == ".txt":
            hint = "If it is a list of files, give it to `aioqnn run` with --input-list."
        return {name: _read_raw(file, size, path, inputs[name], raw, hint)}


def _only_input(inputs: Mapping[str, TensorInfo], source: InputFile) -> str:
    """The name of the input that the file `source` is for: the one given, or the model's only one.

    Raises InputError if no name was given and the model has several `inputs`.
    """
    if source.name is not None:
        return source.name
    if len(inputs) != 1:
        raise InputError(
            f"the model's inputs are {quoted(inputs)}, so say which one {source.path} is for: "
            f"NAME={source.path}"
        )
    return next(iter(inputs))


def _read_npz(inputs: Mapping[str, TensorInfo], source: InputFile, file: IO[bytes]) -> Arrays:
    try:
        with zipfile.ZipFile(file) as archive:
            members = _arrays_in(archive, inputs)
            arrays = {}
            for name, key in _choose_members(inputs, source, list(members)).items():
                label = f'"{key}" in {source.path}'
                if members[key].file_size > MAX_ARRAY_BYTES:
                    raise InputError(f"{label} unpacks to over 4 GiB, which no input can hold.")
                with archive.open(members[key]) as member:
                    arrays[name] = _read_array(member, label)
            return arrays
    except InputError:
        raise
    except Exception as error:  # zipfile and its decompressors share no base class
        raise InputError(f"{source.path} is damaged ({error}). Write or fetch it again.") from error


def _arrays_in(archive: zipfile.ZipFile, inputs: Collection[str]) -> dict[str, zipfile.ZipInfo]:
    """Map the key of each array in a ``.npz`` archive to its ZIP member.

    A key that is only another spelling of a name in `inputs`, such as its form as a safe file name,
    is replaced by that name.
    """
    members = {
        name.removesuffix(".npy"): member
        for member in archive.infolist()
        if (name := zips.name_of(member)).endswith(".npy") and not _MADE_BY_MACOS.search(name)
    }
    for name, key in npz_keys(inputs).items():
        for other in (key, *spellings(name)):
            if name not in members and other in members and other not in inputs:
                members[name] = members.pop(other)
    return members


def _choose_members(
    inputs: Mapping[str, TensorInfo], source: InputFile, keys: list[str]
) -> dict[str, str]:
    """Map each model input that the ``.npz`` file `source` supplies to the key of its array.

    `keys` lists the file's arrays, and `inputs` describes the model's inputs. If `source` names an
    input, only that one is supplied: by the array of its name, or else by a lone array that is not
    named after another input. Otherwise every key must name an input, except that a lone "arr_0"
    serves a model of one input. Anything else raises InputError.
    """
    if not keys:
        raise InputError(f"{source.path} is a ZIP file without arrays. Write it with numpy.savez.")
    if source.name in keys:
        return {source.name: source.name}
    if len(keys) == 1 and keys[0] not in inputs and (source.name or keys == ["arr_0"]):
        return {_only_input(inputs, source): keys[0]}
    if source.name is not None:
        raise InputError(f'{source.path} has no array "{source.name}", only {quoted(keys)}.')
    for key in keys:
        if key not in inputs:
            raise InputError(f"{source.path}: {unknown_input(inputs, key)}")
    return {key: key for key in keys}


def _read_array(file: IO[bytes], label: str) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"):  # from evaluating the header's text
            array: Array = npy.read_array(file, allow_pickle=False)
    except Exception as error:  # the header is Python text, and fails in as many ways
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"{label} is damaged, cut short or not an array of numbers ({cause}). "
            "Write a numeric array with numpy.save."
        ) from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{label} holds {array.dtype}, not numbers. Save a numeric array.")
    return array


def _read_raw(
    file: IO[bytes], size: int, path: Path, info: TensorInfo, raw: bool, hint: str
) -> Array:
    """Read `file`, which has `size` bytes and no header, as an array for the input `info`.

    Its size decides whether it holds float32, which is the default of Qualcomm's qnn-net-run tool,
    or the input's own dtype. For 32-bit integers, which have the same size, its values decide.
    Float32 for an integer input is converted, and must be whole numbers. With `raw`, the file holds
    the type that the device stores, such as quantized integers.

    If the size fits none, this raises an InputError that names `path` and ends with the advice in
    `hint`, unless the size suggests better advice.
    """
    if None in info.shape:
        info = _sized_by_file(size, path, info, raw)
    count = math.prod(info.shape)
    choices = [info.storage_dtype] if raw else [np.dtype(np.float32), info.dtype]
    dtype = next((each for each in choices if each.itemsize * count == size), None)
    if dtype is None:
        if size == count * info.storage_dtype.itemsize:
            hint = f"If it holds the stored type, {info.storage_dtype}, add --raw."
        elif raw and size == count * 4:
            hint = "If it holds float32, leave out --raw."
        elif size == count * 8:
            hint = "If it holds 64-bit numbers, write it with array.astype('float32').tofile(...)."
        raise InputError(
            f'{path} has {size} bytes, and input "{info.name}" of shape {info.shape} needs '
            f"{count * choices[0].itemsize} as {choices[0]}. {hint}".rstrip()
        )
    values = np.frombuffer(file.read(size), dtype).reshape(info.shape)
    if raw or dtype.kind != "f" or info.dtype.kind == "f":
        return values
    return _integers(values, info, path)


def _sized_by_file(size: int, path: Path, info: TensorInfo, raw: bool) -> TensorInfo:
    """Return the input `info` with its one open axis sized to fit a headerless file.

    The file at `path` has `size` bytes. With `raw`, it holds the type that the device stores.
    Raises InputError if several axes are open, or if no length fits the size. Without `raw` it also
    raises unless the input's dtype has 4 bytes, since the file could hold either that dtype or
    float32.
    """
    itemsize = info.storage_dtype.itemsize if raw else info.dtype.itemsize
    length, rest = divmod(size, itemsize * math.prod(filter(None, info.shape)))
    if info.shape.count(None) > 1 or rest or not (raw or itemsize == 4):
        raise InputError(
            f'input "{info.name}" has several sizes, and the {size} bytes of {path} do not tell '
            "its shape. Give a .npy file."
        )
    return dataclasses.replace(info, shape=tuple(one or length for one in info.shape))


def _integers(values: Array, info: TensorInfo, path: Path) -> Array:
    """Turn `values`, read as float32 from the file at `path`, into integers for the input `info`.

    Whole numbers that fit the input's dtype are converted to it. Failing that, an input of 32 bits
    or more gets the same bytes as int32, if all are then smaller than 2**23 in magnitude. Anything
    else raises InputError.
    """
    with np.errstate(invalid="ignore"):
        whole = values.astype(info.dtype)
        if np.array_equal(whole, values):
            return whole
    # Small 32-bit integers read as float32 are denormal or NaN, so the two cannot be confused.
    codes = values.view(np.int32)
    if info.dtype.itemsize >= 4 and np.all((codes > -(2**23)) & (codes < 2**23)):
        return codes
    raise InputError(
        f'{path} holds float32 values that input "{info.name}", of {info.dtype}, cannot take. '
        f"If it holds {info.storage_dtype}, add --raw."
    )
