"""Describes a loaded language model in the same way, whichever kind of folder it came from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._model.arrays import Array
from .._runtime.choices import Priority
from ..graph import Graph


class KVTensor(NamedTuple):
    """Names one tensor of a language model's KV cache, which holds one layer's keys or values.

    `past` is the input that takes those of the cached tokens, and `new` is the output that gives
    those of the new tokens. Both have an entry for each token along `axis`. The new entries start
    at index `first` of the output, which is 0 unless the graph also gives the old ones back.
    """

    past: str
    new: str
    axis: int
    first: int = 0


class Step(NamedTuple):
    """One forward pass of a language model, as a `graph` of fixed sizes.

    It takes a *chunk* of up to `chunk_length` new tokens, after up to `cache_length` cached ones.
    The graph is executed with ``raw=True``, so its arrays are not quantized or dequantized on the
    way. Its logits have a row for each place in the chunk, or only for the last token before any
    padding.

    `inputs` is a function. It takes a chunk's token ids and the position of the first, and returns
    every input of the graph except the KV cache. `without_logits` is a cheaper graph that only
    gives the new keys and values, if there is one.
    """

    graph: Graph
    chunk_length: int
    cache_length: int
    inputs: Callable[[Sequence[int], int], dict[str, Array]]
    without_logits: Graph | None = None


class Decoder(NamedTuple):
    """A loaded language model or Whisper decoder: its graphs, KV cache tensors and limits.

    `name` labels its spans and errors. `steps` has a forward pass for each size that it was
    compiled in, and `kv_tensors` names the inputs and outputs of its KV cache. It knows
    `vocab_size` tokens, and holds at most `context_length` at once. An id in `stop_tokens` ends a
    generation. `priority` is that of its calls, and `performance` is the NPU's performance mode
    that its folder asks for while it works, if any.
    """

    name: str
    steps: Sequence[Step]
    kv_tensors: Sequence[KVTensor]
    vocab_size: int
    context_length: int
    stop_tokens: frozenset[int]
    priority: Priority
    performance: str | None = None

    def step_for(self, cached: int, waiting: int) -> Step:
        """Choose the forward pass to run next, for `waiting` new tokens after `cached` ones.

        Each pass is a graph that takes a fixed number of new tokens, and a KV cache of fixed
        length. Among those with room for the cached tokens, the result is the smallest that takes
        all the new ones in one call, or else the one that takes the most. Among equals it has the
        shortest cache.
        """
        if len(self.steps) == 1:
            return self.steps[0]
        return min(
            (step for step in self.steps if step.cache_length >= cached),
            key=lambda step: (
                -min(step.chunk_length, waiting),
                step.chunk_length,
                step.cache_length,
            ),
        )
