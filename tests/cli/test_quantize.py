"""``aioqnn quantize``, judged by ONNX Runtime's CPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import models
from tests.support.models import node


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(path, float_model, inputs):
    """As a share of the peak."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    actual, expected = (
        onnxruntime.InferenceSession(one, options, ["CPUExecutionProvider"]).run(None, inputs)[0]
        for one in (path, float_model)
    )
    return np.abs(actual - expected).max() / np.abs(expected).max()


def cnn(path):
    nodes = [
        node("Conv", "x w b", "c", "conv", pads=[1] * 4),
        node("Relu", "c", "r", "relu"),
        node("Softplus", "r", "s", "soft"),  # whose rewrite is for floats, and wrong in integers
        node("AveragePool", "s", "p", "pool", kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
        node("MaxPool", "p", "m", "max", kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", "m", "f", "flatten"),
        node("Gemm", "f g h", "y", "classes", transB=1),
    ]
    weights = {"w": noise(8, 3, 3, 3), "b": noise(8), "g": noise(10, 128), "h": noise(10)}
    sides = {"x": (np.float32, ("batch", 3, 8, 8))}, {"y": (np.float32, ("batch", 10))}
    return models.build(path, nodes, *sides, weights, opset=13)


def test_a_cnn_then_runs_on_a_chip_with_only_integers(aioqnn):
    cnn("cnn.onnx")
    (other := Path("float.onnx.data")).write_text("another model's weights")
    np.save("images.npy", images := noise(16, 3, 8, 8))
    chip = "--soc", "QCS6490"
    words = "quantize", "cnn.onnx", "images.npy", "--dim", "batch=1", "-o", "out/q.onnx", *chip
    result = aioqnn(*words, "--json").json()
    assert (result["inputs"], result["weights"], result["activations"]) == (16, 8, 16)
    assert result["accuracy"]["outputs"]["y"]["cosine"] > 0.999
    assert other.read_text() == "another model's weights"
    assert [path.name for path in Path("out").iterdir()] == ["q.onnx"]
    stored = {one.name: one.data_type for one in onnx.load("out/q.onnx").graph.initializer}
    assert stored["w_quantized"] == onnx.TensorProto.UINT8
    assert stored["x_zero_point"] == onnx.TensorProto.UINT16

    np.save("one.npy", images[1:2])
    ran = aioqnn("run", "out/q.onnx", "one.npy", *chip, "--json").json()
    expected = onnxruntime.InferenceSession("cnn.onnx").run(None, {"x": images[1:2]})[0]
    assert np.abs(ran["results"][0]["y"]["values"] - expected).max() < 0.02 * np.abs(expected).max()

    np.save("bright.npy", 20 * images[:1])  # far beyond what it was calibrated on
    words = "check", "out/q.onnx", "bright.npy", "--reference", "cnn.onnx", *chip
    status, out, _ = aioqnn(*words, "--json", "--html", "loss.html")
    report = json.loads(out)
    assert status == 1 and "loss" in [one["kind"] for one in report["culprits"]]
    assert "classes" in [one["node"] for one in report["layers"]]


def test_an_old_transformer_with_a_mask_and_external_weights(aioqnn):
    nodes = [
        node("Sub", "one mask", "hidden"),
        node("Mul", "hidden lowest", "bias"),
        node("Clip", "x lowest", "unclipped"),  # means the same number as it is
        node("MatMul", "unclipped w", "scores"),
        node("Add", "scores bias", "masked"),
        node("Softmax", "masked", "a", axis=-1),
        node("ReduceMean", "a", "mean", axes=[-1]),
        node("Sub", "a mean", "centred"),
        node("Pow", "centred two", "square"),
        node("ReduceMean", "square", "variance", axes=[-1]),
        node("Add", "variance epsilon", "safe"),
        node("Sqrt", "safe", "deviation"),
        node("Div", "centred deviation", "unit"),
        node("Mul", "unit gain", "scaled"),
        node("Add", "scaled shift", "y"),
    ]
    numbers = {"one": 1, "two": 2, "epsilon": 1e-6, "lowest": np.finfo(np.float32).min}
    weights = {name: np.float32(value) for name, value in numbers.items()}
    weights |= {"w": noise(32, 32) / 600, "gain": 1 + noise(32) / 9, "shift": noise(32) / 9}
    rows = np.float32, (1, 4, 32)
    Path("model").mkdir()
    sides = {"x": rows, "mask": rows}, {"y": rows}
    models.build("model/m.onnx", nodes, *sides, weights, opset=11, save_as_external_data=True)
    x, mask = 100 * noise(6, 4, 32), np.float32(noise(6, 4, 32, seed=1) > 0)
    np.savez("inputs.npz", x=x, mask=mask)
    status, out, err = aioqnn("quantize", "model", "inputs.npz", "-o", "q.onnx", "--no-verify")
    assert status == 0, err
    assert "calibrated on 6 inputs" in out
    ops = {one.op_type for one in onnx.load("q.onnx").graph.node}
    assert "LayerNormalization" in ops and "Sqrt" not in ops
    assert error("q.onnx", "model/m.onnx", {"x": x[:1], "mask": mask[:1]}) < 0.03


def test_rms_norm_and_a_mask_that_is_an_input(aioqnn):
    nodes = [
        node("Pow", "x two", "square"),
        node("ReduceMean", "square last", "mean"),
        node("Sqrt", "mean", "size"),
        node("Div", "x size", "unit"),
        node("MatMul", "unit w", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "y"),
    ]
    weights = {"two": np.float32(2), "last": [-1], "w": noise(32, 32) / 5}
    rows = np.float32, (1, 4, 32)
    models.build("m.onnx", nodes, {"x": rows, "mask": rows}, {"y": rows}, weights, opset=18)
    x = noise(1, 4, 32) * np.float32([[3], [30], [300], [300]])
    inputs = {"x": x, "mask": (noise(1, 4, 32, seed=1) > 0) * np.finfo(np.float32).min}
    np.savez("inputs.npz", **inputs)
    outcome = aioqnn("quantize", "m.onnx", "inputs.npz", "-o", "q.onnx", "--no-verify")
    assert outcome.status == 0, outcome.err
    assert error("q.onnx", "m.onnx", inputs) < 0.03


def test_scores_that_share_a_scale_with_boxes_are_a_loss_and_the_remedy_works(aioqnn):
    nodes = [
        node("Sigmoid", "x", "share"),
        node("Mul", "share side", "boxes"),
        node("MatMul", "x w", "logits"),
        node("Sigmoid", "logits", "scores"),
        node("Concat", "boxes scores", "y", axis=1),
    ]
    sides = {"x": (np.float32, (1, 4, 32))}, {"y": (np.float32, (1, 8, 32))}
    models.build("m.onnx", nodes, *sides, {"side": np.float32(640), "w": noise(32, 32) / 5})
    np.save("x.npy", x := noise(1, 4, 32))
    words = "quantize", "m.onnx", "x.npy", "-o", "q.onnx", "--activations"
    status, out, _ = aioqnn(*words, "8", "--json")
    (loss,) = json.loads(out)["accuracy"]["culprits"]
    assert (status, loss["kind"]) == (1, "loss")
    assert 'section 2 of the 2 in output "y"' in loss["cause"]
    assert "--activations 16" in loss["remedy"]
    assert aioqnn(*words, "16").status == 0
    actual, expected = (
        onnxruntime.InferenceSession(one).run(None, {"x": x})[0] for one in ("q.onnx", "m.onnx")
    )
    np.testing.assert_allclose(actual[:, 4:], expected[:, 4:], atol=0.02)


def test_gelu_stays_one_op(aioqnn):
    """The CPU backend's polynomial for it must not be quantized."""
    rows = np.float32, (1, 256)
    models.build("m.onnx", [node("Gelu", "x", "y")], {"x": rows}, {"y": rows}, {}, opset=20)
    np.save("x.npy", x := 3 * noise(1, 256))
    words = "quantize", "m.onnx", "x.npy", "-o", "q.onnx", "--activations", "8", "--no-verify"
    outcome = aioqnn(*words)
    assert outcome.status == 0, outcome.err
    ops = [one.op_type for one in onnx.load("q.onnx").graph.node if "Linear" not in one.op_type]
    assert (ops, error("q.onnx", "m.onnx", {"x": x})) == (["Gelu"], pytest.approx(0, abs=0.01))


def test_metadata_is_kept(aioqnn):
    proto = onnx.load(models.matmul("m.onnx").path)
    onnx.helper.set_model_props(proto, {"task": "detect", "names": "{0: 'café'}"})
    proto.doc_string, proto.model_version, proto.graph.doc_string = "A detector", 3, "Its graph"
    onnx.save(proto, "m.onnx")
    np.save("x.npy", x := noise(8, 8))
    outcome = aioqnn("quantize", "m.onnx", "x.npy", "-o", "q.onnx", "--no-verify")
    assert outcome.status == 0, outcome.err
    made = onnx.load("q.onnx")
    assert made.metadata_props == proto.metadata_props
    assert (made.doc_string, made.model_version) == ("A detector", 3)
    assert made.graph.doc_string == "Its graph"
    assert error("q.onnx", "m.onnx", {"x": x}) < 0.02


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("m.onnx x.npy -o ./m.onnx", 2, "is an input of this command"),
        ("m.onnx x.npy -o x.npy", 2, "is an input of this command"),
        ("m.onnx x.npy -o q.bin", 2, "ends in .onnx"),
        ("m.onnx -o q.onnx", 2, 'real inputs. Give files or a folder of them, as NAME=PATH: "x"'),
        ("m.onnx x.npy nan.npy -o q.onnx", 2, 'array 2 of input "x" holds NaN'),
        ("m.onnx x.npy -o q.onnx --dim n=1,2", 2, "once for each size"),
        ("qdq.onnx x.npy -o q.onnx", 3, "is quantized already"),
    ],
)
def test_mistakes_change_no_file(aioqnn, tmp_path, words, status, message):
    models.matmul("m.onnx")
    models.qdq_cnn("qdq.onnx")
    np.save("x.npy", noise(8, 8))
    np.save("nan.npy", noise(8, 8) * np.nan)
    Path("q.onnx").write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    outcome = aioqnn("quantize", *words.split())
    assert outcome.status == status and message in outcome.err
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}
