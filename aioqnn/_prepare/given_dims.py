"""Works out sizes for a model's open dimensions from the inputs that it is checked with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._formats.onnx.dims import dimension_names
from .._formats.onnx.reader import Value
from .._words import quoted
from ..errors import InputError

#: Each size is a compile, so inputs give no more than this many unless `dims` asks for them.
MOST_SIZES = 8

Call = Mapping[str, Any]


def by_lengths(
    label: str, inputs: Sequence[Value], dims: Mapping[str, Any], calls: Sequence[Call]
) -> list[tuple[dict[str, int], list[Call]]]:
    """Group `calls` by their lengths in the dimensions that `dims` leaves open.

    Each call is a dict of input arrays. Returns a pair for each group, in ascending order: the
    length of each such dimension, and the calls that have those lengths. `inputs` describes the
    model's inputs, and `label` names it in errors.
    """
    groups: dict[tuple[tuple[str, int], ...], list[Call]] = {}
    for call in calls:
        groups.setdefault(tuple(sorted(_lengths(label, inputs, dims, call).items())), []).append(
            call
        )
    return [(dict(lengths), groups[lengths]) for lengths in sorted(groups)]


def _lengths(
    label: str, inputs: Sequence[Value], dims: Mapping[str, Any], call: Call
) -> dict[str, int]:
    """The length that `call`'s arrays have in each dimension of `inputs` that `dims` leaves open.

    Raises `InputError` if an array is missing or misshapen, or if two disagree. `label` names the
    model.
    """
    found: dict[str, tuple[int, str]] = {}
    for value in inputs:
        names = dimension_names(value)
        if all(name is None or name in dims for name in names):
            continue
        if value.name not in call:
            raise InputError(f'the inputs given for {label} lack "{value.name}". Give all.')
        if len(shape := np.shape(call[value.name])) != len(names) or 0 in shape:
            raise InputError(
                f'input "{value.name}" of {label} needs {len(names)} axes, none of them empty, '
                f"and got shape {shape}."
            )
        for name, length in zip(names, shape, strict=True):
            if name is not None and name not in dims:
                agreed, by = found.setdefault(name, (length, value.name))
                if length != agreed:
                    raise InputError(
                        f'input "{value.name}" of {label} has {name} {length}, and input "{by}" '
                        f"has {agreed}. Give them the same length."
                    )
    return {name: length for name, (length, _) in found.items()}


def dims_for(
    label: str, inputs: Sequence[Value], dims: Mapping[str, Any], calls: Sequence[Call]
) -> dict[str, Any]:
    """Return `dims`, completed with the lengths that `calls` give the open dimensions of `inputs`.

    Each call is a dict of input arrays, and with no calls nothing is added. A dimension whose
    length differs between calls gets a sorted list. Raises `InputError` if the added lengths make
    over eight combinations, since each would be compiled, or if a call does not fit the model.
    `label` names the model in errors.
    """
    seen: dict[str, set[int]] = {}
    for lengths, _ in by_lengths(label, inputs, dims, calls):
        for name, length in lengths.items():
            seen.setdefault(name, set()).add(length)
    if (count := math.prod(map(len, seen.values()))) > MOST_SIZES:
        varying = {name: sorted(its) for name, its in seen.items() if len(its) > 1}
        example = ", ".join(
            f'"{name}": [{its[len(its) // 2 - 1]}, {its[-1]}]' for name, its in varying.items()
        )
        raise InputError(
            f"the inputs given for {label} differ in {quoted(varying)}, which makes {count} sizes, "
            f"and each would be compiled. Choose a few to pad to, as in dims={{{example}}}."
        )
    return {
        **dims,
        **{name: sorted(its) if len(its) > 1 else min(its) for name, its in seen.items()},
    }
