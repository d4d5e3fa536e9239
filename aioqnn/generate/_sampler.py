"""Chooses a language model's next token from its logits, by temperature, top-k and top-p."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from .._model.arrays import Array
from ..errors import InputError


class Sampler:
    """Chooses a token id from logits at random. Pass it as `sample` to `Session.generate`.

    The logits are divided by `temperature`, where 0 always takes the likeliest token. Of the
    `top_k` likeliest, it draws among the fewest whose probability adds up to `top_p`. With a
    `seed`, its choices repeat from run to run.
    """

    def __init__(
        self,
        temperature: float = 1.0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not (isinstance(temperature, float | Real) and 0 <= temperature < math.inf):
            raise InputError(f"temperature is {temperature!r}. Give a number of 0 or more.")
        if top_k is not None and not (isinstance(top_k, int | Integral) and top_k > 0):
            raise InputError(f"top_k is {top_k!r}. Give a whole number above 0, or None.")
        if top_p is not None and not (isinstance(top_p, float | Real) and 0 < top_p <= 1):
            raise InputError(f"top_p is {top_p!r}. Give a number above 0 and up to 1, or None.")
        if seed is not None and not (isinstance(seed, int | Integral) and seed >= 0):
            raise InputError(f"seed is {seed!r}. Give a whole number of 0 or more, or None.")
        self._temperature: float = temperature
        self._top_k: int | None = top_k
        self._top_p: float | None = top_p
        self._random: np.random.Generator = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        if not self._temperature or self._top_k == 1:
            return int(logits.argmax())
        ids = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            ids = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p is not None and self._top_p < 1:
            total = weights.sum()
            # Those below this add up to less than what is cut, and sorting them all is slow.
            likely = np.flatnonzero(weights >= total * (1 - self._top_p) / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(weights[order].cumsum(), total * self._top_p) + 1]
            ids, weights = ids[kept], weights[kept]
        ends = weights.cumsum()
        return int(ids[np.searchsorted(ends, self._random.random() * ends[-1], "right")])


class Sampling(NamedTuple):
    """The settings for choosing tokens, from a model's configuration files or from a request.

    The logits are divided by `temperature`, where 0, the default, always takes the likeliest token.
    `top_k` and `top_p` limit the draw to the likeliest tokens, by count and by total probability. A
    `repetition_penalty` over 1 makes the tokens that the text already has less likely. With a
    `seed`, the choices repeat from run to run.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    seed: int | None = None

    def changed(self, **given: Any) -> "Sampling":
        """Copy these settings, and replace those for which `given` has a value other than None."""
        return self._replace(**{name: one for name, one in given.items() if one is not None})

    def sampler(self, tokens: Sequence[int]) -> Callable[[Array], int]:
        """Make a function that chooses a token id from logits by these settings.

        The repetition penalty applies to the ids in `tokens`. Pass the session's own list, so that
        it sees new ones. Unless the penalty is 1, the function changes its logits in place.
        """
        sample = Sampler(self.temperature, top_k=self.top_k, top_p=self.top_p, seed=self.seed)
        if (penalty := self.repetition_penalty) == 1:
            return sample

        def penalised(logits: Array) -> int:
            seen = np.asarray(tokens)
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
            return sample(logits)

        return penalised
