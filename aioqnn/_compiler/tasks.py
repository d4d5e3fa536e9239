"""The functions that the application asks a child process to run, for plain ONNX models.

The application names them by string, as "aioqnn._compiler.tasks:compile_onnx". Each imports its
own part of the compiler only when it runs, for two reasons. A missing package gets an error that
says what to install. And a cache entry's fingerprint then covers only the modules that made it.
"""

from collections.abc import Sequence
from typing import Any

from .._cache.fingerprint import modules_in_use
from .._model.evidence import Evidence
from .._model.model import Model, Stages
from .._model.parts import SplitModel
from .._model.source import Source
from .._subprocess.journal import Journal
from .._subprocess.messages.job import Job
from .._subprocess.messages.record import Cached, CheckRequest, Outcome
from ..errors import UnsupportedError
from .provider.plugin import load_provider


def compile_onnx(
    journal: Journal, job: Job, request: CheckRequest | None, cached: Cached | None
) -> tuple[Outcome, Evidence | None, list[str]]:
    """Compile a model unless it is `cached`, and check it if there is a `request`.

    Returns the outcome, whether the rows of a batch are independent, and the modules that ran.
    """
    stages = Stages()
    with stages.timing("compile.import"):
        _import_compiler(job.label)
        from .pipeline import compile_and_check
    outcome, rows = compile_and_check(journal, job, request, cached, stages)
    return outcome, rows, modules_in_use()


def compare_with_reference(
    journal: Journal, model: Model | SplitModel, reference: Job, *arguments: Any
) -> Any:
    """Compare a compiled model with the ONNX model that it was made from. See `compare_with`."""
    _import_compiler(reference.label)
    from .accuracy.float_reference import compare_with

    return compare_with(journal, model, reference, *arguments)


def measure_limits(journal: Journal, sizes: Sequence[Sequence[Any]]) -> list[Any]:
    """For each size of a model, how large and how small its inputs may be. See `input_limits`."""
    from .accuracy.limits import input_limits

    return [input_limits(journal, *arguments) for arguments in sizes]


def probe_padding(*arguments: Any) -> Any:
    """Find out whether padding changes a model's answers. Also returns the modules that ran."""
    from .padding.probe import probe

    return probe(*arguments), modules_in_use()


def edit_decoder(source: Source, label: str, *arguments: Any) -> Any:
    """Turn a language model's export into a step of fixed shapes. Also returns the modules run."""
    _import_compiler(label)
    from .decoder.trial import edited

    return edited(source, label, *arguments), modules_in_use()


def edit_whisper(first: Source, *arguments: Any) -> Any:
    """Turn Whisper's decoders into models of fixed shapes. Also returns the modules that ran."""
    _import_compiler(first.label)
    from .decoder.whisper import edited_whisper

    return edited_whisper(first, *arguments), modules_in_use()


def quantize(*arguments: Any) -> Any:
    """Write a QDQ model, and return its path. See `quantized`."""
    try:
        from .quantize.tools import quantized
    except ImportError as error:
        raise UnsupportedError(
            f"quantizing takes `pip install onnxruntime onnx ml_dtypes` (aioqnn's qnn extra): "
            f"{error}."
        ) from None
    return quantized(*arguments)


def _import_compiler(label: str) -> None:
    """Load the QNN provider and `onnx`, or raise an error that says what to install."""
    load_provider(label)
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            f"{label} has to be compiled, which takes `pip install onnx` "
            f"(aioqnn's qnn extra): {error}."
        ) from None
