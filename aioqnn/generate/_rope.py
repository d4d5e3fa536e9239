"""Rotary position embeddings, worked out on the host: in float16 their angles drift."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._execute.arrays import Array


class Rope(NamedTuple):
    """Radians a position for each pair of channels, and what cos and sin are multiplied by."""

    frequencies: Array
    gain: float = 1.0

    @classmethod
    def plain(cls, pairs: int, theta: float) -> "Rope":
        return cls(theta ** (-np.arange(pairs) / pairs))

    def llama3(self, factor: float, low: float, high: float, trained_length: int) -> "Rope":
        """Slow the long waves by `factor`, keep the short ones, and blend those between."""
        turns = trained_length * self.frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > high
        return Rope(self.frequencies * (kept + (1 - kept) / factor))

    def longrope(self, divisors: Sequence[float], factor: float, trained_length: int) -> "Rope":
        gain = math.sqrt(1 + math.log(factor) / math.log(trained_length)) if factor > 1 else 1.0
        return Rope(self.frequencies / np.asarray(divisors), gain)

    def tables(self, length: int) -> tuple[Array, Array]:
        """Cos and sin, with a row for each position."""
        angles = np.outer(np.arange(length), self.frequencies)
        return np.cos(angles) * self.gain, np.sin(angles) * self.gain
