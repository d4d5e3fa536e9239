"""Fixing the dimensions that an ONNX model leaves open."""

import operator
from collections.abc import Mapping, Sequence

from ..._words import did_you_mean, listed, quoted
from ...errors import InputError, ModelError
from .reader import Value


def dimension_names(value: Value) -> list[str | None]:
    """The key in ``dims`` for each open dimension. One with no name is called like ``x[0]``."""
    return [
        None if isinstance(size, int) else size or f"{value.name}[{axis}]"
        for axis, size in enumerate(value.shape or ())
    ]


def checked_dims(label: str, inputs: Sequence[Value], given: object) -> dict[str, int]:
    """A size for each open dimension of the inputs, and for nothing else."""
    if shapeless := [value.name for value in inputs if value.shape is None and value.dtype]:
        raise ModelError(
            f"{label} does not say how many dimensions its inputs {quoted(shapeless)} have. "
            "Export it with a shape for every input."
        )
    if empty := [value.name for value in inputs if 0 in (value.shape or ())]:
        raise ModelError(
            f"{label} has inputs with a dimension of size 0, which QNN cannot compile: "
            f"{quoted(empty)}. Export it without them, or with a name for that dimension."
        )
    if not isinstance(given, Mapping | None):
        raise InputError(f'dims maps names to sizes, like {{"batch_size": 1}}, and got {given!r}.')
    dims = {name: _size(name, size) for name, size in (given or {}).items()}
    needed = {name: value for value in inputs for name in dimension_names(value) if name}
    for name in dims.keys() - needed.keys():
        hint = did_you_mean(name, needed)
        has = f"has {quoted(list(needed))}" if needed else "has fixed shapes: leave dims out"
        raise InputError(f'dims names "{name}", and {label} {has}.{hint}')
    if missing := [name for name in needed if name not in dims]:
        where = listed([f'"{name}" (of input "{needed[name].name}")' for name in missing])
        example = ", ".join(f'"{name}": {dims.get(name, 1)}' for name in list(needed)[:20])
        raise InputError(
            f"{label} leaves the size of {where} open, and QNN needs fixed shapes. "
            f"Give each a size, as in dims={{{example}}}."
        )
    return dict(sorted(dims.items()))


def with_dims(value: Value, dims: Mapping[str, int]) -> Value:
    if value.shape is None:
        return value
    names = zip(dimension_names(value), value.shape, strict=True)
    return value._replace(shape=tuple(dims.get(name or "", size) for name, size in names))


def _size(name: object, size: object) -> int:
    number = operator.index(size) if hasattr(size, "__index__") else 0
    if isinstance(size, bool) or not 0 < number < 2**31:
        raise InputError(f'dims["{name}"] must be a positive integer, and got {size!r}.')
    return number
