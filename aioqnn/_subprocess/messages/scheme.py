"""How a model is to be quantized."""

from typing import NamedTuple


class Scheme(NamedTuple):
    weight_bits: int
    activation_bits: int
    per_channel: bool
