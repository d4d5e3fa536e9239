"""The compiled core, where there is one and it is wanted."""

import functools
import importlib
import os
from typing import Any

from ..errors import InputError


@functools.cache
def compiled() -> Any:
    """The extension module, or None if aioqnn was installed without a compiler."""
    try:
        return importlib.import_module("._core", __package__)
    except ImportError:
        return None


def wanted() -> bool:
    choice = os.environ.get("AIOQNN_DISPATCH", "").strip().lower()
    if choice not in ("", "c", "python"):
        raise InputError(f'AIOQNN_DISPATCH is "{choice}". Set it to "python" or "c", or unset it.')
    if choice == "c" and compiled() is None:
        raise InputError(
            'AIOQNN_DISPATCH is "c", but aioqnn was installed without its C core. '
            "Install a C compiler and reinstall aioqnn, or unset the variable."
        )
    return choice != "python" and compiled() is not None
