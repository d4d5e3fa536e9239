"""Compiles a language model's ONNX export in fixed sizes, checks it, and loads it."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TypeVar

from .._borrowing import limited
from .._formats.onnx.reader import reading
from .._formats.onnx.sizes import weight_bytes
from .._formats.recognise import recognise
from .._model.arrays import Array, Tensors
from .._model.decoder import LOGITS, ByPosition, StepModel, prompt_inputs, step_inputs
from .._model.options import Verify
from .._model.source import Source
from .._prepare.ahead import Compiled
from .._tasks.workers import offload
from .._words import quoted
from ..context import Context
from ..errors import InputError, ModelError, UnsupportedError
from ..graph import Graph
from ..tensor import TensorInfo
from ._config import Config
from ._decoder import Decoder, KVTensor, Step
from ._prepare import prepare_step
from ._sampler import Sampling
from ._settings import LoadSettings
from ._tokenizer import TextFiles

#: Every token costs time for the whole context, however little of it is in use.
_USUAL_LENGTH = 2048
_PROMPT_CHUNK = 32
_LARGEST_BINARY = 2 << 30

C = TypeVar("C", Context, Compiled)


class Export:
    """A language model's ONNX file at `path`, with the settings in its `folder`'s JSON files.

    Those are its longest context, its sliding window, its first and stop tokens, and its default
    way to choose tokens. The constructor blocks while it reads them, and does not read the ONNX
    file.
    """

    def __init__(self, path: Path, folder: Path) -> None:
        self.path, config = path, Config.read(folder / "config.json")
        self.longest = config.get("max_position_embeddings", int, config.get("n_positions", int, 0))
        slides = config.get("use_sliding_window", bool, True)
        self.window = max(config.get("sliding_window", int, 0), 0) if slides else 0
        self.bos = next(iter(config.each("bos_token_id", int)), None)
        generation = Config.read_if_there(folder / "generation_config.json")
        self.stop_tokens = frozenset(
            token for each in (config, generation) for token in each.each("eos_token_id", int)
        )
        self.text = TextFiles(folder, folder / "tokenizer.json", _sampling(generation))


def _sampling(generation: Config) -> Sampling:
    """Read how to choose tokens from generation_config.json, with transformers' defaults."""
    top_k, top_p = generation.get("top_k", int, 50), generation.get("top_p", float, 1)
    samples = generation.get("do_sample", bool, False)
    return Sampling(
        max(generation.get("temperature", float, 1), 0) if samples else 0,
        max(top_k, 0) or None if samples else None,
        top_p if samples and 0 < top_p < 1 else None,
        generation.positive("repetition_penalty", 1),
    )


def _check_fits_a_device(path: Path) -> None:
    """Raise `ModelError` if the ONNX model at `path` has more weights than an NPU can load.

    That spares the minutes which the compiler would spend on it. This blocks.
    """
    source = Source.of_file(path)
    with source.open() as view:
        if recognise(view, source.label, None) != "ONNX":
            return
        with reading(view, source.label) as model:
            size = weight_bytes(model)
    if size > _LARGEST_BINARY:
        raise ModelError(
            f"the weights of {path} take {size / 2**30:.1f} GiB on the NPU, which loads at most "
            f"{_LARGEST_BINARY >> 30} GiB as one binary. Use a smaller model, or this one's AI Hub "
            "bundle, which is quantized and split into parts."
        )


async def load_export(export: Export, settings: LoadSettings, stack: AsyncExitStack) -> Decoder:
    """Compile and load an ONNX language model, once for prompts and once for single tokens.

    `export` has the model's file and configuration, and `settings` has the backend to load on and
    the user's arguments. The result holds both graphs, ready to generate with. Closing `stack`
    frees them.
    """
    with limited(settings.limit, f"the load of {settings.name}"):
        model = await step_model(export, settings.context_length, settings.backend.info.name)

    async def load(dims: dict[str, int], verify: Verify, replaced: Context | None) -> Context:
        if replaced:
            await replaced.aclose()
        return await settings.load(model.onnx, stack, dims=dims, verify=verify)

    contexts = await checked_steps(model, settings.model_options.verify, load)
    graphs = {chunk_length: context.graph() for chunk_length, context in contexts.items()}
    kv_tensors = [KVTensor(one.past, one.new, 2) for one in model.cache]
    steps = steps_of(export.path, graphs, model.tables, model.length)
    return decoder_of(steps, kv_tensors, model.length, export.stop_tokens, settings)


