"""How a model is to be quantized."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """The bits for weights and for activations, and whether weights get a scale per channel."""

    weight_bits: int
    activation_bits: int
    per_channel: bool
