"""Rewrites compute the same as what they replace, and the HTP gets them right."""

import math

import numpy as np
import onnx
import pytest

import aioqnn
from aioqnn._compiler.rewrites.table import HTP
from aioqnn._formats.onnx.names import users_name
from aioqnn._prepare.target import make_target
from aioqnn.options import HtpOptions
from tests.compiler.rewrite_cases import CASES, floats
from tests.compiler.rewritten import model, on_cpu, on_emulator, rewritten
from tests.support import needs


def assert_alike(results, expected, share):
    assert not isinstance(results, str), results
    for got, wanted in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            within = max(share, np.finfo(wanted.dtype).eps) * np.abs(wanted).max()
            np.testing.assert_allclose(got, wanted, rtol=0, atol=within)
        else:
            np.testing.assert_array_equal(got, wanted)


def test_every_rewrite_has_a_case():
    newest = {"space_to_depth_order", "attention_window"}
    names = {rewrite.__name__ for rewrites in HTP.values() for rewrite in rewrites}
    assert names - newest == {name.split()[0] for name in CASES} - newest


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_is_exact_and_keeps_the_users_names(name):
    original, inputs = CASES[name]
    found, untouched = rewritten(original), rewritten(original, rewrite=False)
    assert name.split()[0] in found.applied and not found.hazards
    assert_alike(on_cpu(found.proto, inputs), on_cpu(original, inputs), 1e-6)
    names = [node.name for node in found.proto.graph.node]
    assert len(set(names)) == len(names)
    assert set(map(users_name, names)) <= {node.name for node in untouched.proto.graph.node}
    assert not untouched.applied and not rewritten(original, "gpu").applied


def test_the_htp_runs_each_whole_and_right_and_fails_on_an_index_out_of_range():
    runs = [(rewritten(original).proto, inputs) for original, inputs in CASES.values()]
    picks, inputs = CASES["run_time_indices"]
    runs.append((rewritten(picks).proto, inputs | {"i": np.array([[0, 1], [4, 0]])}))
    *results, out_of_range = on_emulator(runs)
    wrong = {}
    for (name, (original, inputs)), result in zip(CASES.items(), results, strict=True):
        share = 0.02 if "quantized" in name else 0.01  # one step is over 1% there
        try:
            assert_alike(result, on_cpu(original, inputs), share)
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert "1100" in out_of_range


def test_pools_and_resizes_of_any_shape_are_exact():
    rng, changed = np.random.default_rng(1), 0
    for _ in range(150):
        kernel = rng.integers(1, 5, rng.integers(1, 4))
        x = floats(1, 2, *rng.integers(4, 11, len(kernel)).tolist())
        pads, strides = rng.integers(0, np.tile(kernel, 2)), rng.integers(1, 4, len(kernel))
        window = f"kernel_shape={kernel.tolist()}, pads={pads.tolist()}, strides={strides.tolist()}"
        window += f", ceil_mode={rng.integers(2)}"
        transform = rng.choice(["half_pixel", "asymmetric", "align_corners"])
        rounding = rng.choice(["floor", "ceil", "round_prefer_floor"])
        resize = f'coordinate_transformation_mode="{transform}", nearest_mode="{rounding}"'
        op = rng.choice(
            [
                f"AveragePool<{window}, count_include_pad={rng.integers(2)}>(x)",
                f"MaxPool<{window}>(x)",
                f'Resize<{resize}, mode="{rng.choice(["nearest", "linear"])}">(x, "", s)',
            ]
        )
        scales = np.float32([1, 1, *rng.choice([0.5, 0.7, 1, 1.5, 2], len(kernel))])
        text = f"(float{list(x.shape)} x) => (float[{','.join('?' * x.ndim)}] y) {{ y = {op} }}"
        original = model(text, s=scales)
        found = rewritten(original)
        changed += bool(found.applied)
        assert_alike(on_cpu(found.proto, {"x": x}), on_cpu(original, {"x": x}), 1e-5)
    assert changed > 75


def test_transposed_convolutions_with_an_output_shape_are_exact():
    rng, changed = np.random.default_rng(2), 0
    for _ in range(100):
        kernel, strides = rng.integers(1, 4, 2), rng.integers(2, 5, 2)
        extra = rng.integers(0, strides)
        shape = 4 * strides + kernel + rng.integers(-2, strides)
        mode = rng.choice(["NOTSET", "SAME_UPPER", "SAME_LOWER"])
        given = f"strides={strides.tolist()}, output_padding={extra.tolist()}, "
        given += f'output_shape={shape.tolist()}, auto_pad="{mode}"'
        text = f"(float[1,2,5,5] x) => (float[?,?,?,?] y) {{ y = ConvTranspose<{given}>(x, w, b) }}"
        original = model(text, w=floats(2, 3, *kernel), b=floats(3))
        found, inputs = rewritten(original), {"x": floats(1, 2, 5, 5)}
        changed += bool(found.applied)
        assert_alike(on_cpu(found.proto, inputs), on_cpu(original, inputs), 1e-5)
    assert changed > 25


