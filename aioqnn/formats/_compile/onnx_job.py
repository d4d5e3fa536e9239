"""Compiles plain ONNX in a child process, and in another if the backend crashes that one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ...errors import UnsupportedError
from .._model.model import Stages
from . import child
from .job import UNDER_WAY, Built, Job
from .provider import load_provider

T = TypeVar("T")


def compile_onnx(job: Job, scratch: Path) -> Built:
    """It blocks. Given the same folder again, it compiles only the parts that have changed."""
    return surviving(scratch, f"compile {job.label}", build, job, scratch)


def surviving(scratch: Path, doing: str, function: Callable[..., T], *args: Any) -> T:
    """`child.run` for a function that calls `build`, which learns from each crash in a compile."""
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


def build(job: Job, scratch: Path) -> Built:
    """The child's side of `compile_onnx`. Only the child imports ONNX's packages."""
    stages = Stages()
    with stages.timing("compile.import"):
        load_provider(job.label)
        try:
            from .placing import place
        except ImportError as error:
            raise UnsupportedError(
                f"{job.label} has to be compiled, which takes `pip install onnx` "
                f"(aioqnn's qnn extra): {error}."
            ) from None
    built = place(job, scratch)
    return built._replace(stages=Stages(stages + built.stages))
