"""Runs a session's tokens through a language model's graphs, and owns their KV cache."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from .._borrowing import limited
from .._execute.prebound import PreboundInputs
from .._model.arrays import Array
from .._model.decoder import LOGITS
from .._runtime.choices import ProfileLevel, priority_of
from .._tasks.workers import compute_to_end, offload
from .._telemetry.generation import GenerationRecord
from ..backend import Backend
from ..graph import Graph, wait_for_abandoned_calls
from ..signal import CancelToken
from ._cache import Cache, size_of
from ._decoder import Decoder, Step
from ._logits import LogitsReader


async def cache_array(backend: Backend, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Allocate an array for a KV cache, in memory that is shared with the device if possible.

    If the driver of `backend` cannot give that much, the array is ordinary memory, which calls
    copy. Its values are not set.
    """
    try:
        return np.asarray(await backend.shared_array(shape, dtype))
    except MemoryError:  # the driver's blocks end at 2 GiB, and its memory can run out
        return np.empty(shape, dtype)


class Stepper:
    """Runs one sequence of tokens through a language model, and keeps the sequence's KV cache.

    Its `logits` method takes the tokens so far, and makes as many calls of the model's graphs as
    the new ones need. The cache is allocated on first use.
    """

    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        profile: ProfileLevel | None,
        encoded: Mapping[str, Array] | None = None,
    ) -> None:
        """Start an empty sequence of tokens for `decoder`, a model that is loaded on `backend`.

        `profile` is passed to each `Graph.execute`, and says whether and how finely it is profiled.
        For Whisper, `encoded` holds the encoder's results by the names of the decoder's inputs.
        Every call takes those arrays, and their owner may refill them.
        """
        self._backend, self._decoder, self._profile = backend, decoder, profile
        self._encoded = encoded or {}
        self._cache: Cache | None = None
        self._reader: Graph | None = None  # a cancelled call of this may still be reading the cache
        self._prebound: tuple[Graph, PreboundInputs] | None = None
        self.running = False
        self._logits = {
            graph: LogitsReader(graph.outputs[LOGITS], decoder.vocab_size)
            for graph, *_ in decoder.steps
        }

    @property
    def cached(self) -> int:
        return self._cache.length if self._cache else 0

    def forget_past(self, length: int) -> None:
        """Keep at most the first `length` tokens in the KV cache."""
        if self._cache is not None:
            self._cache.length = min(self._cache.length, length)

    async def logits(
        self, tokens: Sequence[int], limit: CancelToken | None, record: GenerationRecord | None
    ) -> Array:
        """Give the logits of the token that follows `tokens`, the whole sequence so far.

        They are a row of float16 or float32, which the caller may change. The next call may write
        over it.

        This runs those that are not in the KV cache yet, and always the last one. The cached tokens
        are taken to be the start of `tokens`, with no check. `limit`, if given, cancels the calls,
        and `record`, if given, has the span that they belong to.
        """
        self.running = True
        try:
            if self._cache is None:
                buffer = await cache_array(self._backend, (size_of(self._decoder),), np.uint8)
                self._cache = await offload(Cache, self._decoder, buffer)
            self.forget_past(len(tokens) - 1)
            while (logits := await self._step(self._cache, tokens, limit, record)) is None:
                pass
            return logits
        finally:
            self.running = False

    def _inputs(
        self, graph: Graph, step: Step, fresh: Mapping[str, Array], past: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Gather the inputs, by name, for one call of a language model's `graph`.

        `step` describes the forward pass that the graph runs, such as how many new tokens it takes.
        `fresh` holds the new tokens' inputs, and `past` the KV cache. For Whisper, the encoder's
        results are added.

        Calls of a single token reuse one `PreboundInputs`, a dict whose arrays are checked once and
        then overwritten in place. Calls of several tokens get a plain dict, since a
        `PreboundInputs` would keep their large output buffers alive.
        """
        if step.chunk_length > 1:
            return {**fresh, **past, **self._encoded}
        if self._prebound is None or self._prebound[0] is not graph:
            copies = {name: array.copy() for name, array in fresh.items()}
            self._prebound = graph, PreboundInputs({**copies, **past, **self._encoded})
        inputs = self._prebound[1]
        for name, array in fresh.items():
            inputs[name][...] = array
        return inputs

    async def _step(
        self,
        cache: Cache,
        tokens: Sequence[int],
        limit: CancelToken | None,
        record: GenerationRecord | None,
    ) -> Array | None:
        """Make one call of the model, on the next of the `tokens` that the KV `cache` lacks.

        `tokens` is the whole sequence so far. The call takes as many as one graph can, and adds
        them to the cache. It returns the next token's logits if those were the last, and otherwise
        None. `limit` cancels the call, and `record` is the span that it belongs to. The device only
        reads the cache, so a cancelled call does no harm.
        """
        if self._reader is not None:
            with limited(limit or CancelToken(), f"the call to {self._decoder.name}"):
                await wait_for_abandoned_calls(self._reader)
        decoder, position = self._decoder, cache.length
        step = decoder.step_for(position, waiting := len(tokens) - position)
        ids, is_last = tokens[position : position + step.chunk_length], waiting <= step.chunk_length
        if cache.is_slow_to_arrange(step):
            past = await compute_to_end(cache.arrange, step, priority=priority_of(decoder.priority))
        else:
            past = cache.arrange(step)
        graph = step.graph if is_last else step.without_logits or step.graph
        inputs = self._inputs(graph, step, step.inputs(ids, position), past)
        call = graph.execute(inputs, raw=True, cancel=limit, profile=self._profile)
        self._reader = graph
        outputs = await (record.step(call) if record else call)
        self._reader = None
        cache.extend(outputs, len(ids))
        if not is_last:
            return None
        return self._logits[graph](outputs[LOGITS], len(ids))