@pytest.mark.parametrize(
    "body",
    [
        "y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)",
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)",
        'y = Resize<mode="linear">(x, "", twice)',
        "t = Tanh(x) s = Softmax(t) n = IsNaN(s) y = Where(n, two, s)",
        "n = Relu(x) p = Mul(n, x) v = ReduceMean(p, last) s = Sqrt(v) y = Div(x, s)",
        "y = LpNormalization(x)",
        "s = Shape(x) r = Mod(s, big) y = Reshape(x, r)",
    ],
)
def test_what_is_sound_is_left_alone(body):
    weights = {"twice": np.float32([1, 1, 2, 2]), "two": np.float32(2), "last": [-1], "big": 2**40}
    found = rewritten(model(f"(float[1,2,8,8] x) => (float[?,?,?,?] y) {{ {body} }}", **weights))
    assert not (found.applied or found.hazards)


def test_a_float_input_of_a_quantized_op_is_not_given_the_other_inputs_scale():
    original = model(
        """(float[1,3,8] x) => (float[1,3,8] y) {
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
            n = LayerNormalization(x, w)  a = Add(d, n)  y = Relu(a)
        }""",
        scale=np.float32(0.002),
        zero=np.uint8(128),
        w=floats(8),
    )
    inputs = {"x": floats(1, 3, 8)}
    assert_alike(on_cpu(rewritten(original).proto, inputs), on_cpu(original, inputs), 1e-6)


def test_a_tensor_that_a_subgraph_or_the_user_reads_stays():
    original = model(
        """(float[2,8] x, bool c) => (float[2,8] y, float[2,1] m, float[2,1] z) {
            p = Mul(x, x)  m = ReduceMean(p, last)  s = Sqrt(m)  y = Div(x, s)
            z = If<then_branch = a () => (float[2,1] t) { t = Neg(s) },
                   else_branch = b () => (float[2,1] e) { e = Abs(s) }>(c)
        }""",
        last=[-1],
    )
    found, inputs = rewritten(original), {"x": floats(2, 8), "c": np.array(True)}
    assert found.applied
    assert_alike(on_cpu(found.proto, inputs), on_cpu(original, inputs), 1e-6)


def test_indices_that_follow_from_the_dims_make_a_mask_lookup_a_reshape():
    original = model(
        """(bool[n] x) => (bool[n] y) {
            s = Shape(x)  n = Squeeze(s)  r = Range(zero, n, one)  i = Unsqueeze(r, last)
            g = GatherND(x, i)  y = Not(g)
        }""",
        zero=0,
        one=1,
        last=[-1],
    )
    found = rewritten(original, dims={"n": 5})
    assert [node.op_type for node in found.proto.graph.node] == ["Identity", "Not"]


def test_external_weights_stay_in_their_file(tmp_path):
    original, _ = CASES["conv_1d_padding"]
    copy = onnx.ModelProto.FromString(original.SerializeToString())
    onnx.save(copy, tmp_path / "m.onnx", save_as_external_data=True)
    found = rewritten(tmp_path / "m.onnx")
    assert found.applied and found.folder == tmp_path and found.proto.ByteSize() < 2000


async def test_a_load_rewrites_unless_told_not_to(tmp_path):
    text = '(float[1,4,8] x) => (float[1,4,11] y) { [pad] y = Pad<mode="edge">(x, p) }'
    onnx.save(model(text, p=[0, 0, 1, 0, 0, 2]), path := tmp_path / "m.onnx")
    x = floats(1, 4, 8)
    async with aioqnn.open_graph(path) as graph:
        expected = np.pad(x, [(0, 0), (0, 0), (1, 2)], "edge")
        np.testing.assert_allclose((await graph.execute(x))["y"], expected, atol=0.01)
        assert [part.backend for part in graph.parts] == ["htp"]
    with pytest.raises(aioqnn.ModelError, match='"pad"'):
        async with aioqnn.open_graph(path, rewrite=False, fallback=None):
            pass


async def test_float32_is_warned_of_where_the_chip_ignores_it():
    with pytest.warns(aioqnn.AccuracyWarning, match='precision="float32" is ignored'):
        await make_target(soc=60, options=HtpOptions(precision="float32"))
    await make_target(soc=30, options=HtpOptions(precision="float32"))


def test_an_empty_name_for_the_last_input_does_not_get_a_node_refused():
    text = '(float[1, 2, 6, 6] x) => (float[1, 3, 4, 4] y) { y = Conv(x, w, "") }'
    original, inputs = model(text, w=floats(3, 2, 3, 3)), {"x": floats(1, 2, 6, 6)}
    [results] = on_emulator([(rewritten(original, rewrite=False).proto, inputs)])
    assert_alike(results, on_cpu(original, inputs), 0.01)


async def test_gelu_is_exact_on_the_cpu_backend():
    x = np.float32([*np.linspace(-9, 9, 998), -1e30, 1e30])
    given = model(
        """(float[1000] x) => (float[1000] whole, float[1000] spelt) {
            whole = Gelu(x)  scaled = Div(x, root)  erf = Erf(scaled)  gate = Add(erf, one)
            twice = Mul(x, gate)  spelt = Mul(twice, half) }""",
        root=np.float32(2**0.5),
        one=np.float32(1),
        half=np.float32(0.5),
    )
    expected = [one / 2 * (1 + math.erf(one / 2**0.5)) for one in x.tolist()]
    options = {"backend": needs.cpu_backend(), "fallback": None, "verify": False}
    async with aioqnn.open_graph(given.SerializeToString(), **options) as graph:
        for result in (await graph.execute(x)).values():
            np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)
