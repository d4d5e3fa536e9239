"""A loaded language model, whichever kind of folder it came from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._execute.arrays import Array
from .._runtime.choices import Priority
from ..graph import Graph


class KVTensor(NamedTuple):
    """One tensor of the cache: the input that holds the past, and the output with what is new.

    Along `axis`, both have one *column* for each token.
    """

    past: str
    new: str
    axis: int
    #: Where the new columns start in `new`. It is 0 unless the graph also gives the old ones back.
    first: int = 0


class Step(NamedTuple):
    """A graph that takes up to `chunk_length` new tokens after up to `cache_length` cached ones.

    It is called with ``raw=True``. Its logits have a row for each place in the chunk, or only for
    the last real token. `inputs` takes a chunk's ids and the position of the first, and gives every
    input except the cache.
    """

    graph: Graph
    chunk_length: int
    cache_length: int
    inputs: Callable[[Sequence[int], int], dict[str, Array]]
    without_logits: Graph | None = None  # the same without logits, if that is less work


class Decoder(NamedTuple):
    name: str
    steps: Sequence[Step]
    kv_tensors: Sequence[KVTensor]
    vocab_size: int
    context_length: int
    stop_tokens: frozenset[int]
    priority: Priority
    performance: str | None = None  # the mode that its folder asks for while it works

    def step_for(self, cached: int, waiting: int) -> Step:
        """Choose the step for `waiting` new tokens that follow `cached` ones.

        It has the shortest chunk that holds them all, or else the longest chunk. Among equals it
        has the shortest cache.
        """
        return min(
            (step for step in self.steps if step.cache_length >= cached),
            key=lambda step: (
                -min(step.chunk_length, waiting),
                step.chunk_length,
                step.cache_length,
            ),
        )
