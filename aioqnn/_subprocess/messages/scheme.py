"""The settings that tell the child process how to quantize a model."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """How to quantize a model: its bit widths, and whether weights get a scale per channel.

    The weights and the activations each have a bit width of their own.
    """

    weight_bits: int
    activation_bits: int
    per_channel: bool
