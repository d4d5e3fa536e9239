"""Computes rotary position embeddings (RoPE) in NumPy, since their angles drift in float16."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._model.arrays import Array


class Rope(NamedTuple):
    """The parameters of a rotary position embedding (RoPE).

    `frequencies` says how many radians each pair of channels turns from one position to the next.
    Its cos and sin are multiplied by `gain`.
    """

    frequencies: Array
    gain: float = 1.0

    @classmethod
    def plain(cls, pairs: int, theta: float) -> "Rope":
        return cls(theta ** (-np.arange(pairs) / pairs))

    def llama3(self, factor: float, low: float, high: float, trained_length: int) -> "Rope":
        """Give these RoPE frequencies with Llama 3's scaling for long contexts.

        A frequency that makes under `low` turns in `trained_length` positions is divided by
        `factor`. One that makes over `high` turns is kept, and those between are blended.
        """
        turns = trained_length * self.frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high
        return Rope(self.frequencies * (kept + (1 - kept) / factor))

    def longrope(self, divisors: Sequence[float], factor: float, trained_length: int) -> "Rope":
        """Return a copy with LongRoPE's scaling, which divides each frequency by its own divisor.

        `divisors` has one for each frequency. `factor` is how many times longer the context is than
        the `trained_length`. If it is over 1, the copy also scales up its cos and sin, by an amount
        that grows with `factor`.
        """
        gain = math.sqrt(1 + math.log(factor) / math.log(trained_length)) if factor > 1 else 1.0
        return Rope(self.frequencies / np.asarray(divisors), gain)

    def tables(self, length: int) -> tuple[Array, Array]:
        """Compute RoPE's cos table and sin table, each multiplied by the `gain` attribute.

        Each has a row for each of `length` positions, and a column for each pair of channels.
        """
        angles = np.outer(np.arange(length), self.frequencies)
        return np.cos(angles) * self.gain, np.sin(angles) * self.gain
