"""For each rewrite, graphs in which its trigger holds, with inputs that show the fault."""

import numpy as np
from onnx import defs

from tests.compiler.rewritten import model

_rng = np.random.default_rng(0)
CASES = {}


def floats(*shape):
    return _rng.standard_normal(shape).astype("f4")


def case(name, body, inputs, opset=21, outputs="y", **weights):
    """`name` starts with the rewrite's. The outputs' types are left to ONNX Runtime."""
    kinds = {"float32": "float"}
    declared = ", ".join(
        f"{kinds.get(value.dtype.name, value.dtype.name)}{list(value.shape)} {key}"
        for key, value in inputs.items()
    )
    proto = model(f"({declared}) => () {{ {body} }}", opset, **weights)
    for output in outputs.split():
        proto.graph.output.add(name=output)
    CASES[name] = proto, inputs


_norm = {"two": np.float32(2), "one": np.float32(1), "eps": np.float32(1e-6), "w": floats(16)}
_mean = "p = Pow(x, two) m = ReduceMean(p, axes) a = Add(m, eps) "
_large = {"x": floats(1, 3, 16) * 900}
for _name, _rest in {
    "divided": "s = Sqrt(a) n = Div(x, s) y = Mul(n, w)",
    "traced": "s = Sqrt(a) r = Div(one, s) n = Mul(x, r) c = Cast<to=1>(n) y = Mul(w, c)",
    "dynamo": "s = Sqrt(a) r = Reciprocal(s) n = Mul(x, r) y = Mul(w, n)",
    "gemma": "s = Sqrt(a) r = Reciprocal(s) n = Mul(r, x) v = Add(one, w) y = Mul(n, v)",
    "power": "h = Constant<value_float=-0.5>() r = Pow(a, h) y = Mul(x, r)",
}.items():
    case(f"rms_norm {_name}", _mean + _rest, _large, axes=[-1], **_norm)
_divided = _mean + "s = Sqrt(a) n = Div(x, s) y = Mul(n, w)"
case("norm_weight", _divided, _large, 23, "y n", axes=[2], **_norm)
case("rms_norm channels", _divided, _large, axes=[1], **_norm)
_heads = {"x": floats(1, 12, 4, 16) * 900}
case("rms_norm for each head", _divided, _heads, axes=[-1], **_norm)
case("rms_norm_in_rows", "y = RMSNormalization(x, w)", _heads, 23, w=floats(16))
case("rms_norm_in_rows contrib", "y = SimplifiedLayerNormalization(x, w)", _heads, w=floats(16))
case("rms_norm rank 5", _divided, {"x": floats(2, 1, 2, 2, 16) * 900}, axes=[4], **_norm)
case(
    "rms_norm float16",
    "f = Cast<to=1>(x) p = Mul(f, f) m = ReduceMean<axes=[-1]>(p) a = Add(eps, m) s = Sqrt(a) "
    "r = Div(one, s) g = Cast<to=1>(x) n = Mul(g, r) y = Cast<to=10>(n)",
    {"x": _large["x"].astype("f2")},
    13,
    **_norm,
)
for _name, _constant in {"epsilon": "eps", "exponent": "two"}.items():
    _higher = _norm | {_constant: _norm[_constant].reshape(1, 1, 1, 1)}
    case(f"rms_norm {_name} of a higher rank", _divided, _large, axes=[-2], **_higher)

