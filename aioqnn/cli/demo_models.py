"""The demo's two models: each as ONNX, with inputs to feed it and NumPy's answer to check it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from aioqnn._model.arrays import Array
from aioqnn._words import needs_extra
from aioqnn.errors import UnsupportedError

HEIGHT, WIDTH = 48, 72
LUMA = np.array([0.299, 0.587, 0.114])
SAMPLES, WINDOW, HOP = 2208, 64, 32
# A quantized value's scale and zero point. All lie between -2 and 2, and squares between 0 and 1,
# where a root magnifies each step.
_ANY, _SQUARES = (4 / 2**16, 2**15), (1.1 / 2**16, 0)
BINS, FRAMES = WINDOW // 2 + 1, (SAMPLES - WINDOW) // HOP + 1


class DemoModel(NamedTuple):
    name: str
    about: str
    onnx: bytes
    inputs: list[Array]
    reference: Callable[[Array], Array]


def edge_detector(count: int, quantized: bool = False) -> DemoModel:
    """Build the demo's Sobel edge detector: an ONNX model, its inputs, and a NumPy reference.

    The inputs are `count` drawn camera frames, one for each call. With `quantized`, the ONNX model
    computes in integers.
    """
    smooth = np.array([1, 2, 1]) / 4
    sobel = np.outer(smooth, [-1, 0, 1])
    model = _to_onnx(
        ("frame", (1, 3, HEIGHT, WIDTH)),
        ("edges", (1, 1, HEIGHT - 4, WIDTH - 4)),
        ("grey", "Conv", ["frame", LUMA.reshape(1, 3, 1, 1)], {}),
        ("blur", "Conv", ["grey", np.outer(smooth, smooth)[None, None]], {}),
        ("sobel", "Conv", ["blur", np.stack([sobel, sobel.T])[:, None]], {}),
        ("steepness", "Abs", ["sobel"], {}),
        ("both_directions", "Conv", ["steepness", np.ones((1, 2, 1, 1))], {}),
        quantized=quantized,
    )
    frames = [_camera_frame(index / count) for index in range(count)]
    return DemoModel("edges", "Sobel edges of a rolling ball", model, frames, _edges)


def _camera_frame(time: float) -> Array:
    """Draw an RGB frame of a ball and a box, with sensor noise, as an array of (1, 3, H, W).

    The ball moves to the right as `time` goes from 0 to 1.
    """
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    frame = np.stack([0.1 + 0.15 * x / WIDTH] * 3, axis=-1)
    frame[np.hypot(y - 24, x - 17 - 6 * time) < 14] = (1.0, 0.8, 0.2)
    frame[(abs(y - 24) < 13) & (abs(x - 54) < 10)] = (0.5, 0.9, 1.0)
    frame += np.random.default_rng(round(time * 100)).normal(0, 0.02, frame.shape)
    return np.array([frame.clip(0, 1).transpose(2, 0, 1)], np.float32)


def _edges(frame: Array) -> Array:
    def smooth(image: Array) -> Array:
        return np.asarray((image[:-2] + 2 * image[1:-1] + image[2:]) / 4)

    blurred = smooth(smooth(np.tensordot(LUMA, frame[0], 1)).T).T
    across = smooth(blurred[:, 2:] - blurred[:, :-2])
    down = smooth((blurred[2:] - blurred[:-2]).T).T
    return np.asarray(abs(across) + abs(down))[None, None]


def spectrogram(count: int, quantized: bool = False) -> DemoModel:
    """Build the demo's spectrogram: an ONNX model, its inputs, and a NumPy reference.

    The model is a short-time Fourier transform, written as strided convolutions. The inputs are
    `count` clips of a siren, one for each call. With `quantized`, the ONNX model computes in
    integers.
    """
    angles = 2 * np.pi * np.outer(np.arange(BINS), np.arange(WINDOW)) / WINDOW
    window = np.hanning(WINDOW) * 4 / WINDOW
    strides = {"strides": [1, HOP]}
    model = _to_onnx(
        ("audio", (1, 1, 1, SAMPLES)),
        ("spectrogram", (1, BINS, 1, FRAMES)),
        ("fourier_real", "Conv", ["audio", (np.cos(angles) * window)[:, None, None]], strides),
        ("fourier_imag", "Conv", ["audio", (np.sin(angles) * window)[:, None, None]], strides),
        ("real_squared", "Mul", ["fourier_real", "fourier_real"], {}),
        ("imag_squared", "Mul", ["fourier_imag", "fourier_imag"], {}),
        ("power", "Add", ["real_squared", "imag_squared"], {}),
        ("magnitude", "Sqrt", ["power"], {}),
        quantized=quantized,
    )
    clips = [_siren(index / count) for index in range(count)]
    return DemoModel("spectrogram", "Spectrogram of a siren", model, clips, _spectrogram)


def _siren(phase: float) -> Array:
    pitch = 0.25 + 0.18 * np.sin(2 * np.pi * (1.5 * np.arange(SAMPLES) / SAMPLES + phase))
    return np.array([[[np.sin(2 * np.pi * np.cumsum(pitch))]]], np.float32)


def _spectrogram(audio: Array) -> Array:
    frames = sliding_window_view(audio.ravel(), WINDOW)[::HOP] * np.hanning(WINDOW)
    return np.asarray(abs(np.fft.rfft(frames)) * 4 / WINDOW).T[None, :, None]


# A node's name (which also names its result), its type, its inputs or weights, and its attributes.
_Node = tuple[str, str, list[str | Array], dict[str, Any]]
_Tensor = tuple[str, tuple[int, ...]]


def _to_onnx(source: _Tensor, result: _Tensor, *steps: _Node, quantized: bool) -> bytes:
    """Build an ONNX model of one input and one output, and return its bytes.

    `source` and `result` are the name and shape of the input and the output. Each of `steps` is a
    node's name, op type, operands and attributes, and the last node gives the output. An operand is
    an array of weights, or the name of the input or of an earlier node. With `quantized`, Quantize
    and Dequantize nodes are added, for 16-bit activations and 8-bit weights.
    """
    try:
        from onnx import TensorProto, helper, numpy_helper
    except ImportError:
        raise UnsupportedError(needs_extra("writing the demo's models", "onnx")) from None

    nodes, weights = [], []

    def constant(name: str, value: Any, dtype: Any = np.float32) -> str:
        weights.append(numpy_helper.from_array(np.asarray(value).astype(dtype), name))
        return name

    def add(op_type: str, inputs: list[str], name: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [name], name=name, **attributes))
        return name

    def rounded(name: str, scale: float, zero: int) -> str:
        if not quantized:
            return name
        codes = [constant(f"{name}_scale", scale), constant(f"{name}_zero", zero, np.uint16)]
        stored = add("QuantizeLinear", [name, *codes], f"{name}_q")
        return add("DequantizeLinear", [stored, *codes], f"{name}_dq")

    def kernel(name: str, values: Array) -> str:
        if not quantized:
            return constant(name, values)
        scale = abs(values).max() / 124  # a multiple of 4 keeps halves and quarters exact
        stored = constant(f"{name}_q", np.rint(values / scale), np.int8)
        codes = [constant(f"{name}_scale", scale), constant(f"{name}_zero", 0, np.int8)]
        return add("DequantizeLinear", [stored, *codes], name)

    values = {source[0]: rounded(source[0], *_ANY)}
    for name, op_type, operands, attributes in steps:
        inputs = [
            values[each] if isinstance(each, str) else kernel(f"{name}_weights", each)
            for each in operands
        ]
        grid = _SQUARES if op_type in ("Mul", "Add") else _ANY
        values[name] = rounded(add(op_type, inputs, name, **attributes), *grid)
    nodes[-1].output[0] = result[0]
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (source, result)
    )
    graph = helper.make_graph(nodes, result[0], [first], [last], weights)
    opset, version = (21, 10) if quantized else (17, 8)  # 16-bit codes came with opset 21
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=version
    )
    return bytes(model.SerializeToString())
