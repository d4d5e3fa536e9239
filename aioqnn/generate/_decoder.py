"""A loaded language model, whichever kind of folder it came from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._execute.arrays import Array
from .._runtime.choices import Priority
from ..graph import Graph


class Slot(NamedTuple):
    """One tensor of the cache: the input that holds the past, and the output with what is new.

    Along `axis`, both have one *column* for each token.
    """

    past: str
    new: str
    axis: int


class Step(NamedTuple):
    """A graph that takes up to `width` new tokens, after up to `capacity` cached ones.

    It is called with ``raw=True``. Its logits have a row for each of `width`, or only the last
    real one. `inputs` gives all but the cache, for some tokens and the position of the first.
    """

    graph: Graph
    width: int
    capacity: int
    inputs: Callable[[Sequence[int], int], dict[str, Array]]
    headless: Graph | None = None  # the same without logits, if that is less work


class Decoder(NamedTuple):
    name: str
    steps: Sequence[Step]
    slots: Sequence[Slot]
    vocab_size: int
    context_length: int
    stop_tokens: frozenset[int]
    priority: Priority

    def step_for(self, cached: int, waiting: int) -> Step:
        """The narrowest that takes all that wait, or else the widest; then the shortest."""
        return min(
            (step for step in self.steps if step.capacity >= cached),
            key=lambda step: (-min(step.width, waiting), step.width, step.capacity),
        )
