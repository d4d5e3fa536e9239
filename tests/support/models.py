"""Small ONNX models for tests. Each builder writes `path` and gives a `Built`.

A `Built` can be passed wherever a path can:

    model = matmul(tmp_path / "model.onnx")
    graph = (await backend.load(model)).graph()
    expected = x @ model.weights["w"]           # or model.reference({"x": x})["y"]
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Built(os.PathLike):
    path: Path
    weights: dict  # initializer name -> array
    inputs: dict  # input name -> (dtype, shape)
    nodes: dict  # node name -> op type

    def __fspath__(self):
        return str(self.path)

    def sample(self, seed=0):
        """Inputs in [0, 1), or small integers, for a model with fixed shapes."""
        rng = np.random.default_rng(seed)
        return {
            name: np.asarray(rng.random(shape) * (1 if np.dtype(dtype).kind == "f" else 4), dtype)
            for name, (dtype, shape) in self.inputs.items()
        }

    def reference(self, inputs):
        """The outputs by name, as ONNX Runtime computes them on the CPU."""
        import onnxruntime

        # Its fused 8-bit kernels saturate on x86 CPUs without VNNI, so QDQ runs as the spec has it.
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))


def node(op_type, inputs, outputs, name=None, **attributes):
    """An ONNX node; `inputs` and `outputs` are names with spaces between."""
    return helper.make_node(op_type, inputs.split(), outputs.split(), name=name, **attributes)


def build(path, nodes, inputs, outputs, weights=None, *, opset=21, **save_options):
    """Any model. `inputs` and `outputs` map names to (dtype, shape)."""

    def values(tensors):
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
            )
            for name, (dtype, shape) in tensors.items()
        ]

    weights = {name: np.asarray(array) for name, array in (weights or {}).items()}
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "main", values(inputs), values(outputs), initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, path, format="protobuf", **save_options)
    return Built(Path(path), weights, inputs, {each.name: each.op_type for each in nodes})


def matmul(path, n=8, *, rows=None, seed=0, **save_options):
    """``y = x @ w`` in float32: x and y are (n, n), or (rows, n). `rows` may be a dim's name.

    The weights are eighths, which float16 holds exactly.
    """
    w = (np.random.default_rng(seed).integers(-8, 9, (n, n)) / 8).astype(np.float32)
    tensor = (np.float32, (n if rows is None else rows, n))
    nodes = [node("MatMul", "x w", "y", "matmul")]
    return build(path, nodes, {"x": tensor}, {"y": tensor}, {"w": w}, **save_options)


def mlp(path, layers=4, n=256, *, rows=1, seed=0):
    """`layers` times MatMul and Relu on "x" (rows, n), for a model of a chosen size or duration.

    On the HTP its binary holds about ``2 * layers * n * n`` bytes.
    """
    rng = np.random.default_rng(seed)
    nodes, weights, last = [], {}, "x"
    for i in range(layers):
        weights[f"w{i}"] = rng.standard_normal((n, n), np.float32) * np.float32((2 / n) ** 0.5)
        result = "y" if i == layers - 1 else f"r{i}"
        nodes.append(node("MatMul", f"{last} w{i}", f"m{i}", f"/layer.{i}/MatMul"))
        nodes.append(node("Relu", f"m{i}", result, f"/layer.{i}/Relu"))
        last = result
    tensor = (np.float32, (rows, n))
    return build(path, nodes, {"x": tensor}, {"y": tensor}, weights)


def chain(path, ops=128, n=8):
    """`ops` nodes in a row that the compiler cannot merge: "x" float32 (1, n) to "y"."""
    kinds = ("Tanh", "Softmax", "Sigmoid", "Exp")
    names = ["x", *(f"t{i}" for i in range(1, ops)), "y"]
    nodes = [
        node(kinds[i % 4], names[i], names[i + 1], f"/block.{i // 4}/{kinds[i % 4]}")
        for i in range(ops)
    ]
    tensor = (np.float32, (1, n))
    return build(path, nodes, {"x": tensor}, {"y": tensor})


def qdq_cnn(path, *, seed=0):
    """A uint8 CNN with per-channel weights: "image" float32 (1, 3, 16, 16) in [0, 1) to
    "logits" float32 (1, 10).
    """
    rng = np.random.default_rng(seed)
    nodes, weights = [], {}

    def requantize(source, name, scale, zero_point):
        weights[f"{name}_scale"], weights[f"{name}_zero"] = np.float32(scale), np.uint8(zero_point)
        parameters = f"{name}_scale {name}_zero"
        nodes.append(node("QuantizeLinear", f"{source} {parameters}", f"{name}_q", f"{name}/Q"))
        nodes.append(node("DequantizeLinear", f"{name}_q {parameters}", name, f"{name}/DQ"))

    def constant(name, codes, scale):
        weights[f"{name}_q"], weights[f"{name}_scale"] = codes, scale
        weights[f"{name}_zero"] = np.zeros(scale.shape, codes.dtype)
        inputs = f"{name}_q {name}_scale {name}_zero"
        nodes.append(node("DequantizeLinear", inputs, name, f"{name}/DQ", axis=0))

    def conv(name, source, shape, **attributes):
        scale = (rng.uniform(1, 2, shape[0]) / 127 / np.prod(shape[1:]) ** 0.5).astype(np.float32)
        constant(f"{name}_w", rng.integers(-127, 128, shape).astype(np.int8), scale)
        bias = rng.integers(-500, 500, shape[0]).astype(np.int32)
        constant(f"{name}_b", bias, scale * weights[f"{source}_scale"])
        inputs = f"{source} {name}_w {name}_b"
        nodes.append(node("Conv", inputs, f"{name}_out", name, **attributes))

    requantize("image", "a0", 1 / 255, 0)
    conv("conv1", "a0", (8, 3, 3, 3), pads=[1, 1, 1, 1])
    requantize("conv1_out", "a1", 2 / 255, 0)  # a zero point of 0 is the Relu
    nodes.append(node("MaxPool", "a1", "pooled", "pool", kernel_shape=[2, 2], strides=[2, 2]))
    requantize("pooled", "a2", 2 / 255, 0)
    conv("conv2", "a2", (10, 8, 8, 8))
    requantize("conv2_out", "a3", 4 / 255, 128)
    weights["flat_shape"] = np.array([1, 10], np.int64)
    nodes.append(node("Reshape", "a3 flat_shape", "flat", "flatten"))
    requantize("flat", "logits", 4 / 255, 128)
    inputs, outputs = {"image": (np.float32, (1, 3, 16, 16))}, {"logits": (np.float32, (1, 10))}
    return build(path, nodes, inputs, outputs, weights)
