"""Copies the arguments of a call that has to wait, so that its caller may reuse them."""

import array
from collections.abc import Mapping, Sequence
from typing import Any

_FLAT = str, bytes, bytearray, memoryview, array.array, range


def snapshot(given: Any) -> Any:
    """Copy the containers in `given`, a call's inputs or output buffers, and return the copy.

    A mapping and any nested lists or tuples are copied, since the caller may refill them before the
    call reads them. Arrays and other values are not copied.
    """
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
