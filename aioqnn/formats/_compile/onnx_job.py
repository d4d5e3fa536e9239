"""Compiles plain ONNX in a child process, and in another if the backend crashes that one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ...errors import UnsupportedError
from . import child
from .job import UNDER_WAY
from .provider import load_provider

T = TypeVar("T")


def surviving(scratch: Path, doing: str, function: Callable[..., T], *args: Any) -> T:
    """`child.run` for a function that compiles, and learns from each crash in that."""
    marker = scratch / UNDER_WAY
    while True:
        try:
            return child.run(scratch, doing, function, *args)
        except child.CrashError as error:
            # No node is to blame for a lack of memory, or for a crash outside the compiler.
            if (
                "was killed" in error.args[0]
                or not marker.exists()
                or "\n" in marker.read_text("utf-8")
            ):
                raise
            marker.write_text("\n".join((marker.read_text("utf-8"), "", *error.log)), "utf-8")


def import_compiler(label: str) -> None:
    """Only the child imports ONNX's packages."""
    load_provider(label)
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            f"{label} has to be compiled, which takes `pip install onnx` "
            f"(aioqnn's qnn extra): {error}."
        ) from None
