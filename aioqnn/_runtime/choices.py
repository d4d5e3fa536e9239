"""Validates arguments that are a priority, a profile level or a count, and gives their numbers."""

import os
from typing import Literal, TypeAlias

from ..errors import InputError

Priority: TypeAlias = Literal["low", "normal", "normal_high", "high"]
ProfileLevel: TypeAlias = Literal["off", "basic", "detailed", "sampled"]

PRIORITY_NAMES: tuple[Priority, ...] = "low", "normal", "normal_high", "high"
_PRIORITIES: dict[str, int] = {name: number for number, name in enumerate(PRIORITY_NAMES)}
#: QNN's number for each priority.
QNN_PRIORITIES = (0, 100, 150, 200)

OFF, BASIC, DETAILED, SAMPLED = range(4)  # the first three are QNN's levels too
_LEVELS = {"off": OFF, "basic": BASIC, "detailed": DETAILED, "sampled": SAMPLED}


def _choose(what: str, word: object, choices: dict[str, int]) -> int:
    if isinstance(word, str) and word in choices:
        return choices[word]
    raise InputError(f"{what} is {word!r}. Give one of {', '.join(map(repr, choices))}.")


def priority_of(priority: object) -> int:
    return _choose("priority", priority, _PRIORITIES)


def level_of(profile: object) -> int:
    """The number of the profile level that `profile` names, such as "basic".

    If `profile` is None, the name comes from the environment variable ``AIOQNN_PROFILE``. If that
    is unset or empty, it is "off". An unknown name raises `InputError`.
    """
    if profile is None:
        word = os.environ.get("AIOQNN_PROFILE", "").strip().lower() or "off"
        return _choose("AIOQNN_PROFILE", word, _LEVELS)
    return _choose("profile", profile, _LEVELS)


def count_of(what: str, value: object, default: int, most: int) -> int:
    """Return `value` if it is a whole number from 1 to `most`, or `default` if it is None.

    Anything else raises `InputError`, which calls the argument `what`.
    """
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise InputError(f"{what} is {value!r}. Give a whole number from 1 to {most}.")
    return value
