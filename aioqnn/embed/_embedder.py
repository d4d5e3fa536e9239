"""`open_embedder` loads a text embedding model, and its `Embedder` turns texts into vectors."""

import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

import numpy as np

from .._borrowing import limited
from .._model.arrays import Array
from .._model.options import Fallback, ModelOptions
from .._opening import Closable, opener
from .._prepare.progress import Progress
from .._runtime.choices import Priority, ProfileLevel
from .._shortcut import open_graph
from .._tasks.workers import offload
from .._words import quoted
from ..backend import Backend
from ..errors import InputError, ModelError, UnsupportedError
from ..generate._arguments import limit_of
from ..generate._settings import check_load
from ..graph import Graph
from ..signal import CancelToken
from ._folder import Folder
from ._pooling import POOLINGS, Pooling

if TYPE_CHECKING:
    from .._model.sizes import Dims
    from ..options import Options

#: The output of an export that holds the pooling and all later stages.
_POOLED = "sentence_embedding"
_PER_TOKEN = "last_hidden_state", "token_embeddings"
_INPUTS: dict[str, Callable[[list[int]], Sequence[int]]] = {
    "input_ids": lambda ids: ids,
    "attention_mask": lambda ids: [1] * len(ids),
    "token_type_ids": lambda ids: [0] * len(ids),
    "position_ids": lambda ids: range(len(ids)),
}


class NoPoolingError(ModelError):
    """Raised when nothing says how to pool an embedding model's token vectors into one vector.

    Neither the model's folder, nor its ONNX file, nor the user has said so.
    """


class Embedder(Closable):
    """A text embedding model that is ready to run. Its `embed` turns texts into vectors.

    It comes from `open_embedder`, and holds the model's tokenizer, its `Graph`, and the way to pool
    a text's token vectors into one.
    """

    def __init__(self, folder: Folder, graph: Graph, pooling: str | None) -> None:
        self._folder, self._graph = folder, graph
        if "input_ids" not in graph.inputs or not {*graph.inputs} <= {*_INPUTS}:
            raise UnsupportedError(
                f"{folder.model} has the inputs {quoted(graph.inputs)}, and an embedding model has "
                f"only {quoted(_INPUTS)}. Export it with --task feature-extraction."
            )
        self._output = _output_to_read(folder, graph, pooling)
        #: The length of an export that takes only one, to which texts are padded.
        self._fixed_length = graph.inputs["input_ids"].shape[-1] or 0
        if self._fixed_length and "attention_mask" not in graph.inputs:
            raise UnsupportedError(
                f"{folder.model} takes {self._fixed_length} tokens exactly, and has no "
                "attention_mask with which to hide padding. Export it with an open length."
            )

    @property
    def max_tokens(self) -> int:
        """The most tokens that one text may have, counting special tokens such as [CLS]."""
        return min(self._folder.max_tokens, self._fixed_length or self._folder.max_tokens)

    @property
    def graph(self) -> Graph:
        """The `Graph` that runs the model.

        Use it to await `Graph.ready`, or to see from `Graph.parts` where the model's nodes run.
        """
        return self._graph

    async def embed(
        self,
        texts: Sequence[str],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
    ) -> Array:
        """Embed `texts`, and return a float32 array with one row, the vector, for each text.

            vectors = await embedder.embed(["How do I save battery?", "Dim the screen."])

        A text of more than `max_tokens` tokens raises `InputError`, unless `truncate` is true,
        which cuts it to that length. `timeout` is the limit in seconds for all the texts together,
        and `cancel` is a token that can cancel the work.
        """
        vectors, _ = await embed_counting(self, texts, truncate, limit_of(timeout, cancel))
        return vectors

    async def _vector(self, ids: list[int], limit: CancelToken | None) -> Array:
        """Run the model on one text's token `ids`, and return that text's vector.

        Unless the model does so itself, its token vectors are pooled into one, which is normalized
        if the folder's modules.json lists a Normalize stage or is missing. The vector is cut to the
        folder's ``truncate_dim``, if it has one. `limit` is a `CancelToken` that cancels the call
        or times it out, or None. Each text gets a call of its own, so that a more urgent call waits
        for one text at most.
        """
        inputs = {}
        for name, info in self._graph.inputs.items():
            inputs[name] = np.zeros((1, self._fixed_length or len(ids)), info.dtype)
            inputs[name][0, : len(ids)] = _INPUTS[name](ids)
        outputs = await self._graph.execute(inputs, cancel=limit)
        vector: Array = outputs[self._output][0].astype(np.float32, copy=False)
        if self._output == _POOLED:
            return vector[: self._folder.dimensions]
        vector = np.concatenate(
            [POOLINGS[one](vector[: len(ids)]) for one in self._folder.poolings]
        )
        if self._folder.normalizes:
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return vector[: self._folder.dimensions]

    def __repr__(self) -> str:
        return f"<Embedder {self._folder.name!r}: texts of {self.max_tokens} tokens>"


