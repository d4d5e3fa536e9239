"""Lists the rewrites to try on each op type, in order. Each one's docstring gives its reason."""

from collections.abc import Mapping, Sequence

from . import (
    activations,
    convolutions,
    formulas,
    indexing,
    integers,
    norms,
    pools,
    ranking,
    resizing,
)
from .editor import Rewrite

_CASTS = "Cast CastLike"
_OPS: Mapping[Rewrite, str] = {
    norms.rms_norm: "Div Mul",
    norms.layer_norm: "Div Mul",
    norms.norm_weight: "Mul",
    norms.norm_bias: "Add",
    norms.residual_after_norm: "Add",
    norms.vector_length: "Sqrt Pow ReduceL2",
    norms.rms_norm_in_rows: "RMSNormalization SimplifiedLayerNormalization",
    norms.norm_over_several_axes: "LayerNormalization RMSNormalization",
    activations.quantized_silu: "Mul",
    activations.quantized_clip_bounds: "Clip",
    convolutions.conv_1d_padding: "Conv",
    convolutions.conv_transpose_overhang: "ConvTranspose",
    pools.pool_padding: "AveragePool LpPool",
    pools.max_pool_windows: "MaxPool",
    resizing.resize_by_axis: "Resize",
    resizing.grid_sample_nearest: "GridSample",
    indexing.boolean_gather_nd: "GatherND",
    indexing.run_time_indices: " ".join(indexing.INDEXED),
    indexing.one_hot: "OneHot",
    ranking.top_k_ties: "TopK",
    ranking.last_extreme: "ArgMax ArgMin",
    indexing.pad_by_gather: "Pad",
    indexing.space_to_depth_order: "SpaceToDepth",
    indexing.triangle: "Trilu",
    integers.bytes_to_float: _CASTS,
    integers.integer_to_bool: _CASTS,
    integers.bool_to_int64: _CASTS,
    integers.truncation: _CASTS,
    integers.divide_toward_zero: "Div",
    integers.remainder: "Mod",
    integers.integer_sign: "Neg Sign",
    integers.narrow_comparison: "Equal Greater GreaterOrEqual Less LessOrEqual",
    formulas.softplus: "Softplus Mish",
    formulas.power: "Pow",
    formulas.log_softmax_of_one: "LogSoftmax",
    formulas.softsign: "Softsign",
    formulas.sum_of_sizes: "ReduceL1 ReduceSumSquare",
    formulas.long_log_sum_exp: "ReduceLogSumExp",
    ranking.hardmax: "Hardmax",
    formulas.attention_window: "Attention",
    formulas.by_definition: "Celu Shrink CenterCropPad",
}

HTP: Mapping[str, Sequence[Rewrite]] = {
    op_type: [rewrite for rewrite, own in _OPS.items() if op_type in own.split()]
    for op_types in _OPS.values()
    for op_type in op_types.split()
}

#: The CPU backend computes in float32, and needs none of the HTP's.
CPU: Mapping[str, Sequence[Rewrite]] = {"Erf": [formulas.exact_gelu], "Gelu": [formulas.exact_gelu]}

#: The rewrites to apply before quantizing, since they change arithmetic and cannot follow it.
#: Softplus and Mish are right in integers, where their rewrite is not.
BEFORE_QUANTIZING: Mapping[str, Sequence[Rewrite]] = {
    op_type: [
        rewrite
        for rewrite in HTP[op_type]
        if rewrite.__module__ != integers.__name__ and rewrite is not norms.residual_after_norm
    ]
    for op_type in (
        *("Add", "Div", "Mul", "LayerNormalization", "RMSNormalization"),
        *("Conv", "ConvTranspose"),
        *("AveragePool", "LpPool", "MaxPool", "Resize", "Pad", "Softsign"),
    )
}
