"""The settings that tell the child process how to quantize a model."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """How to quantize a model: its bit widths, and whether weights get a scale per channel.

    `weight_bits` is the width of the weights, and `activation_bits` that of the tensors which the
    nodes compute. Without `per_channel`, each weight tensor has one scale.
    """

    weight_bits: int
    activation_bits: int
    per_channel: bool