async def embed_counting(
    embedder: Embedder, texts: Sequence[str], truncate: bool, limit: CancelToken | None
) -> tuple[Array, int]:
    """Embed `texts`, and return an array with a row for each, and their total number of tokens.

    With `truncate`, a text that is too long for the model is cut, and otherwise it raises
    `InputError`. `limit` is a `CancelToken` that cancels the work or times it out.
    """
    if isinstance(texts, str | bytes) or not hasattr(texts, "__len__"):
        raise InputError(
            f"texts is a {type(texts).__name__}. Give a list of strings, even for one."
        )
    folder = embedder._folder  # noqa: SLF001
    with limited(limit or CancelToken(), f"the call to {folder.name}"):
        encoded = await offload(folder.encode, list(texts), embedder.max_tokens, truncate)
    vectors = [await embedder._vector(ids, limit) for ids in encoded]  # noqa: SLF001
    if not vectors:
        output = embedder._output  # noqa: SLF001
        size = embedder.graph.outputs[output].shape[-1] or 0
        size *= output == _POOLED or len(folder.poolings)
        return np.empty((0, size), np.float32)[:, : folder.dimensions], 0
    return np.array(vectors, np.float32), sum(map(len, encoded))


def _output_to_read(folder: Folder, graph: Graph, pooling: str | None) -> str:
    if _POOLED in graph.outputs and pooling is None:
        return _POOLED
    if folder.other_stages:
        raise UnsupportedError(
            f"{folder.path} has the stages {quoted(folder.other_stages)} after its pooling, which "
            "aioqnn runs only as part of the model. Give no pooling, and export it with "
            "`optimum-cli export onnx --library-name sentence_transformers`."
        )
    if not folder.poolings:
        raise NoPoolingError(
            f"{folder.name} does not say how it pools: it has no 1_Pooling/config.json. Look that "
            'up on the model\'s page, and give it as pooling="mean" or "cls", or with --pooling.'
        )
    found = [name for name in _PER_TOKEN if name in graph.outputs] or [*graph.outputs]
    if "logits" in found or len(graph.outputs[found[0]].shape) != 3:
        raise ModelError(
            f"{folder.model} has no output with a vector for each token, such as "
            f'"{_PER_TOKEN[0]}". Export it with --task feature-extraction.'
        )
    return found[0]


@opener
async def open_embedder(
    stack: AsyncExitStack,
    /,
    folder: str | os.PathLike[str],
    *,
    pooling: Pooling | None = None,
    backend: str | os.PathLike[str] | Backend = "htp",
    priority: Priority = "normal",
    profile: ProfileLevel | None = None,
    soc: int | str | None = None,
    name: str | None = None,
    dims: "Dims | None" = None,
    fallback: Fallback = "cpu",
    verify: bool | None = None,
    rewrite: bool = True,
    options: "Options | None" = None,
    progress: Progress | None = None,
    timeout: float | None = None,
    cancel: CancelToken | None = None,
) -> Embedder:
    """Load a text embedding model, which stays open until the block ends or `aclose` is called.

        async with aioqnn.open_embedder("hf://Xenova/all-MiniLM-L6-v2", pooling="mean") as model:
            vectors = await model.embed(["How do I save battery?", "Dim the screen."])

    `folder` holds an ONNX export and its tokenizer.json, or is the path of one export in such a
    folder. `pooling` says how a text's token vectors become one vector. It replaces the folder's
    own setting, and is needed if neither the folder nor the export has one.

    The other arguments are passed to `open_graph`. `backend` and `soc` choose the backend and the
    chip. `name`, `priority` and `profile` are the model's name, its priority in the queue and how
    its calls are profiled. `dims` gives the sizes to compile, and `options` has QNN's own settings.
    `fallback` says whether nodes may run on the CPU, `verify` whether results are checked against
    the CPU's, and `rewrite` whether rewrites are applied. `progress` is told of each step of the
    load, and `timeout` (in seconds) and `cancel` can stop the load. Callers do not pass `stack`,
    which the decorator supplies to close the model.
    """
    if pooling is not None and pooling not in [*POOLINGS]:
        raise InputError(f"pooling is {pooling!r}. Give one of {quoted(POOLINGS)}, or None.")
    model_options = ModelOptions(fallback, verify, rewrite)
    label, limit = check_load(
        folder, name, priority, profile, model_options, progress, timeout, cancel
    )
    with limited(limit, f"finding {label}"):
        found = await offload(Folder, folder, label, pooling)
    opening = open_graph(
        found.model,
        backend=backend,
        profile=profile,
        soc=soc,
        name=label,
        priority=priority,
        dims=dims,
        fallback=fallback,
        verify=verify,
        rewrite=rewrite,
        options=options,
        progress=progress,
        cancel=limit,
    )
    return Embedder(found, await stack.enter_async_context(opening), pooling)