# Rows of very different sizes, whose squares overflow and underflow, and a row of zeros.
_rows = {"x": floats(4, 16) * np.float32([[900], [1], [3e-3], [0]])}
_guards = _norm | {"tiny": np.float32(1e-12), "big": np.float32(0.5), "half": np.float32(0.5)}
_squares = "p = Mul(x, x) t = ReduceSum(p, axes) "
for _name, _body in {
    "rms_norm L2": _squares + "a = Add(t, eps) s = Sqrt(a) r = Reciprocal(s) y = Mul(x, r)",
    "rms_norm L2 by torch": "l = ReduceL2(x, axes) c = Clip(l, tiny) h = Shape(x) "
    "e = Expand(c, h) y = Div(x, e)",
    "rms_norm L2 by powers": "b = Abs(x) p = Pow(b, two) t = ReduceSum(p, axes) l = Pow(t, half) "
    "c = Max(l, tiny) y = Div(x, c)",
    "rms_norm L2 by tensorflow": "t = ReduceSumSquare(x, axes) c = Max(t, tiny) s = Sqrt(c) "
    "r = Reciprocal(s) y = Mul(x, r)",
    "rms_norm L2 unsqueezed": "l = ReduceL2<keepdims=0>(x, axes) a = Add(l, tiny) "
    "u = Unsqueeze(a, axes) y = Div(x, u)",
    "vector_length": "y = ReduceL2<keepdims=0>(x, axes)",
    "vector_length with an offset": "l = ReduceL2(x, axes) a = Add(l, big) y = Div(x, a)",
    "vector_length with a floor": _squares + "c = Max(t, big) s = Sqrt(c) y = Div(x, s)",
    "vector_length inverted": _squares + "a = Add(t, big) n = Neg(half) y = Pow(a, n)",
}.items():
    case(_name, _body, _rows, axes=[-1], **_guards)
case(
    "vector_length across the rows",
    "l = ReduceL2<keepdims=0>(x, axes) y = Div(x, l)",
    {"x": floats(8, 8) * 900},
    axes=[1],
)

_centred = "m = ReduceMean(x, axes) d = Sub(x, m) "
_by_mul = _centred + "p = Mul(d, d) v = ReduceMean(p, axes) a = Add(v, eps) s = Sqrt(a) "
_by_means = (
    _centred + "p = Mul(x, x) q = ReduceMean(p, axes) k = Mul(m, m) u = Sub(q, k) v = Relu(u) "
    "a = Add(v, eps) s = Sqrt(a) r = Reciprocal(s) "
)
_maps = {"x": floats(2, 6, 5, 16) * 900 + 300}
for _name, (_body, _axes) in {
    "layer_norm": (_by_mul + "y = Div(d, s)", [-1]),
    "layer_norm channels": (_by_mul + "e = Sub(x, m) y = Div(e, s)", [1]),
    "layer_norm instances": (_by_mul + "r = Div(one, s) y = Mul(r, d)", [2, 3]),
    "layer_norm by means": (_by_means + "y = Mul(d, r)", [-1]),
    "vector_length by flax": (_by_means + "g = Mul(r, w) y = Mul(d, g)", [-1]),
    "vector_length by keras": (
        _by_mul + "g = Div(w, s) f = Mul(x, g) h = Mul(m, g) b = Sub(w, h) y = Add(f, b)",
        [-1],
    ),
    "vector_length as a deviation": (_by_mul + "t = Add(s, one) y = Div(d, t)", [1]),
}.items():
    case(_name, _body, _maps, axes=_axes, **_norm)
case(
    "norm_bias",
    "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) "
    "a = Add(v, eps) s = Sqrt(a) n = Div(d, s) g = Mul(n, w) y = Add(g, b)",
    _maps,
    11,
    b=floats(16),
    **_norm,
)
case(
    "residual_after_norm",
    "n = LayerNormalization(x, w) q = MatMul(n, m) b = Add(q, w) y = Add(b, n)",
    _large,
    w=floats(16),
    m=floats(16, 16) / 4,
)


def _coded(name, op, codes, domain=""):
    """The op, and then a QuantizeLinear and DequantizeLinear with the scale called `codes`."""
    return (
        f"{name}_f = {op} {name}_q = {domain}QuantizeLinear({name}_f, {codes}, {codes}_zero) "
        f"{name} = {domain}DequantizeLinear({name}_q, {codes}, {codes}_zero) "
    )


