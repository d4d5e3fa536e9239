"""Validates and applies the user's ``dims=``, the sizes for an ONNX model's open dimensions."""

import json
import operator
import re
import reprlib
from collections.abc import Mapping, Sequence

from ..._words import did_you_mean, listed, quoted
from ...errors import InputError, ModelError
from .reader import Value

# Patterns for the names of dimensions, each with a typical size.
_USUAL = (
    ("batch|^[nb]$", 1),
    ("height|width|^[hw]$", 224),
    ("channel|^c$", 3),
    ("sample", 16000),
    ("seq|len|token|phoneme|frame|time", 128),
)


def dimension_names(value: Value) -> list[str | None]:
    """List the name that the user's ``dims=`` uses for each axis of the tensor `value`.

    An axis of fixed length has None. An open axis that has no name in the file is called after the
    tensor and its index, like ``x[0]``.
    """
    return [
        None if isinstance(size, int) else size or f"{value.name}[{axis}]"
        for axis, size in enumerate(value.shape or ())
    ]


def checked_dims(
    label: str,
    inputs: Sequence[Value],
    given: object,
    lists: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, int]:
    """Validate `given`, the user's ``dims=``, and return it as a dict sorted by name.

    It must have one length for each open dimension of the model's `inputs`, and nothing else. If
    not, this raises `InputError`, in which `label` names the model. An input whose rank the file
    does not give raises `ModelError`.

    `lists` has any lists of lengths that the user gave, by dimension. They are used only in the
    error, whose example of a valid ``dims=`` repeats them.
    """
    if shapeless := [value.name for value in inputs if value.shape is None and value.dtype]:
        raise ModelError(
            f"{label} does not say how many dimensions its inputs {quoted(shapeless)} have. "
            "Export it with a shape for every input."
        )
    if not isinstance(given, Mapping | None):
        raise InputError(f'dims maps names to sizes, like {{"batch_size": 1}}, and got {given!r}.')
    dims = {name: checked_size(name, size) for name, size in (given or {}).items()}
    needed = {name: value for value in inputs for name in dimension_names(value) if name}
    if dims.keys() == needed.keys():
        return dict(sorted(dims.items()))
    sizes = {
        key: (lists or {}).get(key) or dims.get(key, one) for key, one in suggested(inputs).items()
    }
    shown = (f'"{key}": {json.dumps(size)}' for key, size in list(sizes.items())[:20])
    example = f"as in dims={{{', '.join(shown)}}}"
    for name in dims.keys() - needed.keys():
        if not needed:
            raise InputError(f'dims names "{name}", and {label} has fixed shapes: leave dims out.')
        raise InputError(
            f'dims names "{name}", and {label} has {quoted(list(needed))}.'
            f"{did_you_mean(name, needed)} Give a size to each of those alone, {example}."
        )
    missing = [name for name in needed if name not in dims]
    where = listed([f'"{name}" (of input "{needed[name].name}")' for name in missing])
    raise InputError(
        f"{label} leaves the size of {where} open, and QNN needs fixed shapes. "
        f"Give each a size, or a list of sizes to pad to, {example}."
    )


def suggested(inputs: Sequence[Value]) -> dict[str, int]:
    """Guess a typical length for each open dimension of a model's `inputs`, and give them by name.

    The guess comes from the dimension's name, such as 1 for "batch" or 224 for "height", or else
    from which axis it is.
    """
    sizes: dict[str, int] = {}
    for value in inputs:
        names = dimension_names(value)
        for axis, name in enumerate(names):
            if name and name not in sizes:
                word = name.lower() if value.shape and value.shape[axis] else ""
                by_name = (size for pattern, size in _USUAL if re.search(pattern, word))
                sizes[name] = next(by_name, _by_place(value, axis))
    for name in sizes:  # exporters write sums, as in "past_sequence_length + sequence_length"
        terms = [term.strip() for term in name.split("+")]
        if len(terms) > 1 and all(term in sizes or term.isdecimal() for term in terms):
            sizes[name] = sum(sizes[term] if term in sizes else int(term) for term in terms)
    return sizes


def _by_place(value: Value, axis: int) -> int:
    """Guess a typical length for the open axis number `axis` of the input `value`.

    The first axis is taken for a batch, and gets 1. An input of four axes is taken for images, and
    gets 3 for the channels and 224 for the sides. Any other axis gets 128.
    """
    shape = value.shape or ()
    if len(shape) == 4 and axis:  # an image
        channels = 3 if shape[3] in (1, 3, 4) else 1
        return 3 if axis == channels else 224
    return 128 if axis else 1


def check_not_empty(label: str, inputs: Sequence[Value]) -> None:
    """Raise `ModelError` if an input has a dimension of size 0. `label` names the model in it."""
    if empty := [value.name for value in inputs if 0 in (value.shape or ())]:
        raise ModelError(
            f"{label} has inputs with a dimension of size 0, which QNN cannot compile: "
            f"{quoted(empty)}. Export it without them, or with a name for that dimension, "
            'or pass fallback="cpu".'
        )


def with_dims(value: Value, dims: Mapping[str, int]) -> Value:
    """Copy the tensor description `value`, with each open dimension set to its length in `dims`.

    A dimension that `dims` does not name stays open.
    """
    if value.shape is None:
        return value
    names = zip(dimension_names(value), value.shape, strict=True)
    return value._replace(shape=tuple(dims.get(name or "", size) for name, size in names))


def checked_size(name: object, size: object) -> int:
    """Return the `size` that the user gave for dimension `name` as an int.

    It raises `InputError` unless that is a positive integer that fits 31 bits.
    """
    try:
        number = operator.index(size)  # type: ignore[arg-type]
    except TypeError:
        number = 0
    if isinstance(size, bool) or not 0 < number < 2**31:
        got = reprlib.repr(size)  # a list may be very long
        raise InputError(f'dims["{name}"] must be a positive integer, and got {got}.')
    return number
