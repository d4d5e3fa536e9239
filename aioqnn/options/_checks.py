"""Functions that validate an option's value, since QNN itself accepts values out of range.

A check takes the option's name and its value. It returns the value in its plain form, such as an
int for a NumPy integer, or raises InputError.
"""

import os
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

from ..errors import InputError

Check = Callable[[str, Any], Any]


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return value


def between(low: int, high: int) -> Check:
    def check(name: str, value: object) -> int:
        if (
            isinstance(value, Integral)
            and not isinstance(value, bool)
            and low <= int(value) <= high
        ):
            return int(value)
        raise InputError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")

    return check


def one_of(choices: Iterable[object]) -> Check:
    allowed = list(choices)

    def check(name: str, value: object) -> object:
        if isinstance(value, str | Integral) and not isinstance(value, bool) and value in allowed:
            return allowed[allowed.index(value)]
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")

    return check


def text(name: str, value: object) -> str:
    """Return `value` if it is a non-empty string with no NUL, or raise for the option `name`."""
    if not isinstance(value, str) or not value or "\0" in value:
        raise InputError(f"{name} must be a non-empty string with no NUL in it, not {value!r}.")
    return value


def path(name: str, value: object) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def instance_of(kind: type) -> Check:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise InputError(f"{name} must be a {kind.__name__}, not {value!r}.")
        return value

    return check


def each(item: Check) -> Check:
    def check(name: str, value: object) -> tuple[Any, ...]:
        if isinstance(value, str | bytes) or not isinstance(value, Iterable):
            raise InputError(f"{name} must be a list, such as [{value!r}].")
        return tuple(item(f"each of {name}", one) for one in value)

    return check
