"""Parsing the untrusted body of an inference request into its arrays and options."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._model.arrays import Array
from ..._runtime.choices import Priority
from ..._words import quoted
from ...tensor import TensorInfo
from ..fields import decoded, field
from ..limits import VALUES_AT_ONCE
from ..refusal import Refusal
from .protocol import PRIORITIES, datatype_of

#: The longest string of a request that is repeated in its answer.
_MOST_CHARACTERS = 1024
_VALUE_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}


class Parsed(NamedTuple):
    """An inference request: its `inputs` as arrays by name, the outputs it wants, and its options.

    `outputs` maps the name of each wanted output to whether it is wanted as binary, rather than as
    JSON. `id` is the client's label for the request, which the response repeats. `priority` and
    `timeout`, in seconds, are for the model's call. Each of those three is None if it was not
    given.
    """

    inputs: dict[str, Array]
    outputs: dict[str, bool]
    id: str | None = None
    priority: Priority | None = None
    timeout: float | None = None


def parse(
    body: memoryview,
    json_length: int | None,
    inputs: Mapping[str, TensorInfo],
    outputs: Collection[str],
) -> Parsed:
    """Parse the body of an inference request, for a model with these `inputs` and `outputs`.

    The first `json_length` bytes are JSON, and the rest are binary tensors. None means that it is
    all JSON, and 0 that it is the raw bytes of the model's only input. Binary inputs come back as
    views of `body`, except that booleans are copied. A malformed request raises `Refusal`. Whether
    an input is missing, and whether the shapes suit the model, is left for the graph to check.
    """
    if json_length == 0:
        return Parsed(_only_input(body, inputs), dict.fromkeys(outputs, True))
    if json_length is None:
        json_length = len(body)
    if json_length > len(body):
        raise Refusal(
            f"Inference-Header-Content-Length is {json_length}, and the whole body has "
            f"{len(body)} bytes. Give the length of the JSON alone."
        )
    request = decoded(
        bytes(body[:json_length]),
        if_too_large="Send each tensor's data as one flat list, or as binary.",
        if_invalid="With binary tensors, give its length in Inference-Header-Content-Length.",
    )
    parameters = field(request, "parameters", dict, {})
    level, microseconds = _count(parameters, "priority"), _count(parameters, "timeout")
    if len(field(request, "id", str, "")) > _MOST_CHARACTERS:
        raise Refusal(f'"id" must have at most {_MOST_CHARACTERS} characters.')
    return Parsed(
        _arrays(field(request, "inputs", list, []), body[json_length:], inputs),
        _wanted(request, outputs, field(parameters, "binary_data_output", bool, False)),
        field(request, "id", str, None),
        PRIORITIES[min(level, len(PRIORITIES)) - 1] if level else None,
        microseconds / 1e6 if microseconds else None,
    )


def _count(parameters: object, key: str) -> int:
    """The whole number under `key` in the JSON object `parameters`, or 0 if it is missing.

    The request is refused if the number is negative, or does not fit in 64 bits.
    """
    value: int = field(parameters, key, int, 0)
    if not 0 <= value < 2**64:
        raise Refusal(f'"{key}" must be 0 or more, and fit in 64 bits.')
    return value


def _named(entry: object, kind: str, known: Collection[str]) -> tuple[str, dict[str, Any]]:
    """Return the "name" and "parameters" of one entry in a request's inputs or outputs.

    The request is refused if the name is not among the model's `known` names, or if the parameters
    ask for an extension that the server lacks. `kind` is "input" or "output", for the message.
    """
    name, parameters = field(entry, "name", str, ""), field(entry, "parameters", dict, {})
    if name not in known:
        name = name[:_MOST_CHARACTERS]
        raise Refusal(f"the model has no {kind} {quoted([name])}. It has {quoted(known)}.")
    for extension in ("classification", "shared_memory_region"):
        if parameters.get(extension):
            raise Refusal(f'this server does not offer "{extension}". Leave it out.')
    return name, parameters


def _wanted(request: object, outputs: Collection[str], binary: bool) -> dict[str, bool]:
    """Map each output that the request asks for to whether it wants that output as binary.

    A request that names none gets all the model's `outputs`. `binary` is the default form.
    """
    asked = (_named(entry, "output", outputs) for entry in field(request, "outputs", list, []))
    wanted = {name: field(parameters, "binary_data", bool, binary) for name, parameters in asked}
    return wanted or dict.fromkeys(outputs, binary)


def _arrays(
    entries: list[Any], binary: memoryview, inputs: Mapping[str, TensorInfo]
) -> dict[str, Array]:
    """Build the input arrays, by name, from the `entries` of a request's "inputs" list.

    `binary` holds the bytes that follow the JSON, and `inputs` describes the model's inputs. The
    request is refused if an entry is malformed, repeated or of the wrong datatype, or if the
    entries do not use up `binary` exactly. Inputs that have no entry are left out, without an
    error.
    """
    arrays: dict[str, Array] = {}
    for entry in entries:
        name, parameters = _named(entry, "input", inputs)
        info, shape = inputs[name], field(entry, "shape", list, None)
        if name in arrays:
            raise Refusal(f'input "{name}" is given twice.')
        if entry.get("datatype") != datatype_of(info.dtype):
            raise Refusal(f'input "{name}" needs the datatype {datatype_of(info.dtype)}.')
        if not _is_shape(shape):
            raise Refusal(f'input "{name}" needs a "shape", such as {shape_of(info)}.')
        if ("data" in entry) == ("binary_data_size" in parameters):
            raise Refusal(f'input "{name}" needs one of "data" and "binary_data_size".')
        if "data" in entry:
            arrays[name] = _from_json(field(entry, "data", list, []), shape, info)
        else:
            size = _count(parameters, "binary_data_size")
            if size > len(binary):
                raise Refusal(f'the body ends {size - len(binary)} bytes short of input "{name}".')
            arrays[name], binary = _from_bytes(binary[:size], shape, info), binary[size:]
    if len(binary):
        raise Refusal(f'the body ends with {len(binary)} bytes that no "binary_data_size" counts.')
    return arrays


def shape_of(info: TensorInfo) -> list[int]:
    """A tensor's shape for the Open Inference Protocol, with -1 for an axis that varies."""
    return [-1 if size is None else size for size in info.shape]


