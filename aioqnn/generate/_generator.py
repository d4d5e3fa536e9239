"""`open_generator` loads a language model, and gives a `Generator` that makes sessions for it."""

import os
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from .._borrowing import borrow, limited
from .._model.options import Fallback, ModelOptions
from .._opening import Closable, opener
from .._prepare.progress import Progress
from .._runtime.choices import Priority, ProfileLevel, count_of
from .._tasks.workers import offload
from ..backend import Backend
from ..graph import Graph
from ..signal import CancelToken
from ._arguments import MOST_CONTEXT
from ._cache import size_of
from ._compiled import CompiledExport, load_compiled, unpacked
from ._decoder import Decoder
from ._export import Export, load_export
from ._folders import find_model
from ._genie import load_bundle
from ._session import Session
from ._settings import LoadSettings, check_load
from ._tokenizer import LazyTokenizer, Tokenizer

if TYPE_CHECKING:
    from ..options import Options


class Generator(Closable):
    """A language model that is ready to run. It comes from `open_generator`.

    It holds the loaded graphs and the tokenizer. To generate text, start a conversation with
    `session`.
    """

    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        profile: ProfileLevel | None,
        tokenizer: LazyTokenizer,
    ) -> None:
        self._backend, self._decoder, self._profile = backend, decoder, profile
        self._tokenizer = tokenizer

    @property
    def context_length(self) -> int:
        """The most tokens that a session can hold, counting both prompts and answers."""
        return self._decoder.context_length

    @property
    def vocab_size(self) -> int:
        return self._decoder.vocab_size

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The token ids that end a generation by default, from the model's configuration files."""
        return self._decoder.stop_tokens

    @property
    def session_bytes(self) -> int:
        """The bytes of memory that one session's KV cache takes."""
        return size_of(self._decoder)

    def session(self) -> Session:
        """Start an empty conversation. Sessions share the weights, but not their KV caches."""
        return Session(self._backend, self._decoder, self._profile, self._tokenizer)

    def __repr__(self) -> str:
        return f"<Generator {self._decoder.name!r}: {self.context_length} tokens>"


async def tokenizer_of(generator: Generator) -> Tokenizer:
    return await offload(generator._tokenizer.get)  # noqa: SLF001


def graphs_of(generator: Generator) -> list[Graph]:
    return [step.graph for step in generator._decoder.steps]  # noqa: SLF001


@opener
async def open_generator(
    stack: AsyncExitStack,
    /,
    folder: str | os.PathLike[str],
    *,
    backend: str | os.PathLike[str] | Backend = "htp",
    context_length: int | None = None,
    priority: Priority = "normal",
    profile: ProfileLevel | None = None,
    soc: int | str | None = None,
    name: str | None = None,
    fallback: Fallback = "cpu",
    verify: bool | None = None,
    rewrite: bool = True,
    options: "Options | None" = None,
    progress: Progress | None = None,
    timeout: float | None = None,
    cancel: CancelToken | None = None,
) -> Generator:
    """Load a language model, for the length of a block or, if awaited, until `aclose`.

        async with aioqnn.open_generator("llama/", priority="low") as model:
            async with model.session().chat([{"role": "user", "content": "Hello"}]) as reply:
                async for text in reply:
                    ...

    `folder` holds an ONNX export with a KV cache, or what ``aioqnn compile`` made of one, which may
    be zipped. Or it holds an AI Hub bundle: context binaries that were made for Genie, Qualcomm's
    runtime for language models. It may also be the path of one ONNX file in such a folder, or start
    with ``hf://``. `context_length` is the most tokens that a session holds, up to 131,072. It
    defaults to the length that the model was compiled for, or for ONNX to the model's own limit, up
    to 2,048. `name` labels spans and errors, and defaults to the folder's.

    The other arguments are those of `open_graph`. `backend` and `soc` say where the model runs, and
    `priority` and `profile` apply to its calls. `fallback`, `verify` and `rewrite` say how ONNX is
    compiled and checked, and `options` holds the backend's settings. `progress` is called with the
    name of each step of the load, and `timeout` (in seconds) and `cancel` end the load. Callers do
    not pass `stack`, which the decorator supplies to close the model.
    """
    model_options = ModelOptions(fallback, verify, rewrite)
    label, limit = check_load(
        folder, name, priority, profile, model_options, progress, timeout, cancel
    )
    length = count_of("context_length", context_length, 0, MOST_CONTEXT) or None
    with limited(limit, f"finding {label}"):
        found = await offload(find_model, await unpacked(folder, stack))
    opened = await stack.enter_async_context(borrow(backend, soc, limit))
    settings = LoadSettings(
        opened, label, length, priority, model_options, options, limit, progress
    )
    if isinstance(found, CompiledExport):
        decoder = await load_compiled(found, settings, stack)
    elif isinstance(found, Export):
        decoder = await load_export(found, settings, stack)
    else:
        decoder = await load_bundle(found, settings, stack)
    tokenizer = LazyTokenizer(label, found.text)
    stack.callback(tokenizer.close)
    return Generator(opened, decoder, profile, tokenizer)
