"""Which rewrites are tried on which ops. Each one's reason is its docstring."""

from collections.abc import Mapping, Sequence

from . import indexing, integers, norms
from .editor import Rewrite

HTP: Mapping[str, Sequence[Rewrite]] = {
    "Cast": [integers.bytes_to_float],
    "CastLike": [integers.bytes_to_float],
    "Div": [norms.rms_norm],
    "GatherND": [indexing.boolean_gather_nd],
    "Mul": [norms.rms_norm, norms.rms_norm_weight],
}