def _scales(dtype, **ranges):
    steps = {name: (high - low) / np.iinfo(dtype).max for name, (low, high) in ranges.items()}
    zeros = {f"{name}_zero": dtype(-ranges[name][0] / step) for name, step in steps.items()}
    return {name: np.float32(step) for name, step in steps.items()} | zeros


_kernel = {"w": _rng.integers(0, 256, (32, 32, 3, 3), "u1"), "t": np.float32(0.0015)}
_kernel["z"] = np.uint8(128)
for _opset, _domain in {21: "", 17: "com.microsoft."}.items():
    case(
        f"quantized_silu opset {_opset}",
        _coded("d", "Identity(x)", "wide", _domain)
        + "v = DequantizeLinear(w, t, z) "
        + _coded("c", "Conv<pads=[1, 1, 1, 1]>(d, v)", "wide", _domain)
        + _coded("s", "Sigmoid(c)", "unit", _domain)
        + _coded("y", "Mul(c, s)", "out", _domain),
        {"x": floats(1, 32, 12, 12)},
        _opset,
        **_kernel,
        **_scales(np.uint16, wide=(-8, 8), unit=(0, 1), out=(-0.3, 8)),
    )
CASES["quantized_silu opset 17"][0].opset_import.add(domain="com.microsoft", version=1)
_convolved = _coded("d", "Identity(x)", "wide") + "v = DequantizeLinear(w, t, z) "
for _name, _body in {
    "": "c = Conv(d, v) h = DequantizeLinear(code, t) ",
    " of floats": "c = Conv(d, v) " + _coded("h", "Identity(top)", "wide"),
    " between codes": _coded("c", "Conv(d, v)", "wide") + "h = DequantizeLinear(code, t) ",
}.items():
    case(
        f"quantized_clip_bounds{_name}",
        _convolved + _body + "l = DequantizeLinear(z, t, z) " + _coded("y", "Clip(c, l, h)", "out"),
        {"x": floats(1, 32, 6, 6)},
        code=np.int32(4000),
        top=np.float32(6),
        **_kernel,
        **_scales(np.uint8, wide=(-8, 8), out=(0, 12)),
    )

_image = {"x": floats(1, 4, 9, 8)}
case("norm_over_several_axes", "y = LayerNormalization<axis=2>(x, w)", _image, w=floats(9, 8))

_sound = {"x": floats(1, 32, 16)}
case("conv_1d_padding", "y = Conv<pads=[3, 3]>(x, w)", _sound, w=floats(16, 32, 7))
case(
    "conv_1d_padding opset 9",
    'y = Conv<auto_pad="SAME_UPPER">(x, w)',
    _sound,
    9,
    w=floats(4, 32, 7),
)
case(
    "conv_1d_padding quantized",
    "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, t, z) "
    "c = Conv<pads=[3, 3]>(d, v) r = QuantizeLinear(c, s, z) y = DequantizeLinear(r, s, z)",
    _sound,
    w=_rng.integers(108, 148, (16, 32, 7), "u1"),
    s=np.float32(0.05),
    t=np.float32(0.01),
    z=np.uint8(128),
)
case(
    "conv_transpose_overhang",
    "y = ConvTranspose<strides=[3, 2], output_padding=[2, 1], pads=[0, 1, 1, 1]>(x, w, b)",
    _image,
    w=floats(4, 2, 3, 3),
    b=floats(2),
)
case(
    "conv_transpose_overhang with a shape",
    "y = ConvTranspose<strides=[3, 2], output_padding=[2, 1], output_shape=[28, 18]>(x, w, b)",
    _image,
    w=floats(4, 2, 3, 3),
    b=floats(2),
)
for _name, _op in {
    "pool_padding same": 'AveragePool<kernel_shape=[2, 2], auto_pad="SAME_UPPER">',
    "pool_padding ceil": "AveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>",
    "pool_padding dilated": "AveragePool<kernel_shape=[2, 2], dilations=[2, 3]>",
    "pool_padding lp": 'LpPool<kernel_shape=[2, 2], auto_pad="SAME_LOWER">',
    "max_pool_windows": "MaxPool<kernel_shape=[2, 3], dilations=[2, 1], pads=[1, 1, 0, 1]>",
    "softplus": "Softplus",
    "softplus mish": "Mish",
    "softsign": "Softsign",
    "sum_of_sizes": "ReduceL1",
    "hardmax": "Hardmax<axis=1>",
    "triangle": "Trilu<upper=0>",
    "by_definition": "Celu<alpha=2.0>",
}.items():
    case(_name, f"y = {_op}(x)", _image)