def _is_shape(shape: list[Any] | None) -> bool:
    return (
        shape is not None
        and len(shape) <= 16
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(size or 1 for size in shape) < 2**48  # NumPy refuses even an empty array
    )


def _only_input(body: memoryview, inputs: Mapping[str, TensorInfo]) -> dict[str, Array]:
    """Read a `body` with no JSON as the raw bytes of the model's only input.

    Returns that array under its name. `inputs` describes the model's inputs, and the length of an
    open dimension is worked out from the length of the body. The request is refused if the model
    has several inputs or open dimensions, or if the length does not fit.
    """
    infos = list(inputs.values())
    if len(infos) != 1 or infos[0].shape.count(None) > 1:
        raise Refusal(
            "a body with no JSON suits only a model of one input, with at most one axis that "
            "varies. Put JSON that describes the inputs before their bytes."
        )
    (info,) = infos
    step = info.dtype.itemsize * math.prod(size or 1 for size in info.shape)
    shape = [len(body) // step if size is None else size for size in info.shape]
    return {info.name: _from_bytes(body, shape, info)}


def _from_bytes(data: memoryview, shape: list[int], info: TensorInfo) -> Array:
    size = math.prod(shape) * info.dtype.itemsize
    if len(data) != size:
        raise Refusal(
            f'input "{info.name}" has {len(data)} bytes, and {datatype_of(info.dtype)} '
            f"of shape {shape} takes {size}."
        )
    if info.dtype.kind == "b":  # NumPy would pass on bytes other than 0 and 1 as they are
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(data, info.dtype).reshape(shape)


def _from_json(values: list[Any], shape: list[int], info: TensorInfo) -> Array:
    where, datatype = f'the data of input "{info.name}"', datatype_of(info.dtype)
    for depth in range(1, len(shape)):
        if not (values and type(values[0]) is list):
            break
        rows, width = values, len(values[0])
        if len(rows) != math.prod(shape[:depth]) or not all(
            type(row) is list and len(row) == width for row in rows
        ):
            raise Refusal(f"{where} is not nested as its shape {shape} is.")
        values = list(itertools.chain.from_iterable(rows))
    if len(values) != math.prod(shape):
        raise Refusal(f"{where} has {len(values)} values, and its shape is {shape}.")
    array = np.empty(len(values), info.dtype)
    for start in range(0, len(values), VALUES_AT_ONCE):
        some = values[start : start + VALUES_AT_ONCE]
        if not set(map(type, some)) <= _VALUE_TYPES[info.dtype.kind]:
            raise Refusal(f"{where} holds something that is no {datatype} value.")
        try:
            with np.errstate(over="raise"):
                if info.dtype.kind in "iu":  # NumPy 1 would wrap them round
                    limits = np.iinfo(info.dtype)
                    if min(some) < limits.min or max(some) > limits.max:
                        raise OverflowError
                array[start : start + len(some)] = some
        except ArithmeticError:
            raise Refusal(f"{where} holds a value beyond the range of {datatype}.") from None
    return array.reshape(shape)