async def step_model(export: Export, context_length: int | None, backend: str) -> StepModel:
    """Edit an ONNX language model into one forward pass with a KV cache of fixed size.

    The result is the edited model, not yet compiled. `context_length` is the most tokens that it
    takes, and one that the model cannot take raises `InputError`. None means the model's own limit,
    up to 2,048, or its sliding window if that is shorter and the export's masks do not apply it.
    `backend` is the backend's name. If it is "htp", a model with more weights than an NPU can load
    raises `ModelError`.
    """
    length = context_length or min(export.longest or _USUAL_LENGTH, _USUAL_LENGTH)
    if not 2 <= length <= (export.longest or length):
        raise InputError(
            f"context_length is {length}, and {export.path} takes from 2 to "
            f"{export.longest or 'any number of'} tokens. Leave it out, or give one of those."
        )
    if backend == "htp":
        await offload(_check_fits_a_device, export.path)
    model = await prepare_step(
        export.path, length, export.window, export.bos, export.text.tokenizer
    )
    if context_length and model.length < length:
        raise InputError(
            f"context_length is {length}, and {export.path} takes from 2 to {model.length} tokens: "
            "its config.json gives a sliding window, and no mask in the export is seen to slide. "
            "Leave it out, or export the model again with a newer optimum."
        )
    return model


