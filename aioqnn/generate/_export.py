"""Loads a language model's ONNX export as a `Decoder`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from .._borrowing import limited
from .._execute.arrays import Array
from .._model.decoder import LOGITS, ByPosition, StepModel, Tensors, prompt_inputs, step_inputs
from .._tasks.workers import offload
from .._words import quoted
from ..context import Context
from ..errors import InputError, UnsupportedError
from ..graph import Graph
from ..tensor import TensorInfo
from ._config import Config
from ._decoder import Decoder, Slot, Step
from ._prepare import prepare_step
from ._request import Request

#: Every token costs time for the whole context, however little of it is in use.
_USUAL_LENGTH = 2048
_PROMPT_WIDTH = 32


class Export:
    """What the files beside the model say. Making one blocks."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path, config = path, Config.read(folder / "config.json")
        self.longest = config.get("max_position_embeddings", int, config.get("n_positions", int, 0))
        slides = config.get("use_sliding_window", bool, True)
        self.window = max(config.get("sliding_window", int, 0), 0) if slides else 0
        self.bos = next(iter(config.each("bos_token_id", int)), None)
        self.tokenizer = folder / "tokenizer.json"
        stops = config.each("eos_token_id", int)
        if (generation := folder / "generation_config.json").exists():
            stops += Config.read(generation).each("eos_token_id", int)
        self.stop_tokens = frozenset(stops)


async def load_export(export: Export, request: Request, stack: AsyncExitStack) -> Decoder:
    """It is compiled twice, for prompts and for single tokens. Closing `stack` frees it."""
    length = request.context_length or min(export.longest or _USUAL_LENGTH, _USUAL_LENGTH)
    if not 2 <= length <= (export.longest or length):
        raise InputError(
            f"context_length is {length}, and {export.path} takes from 2 to "
            f"{export.longest or 'any number of'} tokens. Leave it out, or give one of those."
        )
    with limited(request.limit, f"the load of {request.name}"):
        model = await prepare_step(export.path, length, export.window, export.bos, export.tokenizer)
    if request.context_length and model.length < length:
        raise InputError(
            f"context_length is {length}, and {export.path} takes from 2 to {model.length} tokens: "
            "its config.json gives a sliding window, and no mask in the export is seen to slide. "
            "Leave it out, or export the model again with a newer optimum."
        )
    length = model.length
    wishes, widest = request.model_options, min(_PROMPT_WIDTH, max(length // 4, 1))
    uses_prompt = wishes.verify is None or wishes.verify is True

    async def load(width: int, to_check: Callable[[], list[Tensors]]) -> Context:
        context = await request.backend.load(
            model.onnx,  # type: ignore[arg-type]
            name=request.name,
            priority=request.priority,
            dims={"width": width, "capacity": length - width, "length": length},
            options=request.options,
            cancel=request.limit,
            fallback=wishes.fallback,
            verify=await offload(to_check) if uses_prompt else wishes.verify,
            rewrite=wishes.rewrite,
        )
        return await stack.enter_async_context(context)

    contexts = {
        width: await load(width, functools.partial(_inputs_to_check, model, width))
        for width in sorted({1, widest})
    }
    if uses_prompt and _moved(contexts[widest]) - _moved(contexts[1]):
        # The wider step saw more tokens, and one of them reaches a fault.
        await contexts[1].aclose()
        contexts[1] = await load(1, functools.partial(_token_by_token, model, widest))
    steps = []
    for width, context in contexts.items():
        graph = context.graph()
        check_unquantized(export.path, [*graph.inputs.values(), *graph.outputs.values()])
        inputs = functools.partial(_inputs, graph, model.tables, width, length - width)
        steps.append(Step(graph, width, length - width, inputs))
    slots = [Slot(one.past, one.new, 2) for one in model.cache]
    vocab_size = graph.outputs[LOGITS].shape[-1]
    return Decoder(
        request.name, steps, slots, vocab_size, length, export.stop_tokens, request.priority
    )


def _starts(model: StepModel, width: int) -> tuple[int, int]:
    """A prompt's start, where activations are largest, and a later step, which reads the cache."""
    return 0, min(model.prompt.cached, model.length - width)


def _inputs_to_check(model: StepModel, width: int) -> list[Tensors]:
    return [prompt_inputs(model, at, width, width, model.length) for at in _starts(model, width)]


def _token_by_token(model: StepModel, width: int) -> list[Tensors]:
    """A step for each token, up to the last that a step of `width` is checked on.

    They share one cache, which can be large. Each step's mask hides the columns from its own on.
    """
    filled = min(model.prompt.cached, model.length - 1)
    first = prompt_inputs(model, filled, 1, 1, model.length)
    past = {name: first[name] for name in model.prompt.past}
    ids = model.prompt.ids[: _starts(model, width)[1] + width]
    steps = []
    for at, token in enumerate(ids):
        given = step_inputs(model.tables, [token], min(at, filled), 1, model.length - 1) | past
        steps.append({n: given[n].astype(dtype, copy=False) for n, dtype in model.dtypes.items()})
    return steps


def _moved(context: Context) -> set[str]:
    return {one.node for one in context.accuracy.moved} if context.accuracy else set()


def check_unquantized(path: Path, infos: Sequence[TensorInfo]) -> None:
    """Steps are raw calls, and only their logits are dequantized."""
    if codes := [info.name for info in infos if info.quantization and info.name != LOGITS]:
        raise UnsupportedError(
            f"{path} has quantized inputs or outputs: {quoted(codes)}. Give the float export, or "
            "leave the cache, the mask and RoPE out when you quantize it."
        )


def _inputs(
    graph: Graph,
    tables: ByPosition,
    width: int,
    capacity: int,
    ids: Sequence[int],
    position: int,
) -> dict[str, Array]:
    infos = graph.inputs
    given = step_inputs(tables, ids, position, width, capacity)
    return {
        name: array.astype(infos[name].storage_dtype, copy=False)
        for name, array in given.items()
        if name in infos
    }
