"""The functions that the application asks a child process to run, for plain ONNX models.

The application names them by string, as "aioqnn._compiler.tasks:compile_onnx". Each imports its own
part of the compiler only when it runs, for two reasons. A missing package gets an error that says
what to install. And a cache entry, which is rebuilt when a module that made it changes, then
depends on no other modules.
"""

from collections.abc import Sequence
from typing import Any

from .._cache.fingerprint import modules_in_use
from .._model.evidence import Evidence
from .._model.model import Model, Stages
from .._model.parts import SplitModel
from .._model.source import Source
from .._subprocess.journal import Journal
from .._subprocess.messages.record import Cached, CheckRequest, Outcome
from .._subprocess.messages.spec import CompileSpec
from ..errors import UnsupportedError
from .provider.plugin import load_provider


def compile_onnx(
    journal: Journal, spec: CompileSpec, request: CheckRequest | None, cached: Cached | None
) -> tuple[Outcome, Evidence | None, list[str]]:
    """Compile the ONNX model of `spec`, and check it against the CPU if there is a `request`.

    `cached` is the model from an earlier compile, if any. It is checked first, and compiled again
    only if nodes must move to the host.

    Returns three things. The first has the compiled files, if anything was compiled, and what the
    checks found. The second says whether the rows of a batch are independent, so that a larger
    batch may be split over several runs, and is None with no `request`. The third names the Python
    modules that ran, so that the cache can tell when they change.
    """
    stages = Stages()
    with stages.timing("compile.import"):
        _import_compiler(spec.label)
        from .pipeline import compile_and_check
    outcome, rows = compile_and_check(journal, spec, request, cached, stages)
    return outcome, rows, modules_in_use()


def compare_with_reference(
    journal: Journal, model: Model | SplitModel, reference: CompileSpec, *arguments: Any
) -> Any:
    """Report how far the compiled `model` is from the float ONNX model that it was made from.

    `reference` has that float model's file, its dimensions and the target to run on. There are two
    `arguments`. The first is the sets of inputs to run. The second is the `CompileSpec` of the
    quantized ONNX file that `model` was compiled from, or None if there is no such file. Returns an
    `AccuracyReport`.
    """
    _import_compiler(reference.label)
    from .accuracy.float_reference import compare_with

    return compare_with(journal, model, reference, *arguments)


def measure_limits(journal: Journal, sizes: Sequence[Sequence[Any]]) -> list[Any]:
    """For each size of a model, find how large and how small its inputs may be in float16.

    Each of `sizes` has four things: that size's `CompileSpec`, the user's sets of inputs, whether
    the NPU reads each float input directly, and the names of the nodes on the host. Returns the
    safe peaks for each size as an `InputLimits`, or a `Failure` if they could not be found.
    """
    from .accuracy.limits import input_limits

    return [input_limits(journal, *arguments) for arguments in sizes]


def probe_padding(*arguments: Any) -> Any:
    """Find on the CPU which of a model's dimensions can be padded without changing its answers.

    `arguments` are the model's source, its label for errors, its compiled sizes, the dimensions'
    lengths at one of them, the outputs' shapes at each, and the user's own inputs.

    Returns a pair. The first says which dimensions may be padded, and how to cut the padding off
    each output. The second names the Python modules that ran, so that the cache can tell when they
    change.
    """
    from .padding.probe import probe

    return probe(*arguments), modules_in_use()


def edit_decoder(source: Source, label: str, *arguments: Any) -> Any:
    """Edit a language model's ONNX export to run one decoding step with fixed shapes.

    `source` is the export's file, and `label` names it in errors. `arguments` are the context
    length, the sliding window (0 for none), and the BOS token's id and the tokenizer's path (or
    None for each), from which a test prompt is made.

    Returns ``((onnx, description), modules)``: the edited model's bytes, a description of its KV
    cache and inputs, and the names of the Python modules that made it, so that the cache can tell
    when they change.
    """
    _import_compiler(label)
    from .decoder.trial import edited

    return edited(source, label, *arguments), modules_in_use()


def edit_whisper(first: Source, *arguments: Any) -> Any:
    """Edit Whisper's two exported decoders into models of fixed shapes.

    `first` is the decoder without a KV cache. `arguments` are the decoder with one, the cache's
    length in tokens, the number of frames that the encoder gives, and token ids to test with.

    Returns ``((cross, step, description, sample), modules)``. `cross` is the ONNX that computes
    cross-attention's keys and values, and `sample` has some of those for checks. `step` is the ONNX
    that decodes one token, which `description` describes. `modules` names the Python modules that
    made them, so that the cache can tell when they change.
    """
    _import_compiler(first.label)
    from .decoder.whisper import edited_whisper

    return edited_whisper(first, *arguments), modules_in_use()


def quantize(*arguments: Any) -> Any:
    """Quantize a float ONNX model, and return the path of the QDQ model that it writes.

    `arguments` are the model's source, its label for errors, its dimensions, the inputs to
    calibrate on, the bit widths and a folder to write in.
    """
    try:
        from .quantize.tools import quantized
    except ImportError as error:
        raise UnsupportedError(
            f"quantizing takes `pip install onnxruntime onnx ml_dtypes` (aioqnn's qnn extra): "
            f"{error}."
        ) from None
    return quantized(*arguments)


def _import_compiler(label: str) -> None:
    """Load ONNX Runtime's QNN provider and the `onnx` package.

    If either is missing, the error says that the model named `label` needs it, and what to install.
    """
    load_provider(label)
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            f"{label} has to be compiled, which takes `pip install onnx` "
            f"(aioqnn's qnn extra): {error}."
        ) from None