_signed = {"x": np.float32([-0.0, -1e-9, 0, -1e-6, -2, 1.5])}
for _exponent in (np.float32(1), np.float32([[2]]), np.int64(2), np.float32(7), np.float32(8)):
    case(f"power {_exponent!r}", "y = Pow(x, n)", _signed, n=_exponent)
case("power negative", "y = Pow(x, n)", {"x": np.float32([-2, 0.5, 3])}, n=np.float32(-2))
case("power fraction", "y = Pow(x, n)", {"x": np.float32([-0.0, 0, 3])}, n=np.float32(0.3))
case("power at run time", "y = Pow(x, n)", _signed | {"n": np.float32([2, 2, 1, 2, 3, 2])})
case("long_log_sum_exp", "y = ReduceLogSumExp(x)", {"x": np.zeros((256, 256), "f4")})
case("softplus near zero", "y = Softplus(x)", {"x": np.linspace(-3, -1, 32, dtype="f4")})
case("pool_padding 3-D", "y = AveragePool<kernel_shape=[4, 4, 3]>(x)", {"x": floats(1, 2, 5, 7, 7)})
for _mode in ("nearest", "linear", "cubic"):
    _factors = np.float32([1, 1, 0.5, 1.5])
    case(f"resize_by_axis {_mode}", f'y = Resize<mode="{_mode}">(x, "", s)', _image, s=_factors)
case(
    "grid_sample_nearest",
    'y = GridSample<mode="nearest">(x, g)',
    {"x": floats(1, 2, 4, 4), "g": _rng.integers(-4, 5, (1, 5, 5, 2)).astype("f4") / 4},
)
case(
    "grid_sample_nearest among many pixels",
    'y = GridSample<mode="nearest">(x, g)',
    {"x": floats(2, 1, 60, 100), "g": _rng.integers(-999, 999, (2, 16, 16, 2)).astype("f4") / 1024},
)
case("pad_by_gather", 'y = Pad<mode="edge">(x, p)', _image, p=[0, 0, 2, -1, 0, 0, 1, 3])
case("pad_by_gather wrap", 'y = Pad<mode="wrap">(x, p, "", a)', _image, p=[2, 1], a=[-1])
case("log_softmax_of_one", "y = LogSoftmax(x)", {"x": floats(2, 3, 1)})

