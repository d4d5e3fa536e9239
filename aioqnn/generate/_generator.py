"""`open_generator`, and the `Generator` that it gives."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from .._borrowing import borrow
from .._model.options import Fallback, ModelOptions
from .._runtime.choices import Priority, ProfileLevel, count_of, level_of, rank_of
from .._tasks.workers import offload
from ..backend import Backend
from ..errors import InputError
from ..signal import CancelToken
from ._arguments import MOST_CONTEXT, limit_of
from ._decoder import Decoder
from ._export import Export, load_export
from ._folders import recognise
from ._genie import load_bundle
from ._session import Session
from ._settings import LoadSettings

if TYPE_CHECKING:
    from ..options import Options


class Generator:
    """A language model that is ready to run. It comes from `open_generator`."""

    def __init__(self, backend: Backend, decoder: Decoder, profile: ProfileLevel | None) -> None:
        self._backend, self._decoder, self._profile = backend, decoder, profile

    @property
    def context_length(self) -> int:
        """The most tokens that a session holds."""
        return self._decoder.context_length

    @property
    def vocab_size(self) -> int:
        return self._decoder.vocab_size

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The ids that end a generation by default, as the folder gives them."""
        return self._decoder.stop_tokens

    def session(self) -> Session:
        """An empty session. Sessions share the weights, and each has a cache of its own."""
        return Session(self._backend, self._decoder, self._profile)

    def __repr__(self) -> str:
        return f"<Generator {self._decoder.name!r}: {self.context_length} tokens>"


@asynccontextmanager
async def open_generator(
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
    timeout: float | None = None,
    cancel: CancelToken | None = None,
) -> AsyncIterator[Generator]:
    """Load a language model, for the length of the block.

        async with aioqnn.open_generator("llama/", priority="low") as model:
            async with model.session().generate(prompt_ids, max_tokens=200) as tokens:
                async for token_id in tokens:
                    ...

    `folder` holds an AI Hub bundle for Genie, or an ONNX export with a cache. `context_length` is
    the most tokens that a session holds, up to 131,072. `name` defaults to the folder's. The rest
    is as for `open_graph`.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"folder is a {type(folder).__name__}. Give the path of a folder.")
    rank_of(priority)
    level_of(profile)
    length = count_of("context_length", context_length, 0, MOST_CONTEXT) or None
    model_options = ModelOptions(fallback, verify, rewrite).checked()
    limit = limit_of(timeout, cancel) or CancelToken()
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    found = await offload(recognise, path)
    async with AsyncExitStack() as stack:
        opened = await stack.enter_async_context(borrow(backend, soc, limit))
        label = path.name if name is None else str(name)
        settings = LoadSettings(opened, label, length, priority, model_options, options, limit)
        if isinstance(found, Export):
            decoder = await load_export(found, settings, stack)
        else:
            decoder = await load_bundle(found, settings, stack)
        yield Generator(opened, decoder, profile)
