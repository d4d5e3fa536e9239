"""`OpPackage`, which names a library of custom ops for a backend to register."""

import os
from dataclasses import dataclass

from . import _checks


@dataclass(frozen=True)
class OpPackage:
    """A library of custom ops, for ``Backend(op_packages=[...])``.

        OpPackage("build/libswish.so", "SwishInterfaceProvider")

    ``path`` is the shared library's file, and ``interface_provider`` names the entry function that
    it exports. ``target`` says where the library runs on a backend that has several places, such as
    ``"CPU"`` or ``"HTP"``.
    """

    path: str | os.PathLike[str]
    interface_provider: str
    target: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", _checks.path("OpPackage.path", self.path))
        _checks.text("OpPackage.interface_provider", self.interface_provider)
        if self.target is not None:
            _checks.text("OpPackage.target", self.target)