async def checked_steps(
    model: StepModel,
    verify: Verify,
    make: Callable[[dict[str, int], Verify, C | None], Awaitable[C]],
) -> dict[int, C]:
    """Compile and check a language model twice: for single tokens, and for chunks of a prompt.

    A chunk has 32 tokens, or a quarter of the context if that is less. If that comes to one token,
    the model is compiled just once.

    The caller's `make` does the compiling, and this returns what it gave, keyed by the number of
    new tokens in a call. ``make(dims, verify, replaced)`` compiles `model` with the values `dims`
    for its open dimensions, and checks its accuracy as that `verify` says. It gets the user's
    `verify`, or inputs from the model's sample prompt if that is None or True.

    `replaced` is usually None. But the check on chunks sees more tokens, and may move a node to the
    host that the check on single tokens let pass. The graph for single tokens is then made again,
    and checked on those tokens too. In that call `replaced` is its first result, for `make` to
    free.
    """
    length = model.length
    prompt_chunk = min(_PROMPT_CHUNK, max(length // 4, 1))
    uses_prompt = verify is None or verify is True
    made: dict[int, C] = {}

    async def add(chunk: int, to_check: Callable[[StepModel, int], list[Tensors]], of: int) -> None:
        dims = {"chunk_length": chunk, "cache_length": length - chunk, "length": length}
        inputs = await offload(to_check, model, of) if uses_prompt else verify
        made[chunk] = await make(dims, inputs, made.get(chunk))

    for chunk_length in sorted({1, prompt_chunk}):
        await add(chunk_length, _inputs_to_check, chunk_length)
    if uses_prompt and _moved(made[prompt_chunk]) - _moved(made[1]):
        # The prompt's step was checked on more tokens, and one of them showed a fault. Check the
        # single token's step on those too.
        await add(1, _token_by_token, prompt_chunk)
    return made


def steps_of(
    path: Path, graphs: Mapping[int, Graph], tables: ByPosition, length: int
) -> list[Step]:
    """Wrap each loaded graph of a language model as a `Step`, which can also make its inputs.

    `graphs` is keyed by the number of new tokens in a call, and their context has `length` tokens.
    `tables` holds the inputs that depend only on position, such as RoPE's. If an input or output
    other than the logits is quantized, this raises `UnsupportedError`, in which `path` names the
    model.
    """
    steps = []
    for chunk_length, graph in graphs.items():
        check_unquantized(path, [*graph.inputs.values(), *graph.outputs.values()])
        inputs = functools.partial(
            stored_step_inputs, graph, tables, chunk_length, length - chunk_length
        )
        steps.append(Step(graph, chunk_length, length - chunk_length, inputs))
    return steps


def decoder_of(
    steps: list[Step], cache: list[KVTensor], length: int, ends: frozenset[int], load: LoadSettings
) -> Decoder:
    """Put an ONNX language model's loaded graphs and its limits together as a `Decoder`.

    `steps` has a forward pass for each size that was compiled. `cache` names the tensors of the KV
    cache, and `length` is the context length. Each token in `ends` stops a generation, and `load`
    gives the name and the priority.
    """
    vocab_size = steps[-1].graph.outputs[LOGITS].shape[-1]
    return Decoder(load.name, steps, cache, vocab_size, length, ends, load.priority)


def _starts(model: StepModel, chunk_length: int) -> tuple[int, int]:
    """The two positions at which a language model's graph for `chunk_length` new tokens is checked.

    They are token positions in the sample prompt that `model` carries for accuracy checks. The
    first is 0, where activations are largest. The second is later, so that the KV cache is read.
    """
    return 0, min(model.prompt.cached, model.length - chunk_length)


def _inputs_to_check(model: StepModel, chunk_length: int) -> list[Tensors]:
    """Make the inputs of the two calls on which a language model's accuracy is checked.

    Each call takes `chunk_length` new tokens of the sample prompt that `model` carries. One is at
    the prompt's start, and the other is later, with the tokens before it in the KV cache.
    """
    return [
        prompt_inputs(model, at, chunk_length, chunk_length, model.length)
        for at in _starts(model, chunk_length)
    ]


def _token_by_token(model: StepModel, chunk_length: int) -> list[Tensors]:
    """Make the inputs of many single-token calls of a language model, to check its accuracy on.

    `model` carries a sample prompt. There is a call for each token of that prompt, up to the last
    one that the graph for `chunk_length` new tokens is checked on, so that both graphs are checked
    on the same tokens. The calls share one KV cache, which can be large. Each call's mask hides the
    cached tokens from its own position on.
    """
    filled = min(model.prompt.cached, model.length - 1)
    first = prompt_inputs(model, filled, 1, 1, model.length)
    past = {name: first[name] for name in model.prompt.past}
    ids = model.prompt.ids[: _starts(model, chunk_length)[1] + chunk_length]
    steps = []
    for at, token in enumerate(ids):
        given = step_inputs(model.tables, [token], min(at, filled), 1, model.length - 1) | past
        steps.append({n: given[n].astype(dtype, copy=False) for n, dtype in model.dtypes.items()})
    return steps


def _moved(step: Context | Compiled) -> set[str]:
    """The names of the nodes that the accuracy check moved to the host when `step` was compiled.

    `step` is one compiled or loaded graph of a language model. The set is empty if it was not
    checked.
    """
    return {one.node for one in step.accuracy.moved} if step.accuracy else set()


def check_unquantized(path: Path, infos: Sequence[TensorInfo]) -> None:
    """Raise `UnsupportedError` if any tensor in `infos` is quantized, other than the logits.

    `infos` are the inputs and outputs of the ONNX language model at `path`. Generation passes their
    values to and from the device without converting them.
    """
    if codes := [info.name for info in infos if info.quantization and info.name != LOGITS]:
        raise UnsupportedError(
            f"{path} has quantized inputs or outputs: {quoted(codes)}. Give the float export, or "
            "leave the cache, the mask and RoPE out when you quantize it."
        )


def stored_step_inputs(
    graph: Graph,
    tables: ByPosition,
    chunk_length: int,
    cache_length: int,
    ids: Sequence[int],
    position: int,
) -> dict[str, Array]:
    """Make the inputs of one call of a language model's `graph`, except its KV cache.

    The call runs the tokens `ids`, of which the first is at `position`. The graph takes
    `chunk_length` new tokens and `cache_length` cached ones, and `tables` holds its inputs that
    depend only on position. The arrays have the dtypes that the device reads.
    """
    infos = graph.inputs
    given = step_inputs(tables, ids, position, chunk_length, cache_length)
    return {
        name: array.astype(infos[name].storage_dtype, copy=False)
        for name, array in given.items()
        if name in infos
    }
