"""The arguments of a `Backend`, checked before anything is opened."""

import os
from typing import TYPE_CHECKING, NamedTuple

from ..errors import InputError
from ..profile import Tracing

if TYPE_CHECKING:
    from ..options import OpPackage


class BackendArguments(NamedTuple):
    """The arguments that a `Backend` was made with, kept until it is opened.

    `library` is the backend's name or path, `soc` the chip to emulate, and `options` its typed
    settings. `lanes` is the number of lanes, and `max_pending` how many calls may be in the queue
    before others wait. `op_packages` are libraries of custom ops, and `tracing` has the settings
    for spans.
    """

    library: str | os.PathLike[str]
    soc: int | str | None
    options: object
    lanes: int
    max_pending: int
    op_packages: tuple["OpPackage", ...]
    tracing: Tracing | None


def checked_packages(given: object) -> tuple["OpPackage", ...]:
    if given == ():
        return ()
    from ..options import OpPackage, _checks

    check = _checks.each(_checks.instance_of(OpPackage))
    return tuple(dict.fromkeys(check("op_packages", given)))  # QNN refuses one a second time


def checked_tracing(given: object) -> Tracing | None:
    if given is not None and not isinstance(given, Tracing):
        raise InputError(f"tracing is {given!r}. Give an aioqnn.profile.Tracing, or None.")
    return given
