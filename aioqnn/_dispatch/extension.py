"""Finds the C extension that holds the C core, and decides whether to use it."""

import functools
import importlib
import logging
import os
from pathlib import Path
from typing import Any

from ..errors import InputError
from .checksum import checksum_of

_OUT_OF_DATE = (
    "the C core was built from other sources than this checkout has now. "
    "Run `pip install -e .` in the checkout to build it again"
)


@functools.cache
def compiled() -> Any:
    """The extension module, or None if it is missing, does not load or is out of date."""
    try:
        module = importlib.import_module("._core", __package__)
    except ImportError:
        return None
    if _is_out_of_date(module):
        logging.getLogger("aioqnn").warning("using the slower Python core, since %s.", _OUT_OF_DATE)
        return None
    if not module.lib.aq_extend_module(module.__name__.encode()):
        raise MemoryError
    return module


def _is_out_of_date(module: Any) -> bool:
    """Whether aioqnn runs from a checkout whose C sources have changed since `module` was built.

    That happens to an editable install after ``git pull``. Calling such a build could crash.
    """
    sources = Path(__file__).with_name("c")
    is_checkout = sources.is_dir() and (sources.parents[2] / "setup.py").exists()
    return is_checkout and getattr(module.lib, "AQ_CHECKSUM", None) != checksum_of(sources)


def why_unused() -> str:
    """A phrase that says why the C core is not in use, and what to do about it."""
    try:
        importlib.import_module("._core", __package__)
    except ModuleNotFoundError:
        note = Path(__file__).with_name("build-failure.txt")  # setup.py writes it
        reason = f": {note.read_text('utf-8').rstrip('.')}" if note.exists() else ""
        cause = f"the C core was not built{reason}"
    except ImportError as error:
        cause = f"the C core does not load: {error}"
    else:
        return "AIOQNN_DISPATCH turns the C core off" if compiled() else _OUT_OF_DATE
    return f"{cause}. Mend that or install a C compiler, and reinstall aioqnn with --no-cache-dir"


def wanted() -> bool:
    """Whether to use the C core: it is usable, and AIOQNN_DISPATCH does not turn it off.

    That environment variable may be "python", "c" or unset. This raises `InputError` for any other
    value, and for "c" if the C core is missing, does not load or is out of date.
    """
    choice = os.environ.get("AIOQNN_DISPATCH", "").strip().lower()
    if choice not in ("", "c", "python"):
        raise InputError(f'AIOQNN_DISPATCH is "{choice}". Set it to "python" or "c", or unset it.')
    if choice == "c" and compiled() is None:
        raise InputError(f'AIOQNN_DISPATCH is "c", but {why_unused()}, or unset the variable.')
    return choice != "python" and compiled() is not None
