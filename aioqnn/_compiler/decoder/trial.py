"""Edits a language model's export to use a KV cache of fixed size, and checks that on the CPU."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from ..._formats.onnx.reader import reading
from ..._formats.onnx.weights import with_weights_in_place
from ..._formats.tokenizer import TokenizerFile
from ..._model.arrays import Array, Tensors
from ..._model.decoder import LOGITS, CausalMask, Prompt, StepModel, prompt_inputs
from ..._model.source import Source
from ...errors import ModelError, UnsupportedError
from ..graph.cpu import CpuError, CpuModel
from .step import cache_of, export_inputs, input_dtypes, make_step

_LARGE = 4096  # bytes; shapes and other small constants must stay in the model
_TEXT = (
    "The ferry leaves at 7:45, and it takes about two hours to reach the island.\n\n"
    '"Is there a later one?" she asked. There wasn\'t, so they packed bread, cheese and a map, '
    "set the alarm for six, and went to bed early."
)
_PROMPT_TOKENS, _CACHED = 48, 16
#: The trial's steps, as (position, tokens, chunk_length): whole ones, a padded one, a single token.
_STEPS = ((0, 4, 4), (4, 3, 4), (7, 4, 4), (11, 1, 1))
# As shares of a tensor's peak. Float32 differs only in the order of its sums. Float16 rounds, and
# dynamic quantization takes its scales from whichever tokens share a step.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.05


def edited(
    source: Source, label: str, length: int, window: int, bos: int | None, tokenizer: Path | None
) -> tuple[bytes, StepModel]:
    """Edit a language model's ONNX export to run one decoding step with a KV cache of fixed size.

    `source` is the export's file, and the cache has room for `length` tokens. `window` is the
    model's sliding window, or 0 for none. If the export's own masks do not apply that window, the
    cache is shortened to it. Returns the edited ONNX, which reads its weights from `source`, and a
    description of its cache, its inputs and its length.

    Unless the edited model gives the export's results on the CPU, an error names it as `label`. The
    prompt for that check starts with the token `bos`, if there is one, and is real text if the path
    of a `tokenizer` is given.
    """
    assert source.path is not None
    proto, folder = without_weights(source, label), source.path.parent
    graph, cache = proto.graph, cache_of(proto.graph, label)
    try:
        original = CpuModel(proto, folder)
        vocab_size = original.run(export_inputs(graph, cache, [0], 0))[LOGITS].shape[-1]
        ids = _prompt_ids(tokenizer, bos, vocab_size)
        expected = original.run(export_inputs(graph, cache, ids[:_CACHED], 0))
        del original
        tables = make_step(proto, cache, max(length, _CACHED), folder, label)
        slides = any(isinstance(one, CausalMask) and one.values.any() for one in tables.values())
        if window and not slides:  # tracing dropped the window, or it counts columns
            length = min(length, window)
        prompt = Prompt(ids, {one.past: expected[one.new] for one in cache})
        model = StepModel(source, cache, tables, length, input_dtypes(graph), prompt)
        is_coarse = any("Quantize" in node.op_type for node in graph.node) or any(
            one.dtype == np.float16 for one in expected.values()
        )
        roomy = model._replace(length=max(length, _CACHED))
        error = trial_error(CpuModel(proto, folder), roomy, _STEPS, expected, {})
    except CpuError as failure:
        raise ModelError(
            f"{label} does not run in ONNX Runtime on the CPU: {failure}. Export it again."
        ) from None
    if not error <= (_COARSE_TOLERANCE if is_coarse else _TOLERANCE):
        raise UnsupportedError(
            f"{label} gives other results once its cache has a fixed size, for {length} tokens: it "
            "works out positions or masks in a way that aioqnn does not follow. If it has a "
            "sliding window, give a context_length within that. Llama's, Qwen's and Gemma's "
            "exports are known to work."
        )
    return bytes(proto.SerializeToString()), model


def _prompt_ids(tokenizer: Path | None, bos: int | None, vocab_size: int) -> list[int]:
    """Make the 48 token ids of a prompt to check a language model with.

    They are real text if the file `tokenizer` is given, loads, and gives only ids below
    `vocab_size`. Otherwise they are random ids below `vocab_size`. They start with `bos`, the
    model's beginning-of-sequence token, unless that is None or lies outside the vocabulary.
    """
    ids: list[int] = []
    if tokenizer:
        with suppress(Exception):  # its errors share no base class
            ids = TokenizerFile(tokenizer).encode(_TEXT)
    if not ids or max(ids) >= vocab_size:
        ids = np.random.default_rng(0).integers(0, vocab_size, _PROMPT_TOKENS).tolist()
    # A model's largest activations are usually at this token.
    if bos is not None and 0 <= bos < vocab_size and ids[0] != bos:
        ids.insert(0, bos)
    return (ids * _PROMPT_TOKENS)[:_PROMPT_TOKENS]


def trial_error(
    step: CpuModel,
    model: StepModel,
    steps: Iterable[tuple[int, int, int]],
    expected: Tensors,
    extra: Tensors,
) -> float:
    """Measure how far a decoder with a fixed-size KV cache is from the original export.

    Returns the largest error, as a share of a tensor's peak. `step` runs the edited decoder, and
    `model` describes it and holds the prompt. `expected` has the export's outputs for one run on
    that prompt. Each of `steps` is one run of the edited decoder, given as the first token's
    position, the number of tokens, and the length that they are padded to. Every run also gets the
    `extra` inputs.

    The cache has its real size and is nearly empty, so a long gap of unused entries lies between
    the cached tokens and the new ones. That exposes a model that takes a token's index in the cache
    for its position, or that counts the unused entries towards a sliding window. The new keys are
    compared as well as the logits: a wrong position shows in them at once, however little it moves
    the logits.
    """
    errors = []
    for position, count, chunk_length in steps:
        inputs = prompt_inputs(model, position, count, chunk_length, model.length)
        outputs = step.run(inputs | extra)
        rows, end = outputs[LOGITS][0], position + count
        errors.append(relative_error(rows[min(count, len(rows)) - 1], expected[LOGITS][0, end - 1]))
        for one in model.cache:
            new = outputs[one.new][:, :, :count]
            errors.append(relative_error(new, expected[one.new][:, :, position:end]))
    return float(np.max(errors))


def relative_error(actual: Array, expected: Array) -> float:
    return float(np.abs(actual - expected).max()) / (float(np.abs(expected).max()) or 1.0)


def without_weights(source: Source, label: str) -> onnx.ModelProto:
    """Parse the ONNX file `source` without loading its large weights.

    The result refers to them as external data in that same file. `label` names the model in errors.
    """
    assert source.path is not None
    with source.open() as view, reading(view, label) as model:
        return onnx.load_model_from_string(with_weights_in_place(model, source.path.name, _LARGE))
