"""The kinds of model that ``aioqnn serve`` knows: how each is recognised, and how it is opened.

A new kind needs a word in `recognise`, and an entry in `TASKS`.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aioqnn
from aioqnn._prepare import hub
from aioqnn._serve.limits import Limits
from aioqnn._serve.models import Served
from aioqnn._serve.oip.models import ServedGraph
from aioqnn._serve.openai.models import (
    LanguageModel,
    ServedEmbedder,
    ServedGenerator,
    ServedTranscriber,
)
from aioqnn.cli import running, terminal
from aioqnn.embed import Embedder, open_embedder
from aioqnn.embed._embedder import NoPoolingError
from aioqnn.generate._compiled import MANIFEST
from aioqnn.generate._config import Config
from aioqnn.generate._folders import genie_config

#: The files from which `recognise` tells a model's task. It downloads them from the hub.
_CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    "genie_config.json",
    "modules.json",
    "1_Pooling/config.json",
]


class Wanted(NamedTuple):
    """One model that ``aioqnn serve`` was asked to serve: the one at `path`, under `name`.

    `task` is its kind: "infer" for plain tensors, "generate", "embed" or "transcribe". `arguments`
    are the keyword arguments of `Backend.load` for it. `graph`, `pooling` and `context_length` are
    the values of the options of those names, or None. `pooling_is_own` says that --pooling was
    typed after this model's name, and so replaces a pooling that the model's files give.
    """

    name: str
    path: Path
    task: str
    arguments: dict[str, Any]
    graph: str | None
    pooling: Any
    pooling_is_own: bool
    context_length: int | None

    def only(self, *keys: str) -> dict[str, Any]:
        """The keyword arguments with which to open this model by `open_generator` or the like.

        They are those that all such functions take: name, progress, priority, fallback, verify and
        rewrite. `keys` names further options of the model's load to include, such as "dims".
        """
        taken = "priority", "fallback", "verify", "rewrite", *keys
        chosen = {key: self.arguments[key] for key in taken}
        return {"name": self.name, "progress": terminal.tell_step, **chosen}


def recognise(path: Path, has_pooling: bool = False) -> str:
    """Tell the kind of model at `path`: "generate", "embed", "transcribe" or "infer".

    It goes by the configuration files in a model's folder. "infer" is for any model that just takes
    and returns tensors. With `has_pooling`, which says that the user gave --pooling, a folder that
    nothing else identifies is an embedding model. This blocks, and for an ``hf://`` name it may
    download a few small files.
    """
    with suppress(aioqnn.ModelError):  # it is a file, or its load will say what is wrong
        if (
            path.suffix.lower() == ".onnx"
            or not (folder := hub.local_folder(path, _CONFIG_FILES)).is_dir()
        ):
            return "infer"
        if (folder / "modules.json").exists() or (folder / "1_Pooling").exists():
            return "embed"
        if "no_timestamps_token_id" in Config.read_if_there(folder / "generation_config.json"):
            return "transcribe"
        config = Config.read_if_there(folder / "config.json")
        # optimum marks its exports of sentence-transformers models so, and writes no modules.json.
        if config.get("export_model_type", str, "") == "transformer":
            return "embed"
        classes = config.each("architectures", str)
        if any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes):
            return "generate"
        if genie_config(folder) is not None or (folder / MANIFEST).exists():
            return "generate"
        if has_pooling:
            return "embed"
    return "infer"


async def _open_graph(backend: aioqnn.Backend, wanted: Wanted, _: Limits) -> aioqnn.Graph:
    context = await backend.load(
        wanted.path, name=wanted.name, progress=terminal.tell_step, **wanted.arguments
    )
    return running.chosen_graph(context, wanted.path, wanted.graph)


async def _open_generator(backend: aioqnn.Backend, wanted: Wanted, limits: Limits) -> LanguageModel:
    generator = await aioqnn.open_generator(
        wanted.path, backend=backend, context_length=wanted.context_length, **wanted.only()
    )
    return await LanguageModel.of(generator, limits.cache_memory)


async def _open_embedder(backend: aioqnn.Backend, wanted: Wanted, _: Limits) -> Embedder:
    opening = partial(open_embedder, wanted.path, backend=backend, **wanted.only("dims"))
    if wanted.pooling and not wanted.pooling_is_own:
        # A pooling for all models must not replace the one that a model was trained with.
        with suppress(NoPoolingError):
            return await opening()
    return await opening(pooling=wanted.pooling)


async def _open_transcriber(
    backend: aioqnn.Backend, wanted: Wanted, _: Limits
) -> aioqnn.Transcriber:
    return await aioqnn.open_transcriber(wanted.path, backend=backend, **wanted.only())


class Task(NamedTuple):
    """One kind of model to serve, such as a language model or an embedding model.

    `served` is the server's class for such a model. `open` loads one, given the backend, the model
    that was asked for and the server's limits. It returns the object that `served` runs, such as a
    `Graph`, which stays open until the `Backend` closes.
    """

    served: type[Served[Any]]
    open: Callable[[aioqnn.Backend, Wanted, Limits], Awaitable[Any]]


TASKS = {
    "infer": Task(ServedGraph, _open_graph),
    "generate": Task(ServedGenerator, _open_generator),
    "embed": Task(ServedEmbedder, _open_embedder),
    "transcribe": Task(ServedTranscriber, _open_transcriber),
}