_mask = {"x": floats(2, 4) > 0}
case("boolean_gather_nd", "y = GatherND(x, i)", _mask, i=[[1, -1], [0, 2], [1, 0]])
case(
    "boolean_gather_nd at run time", "y = GatherND(x, i)", _mask | {"i": np.array([[1, 3], [0, 2]])}
)
_picks = {"x": floats(2, 4), "i": np.array([[-1, 0], [1, -2]])}
case("run_time_indices", "y = GatherElements<axis=1>(x, i)", _picks)
_many = {"x": floats(2, 8, 5, 64), "i": _rng.integers(-64, 64, (2, 8, 5, 7))}
case("run_time_indices for each head", "y = GatherElements<axis=3>(x, i)", _many)
case("run_time_indices integers", "y = Gather(t, i)", {"i": _picks["i"]}, t=np.int32([5, 6, 7]))
case(
    "run_time_indices scatter", "y = ScatterElements<axis=1>(x, i, u)", _picks | {"u": floats(2, 2)}
)
case("run_time_indices scatter nd", "y = ScatterND(x, i, u)", _picks | {"u": floats(2)})
case(
    "run_time_indices quantized",
    "d = DequantizeLinear(t, s, z) g = Gather(d, i) q = QuantizeLinear(g, s, z) "
    "y = DequantizeLinear(q, s, z)",
    {"i": _picks["i"]},
    t=np.uint8([[5, 1], [60, 2], [70, 3]]),
    s=np.float32(1),
    z=np.uint8(0),
)
case(
    "one_hot", "y = OneHot<axis=1>(i, n, v)", {"i": np.array([[-1, 0], [5, -5]])}, n=4, v=floats(2)
)
_ties = {"x": _rng.integers(0, 3, (2, 9, 2)).astype("f4")}
case("top_k_ties", "v, y = TopK<axis=1>(x, k)", _ties, outputs="v y", k=[5])
case("last_extreme", "y = ArgMax<axis=1, select_last_index=1>(x)", _ties)

_integers = {"x": np.array([-70001, -4097, -6, -1, 0, 1, 7, 4097, 2000000001])}
case("bytes_to_float", "y = Cast<to=1>(x)", {"x": np.uint8([0, 1, 2, 255])})
case("integer_to_bool", "y = Cast<to=9>(x)", _integers)
case("bool_to_int64", "y = Cast<to=7>(x)", _mask)
case(
    "truncation", "i = Cast<to=7>(x) y = Cast<to=1>(i)", {"x": np.float32([-2.5, -0.5, 0.5, 2.75])}
)
case("divide_toward_zero", "y = Div(x, n)", _integers, n=4)
case("remainder", "y = Mod(x, n)", _integers, n=80)
case("remainder signs", "y = Mod(x, n)", _integers | {"n": np.array([3, -3, 3] * 3)})
case("remainder fmod", "y = Mod<fmod=1>(x, n)", _integers, n=-7)
_ends = np.int32([-(2**31), 1 - 2**31, -(2**24) - 3, -7, 0, 7, 2**24 + 3, 2**31 - 1])[:, None]
_divisors = np.int32([1, 2, 3, 4, 80, -3, -4, 2**30, 2**31 - 1, -(2**31)])
case("divide_toward_zero at the ends", "y = Div(x, n)", {"x": _ends}, n=_divisors[:4])
case("divide_toward_zero at the ends by 4", "y = Div(x, n)", {"x": _ends}, n=np.int32(4))
case("remainder at the ends by 4", "y = Mod(x, n)", {"x": _ends.astype("i8")}, n=4)
for _fmod in (0, 1):
    _body = f"y = Mod<fmod={_fmod}>(x, n)"
    case(f"remainder at the ends, fmod {_fmod}", _body, {"x": _ends, "n": _divisors})
    case(f"remainder at the ends by constants, fmod {_fmod}", _body, {"x": _ends}, n=_divisors)
case("integer_sign", "y = Neg(x) z = Sign(x)", _integers, outputs="y z")
case("narrow_comparison", "y = Less(x, n)", {"x": np.uint8([0, 9, 255])}, n=np.uint8(9))

# Attributes that only the newest opsets have.
if "mode" in defs.get_schema("SpaceToDepth").attributes:
    _opset = defs.get_schema("SpaceToDepth").since_version
    _body = 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)'
    case("space_to_depth_order", _body, {"x": floats(1, 3, 4, 4)}, _opset)
if "left_window_size" in defs.get_schema("Attention").attributes:
    _body = "y = Attention<left_window_size=1, is_causal=1>(q, k, v)"
    _heads = {name: floats(1, 2, 5, 8) for name in "qkv"}
    case("attention_window", _body, _heads, defs.get_schema("Attention").since_version)
