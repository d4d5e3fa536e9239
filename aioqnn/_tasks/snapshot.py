"""Copying a call's arguments, for a call that reads them only after it has waited."""

import array
from collections.abc import Mapping, Sequence
from typing import Any

_FLAT = str, bytes, bytearray, memoryview, array.array, range


def snapshot(given: Any) -> Any:
    """Copy the mapping and the lists, which the caller may fill again. Arrays stay borrowed."""
    if isinstance(given, Mapping):
        return {name: _value(value) for name, value in given.items()}
    return _value(given)


def _value(value: Any) -> Any:
    try:
        return _rows(value)
    except RecursionError:  # it holds itself, and is refused when it is read
        return value


def _rows(value: Any) -> Any:
    if not isinstance(value, Sequence) or isinstance(value, _FLAT) or hasattr(value, "__array__"):
        return value
    # A row that starts with a number is all numbers, or no array at all.
    rows = value if value and isinstance(value[0], int | float) else map(_rows, value)
    return tuple(rows) if isinstance(value, tuple) else list(rows)
