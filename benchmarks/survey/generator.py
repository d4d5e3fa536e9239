"""Small graphs with random shapes, attributes and weights. A seed always gives the same graph."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from .cases import Case, on_cpu

_MOST_VALUES = 20_000  # in a tensor, to spare the emulator


class Chain:
    """Nodes in a row. Each method named for a kind of layer adds one."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random, self.nodes, self.weights = random, [], []
        rank = self.pick(1, 1, 2, 2, 2, 2, 3)
        sizes = {1: (5, 8, 16, 17, 24, 40, 64), 2: range(3, 19), 3: range(2, 7)}[rank]
        shape = self.pick(1, 1, 1, 2), self.pick(1, 2, 3, 4, 8, 12, 32, 40)
        self.x = self._values(shape + tuple(self.pick(*sizes) for _ in range(rank)))
        self.y = self.x

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def _values(self, shape: tuple) -> np.ndarray:
        """Random inputs, with other spreads and centres than the check's own samples have."""
        draw = self.pick(self.random.normal, self.random.laplace, self.random.logistic)
        spread = self.pick(0.2, 0.5, 1, 2, 5)
        return draw(spread * self.pick(0, 0, 1, -1), spread, shape).astype(np.float32)

    def _each(self, low: int, high: int) -> list[int]:
        """A random integer from `low` to `high` for each spatial axis. Half the time, all are
        equal.
        """
        values = self.random.integers(low, high + 1, self.y.ndim - 2).tolist()
        return self.pick(values, values[:1] * len(values))

    def _weight(self, *shape: int, fan_in: int = 1) -> np.ndarray:
        gain = self.pick(1, 1, 1, 1, 0.1, 10, 300) / math.sqrt(fan_in)
        return (gain * self.random.standard_normal(shape)).astype(np.float32)

    def _window(self, kernel: list[int], dilated: bool) -> dict:
        given = {"strides": self.pick(self._each(1, 1), self._each(1, 3))}
        uneven = [int(self.random.integers(size)) for size in kernel * 2]
        if self.random.random() < 0.2:
            return given | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        given["dilations"] = steps = self._each(1, 3 if dilated else 1)
        same = [(size - 1) * step // 2 for size, step in zip(kernel, steps, strict=True)]
        return given | {"pads": self.pick(None, same * 2, uneven, uneven[: len(kernel)] * 2)}

    def convolution(self) -> None:
        channels, kernel = self.y.shape[1], self._each(1, 7 if self.y.ndim == 3 else 5)
        group = self.pick(1, 1, 1, channels, math.gcd(channels, 2))
        each = self.pick(1, 1, 2) if group == channels > 1 else self.pick(1, 3, 8, 16, 33)
        given = self._window(kernel, self.pick(False, False, True)) | {"group": group}
        bias = self.pick(None, self._weight(group * each))
        fan_in = channels // group * math.prod(kernel)
        if self.random.random() < 0.7:
            weights = self._weight(group * each, channels // group, *kernel, fan_in=fan_in)
            return self.add("Conv", weights, bias, **given)
        extra = self.pick(None, [int(self.random.integers(step)) for step in given["strides"]])
        weights = self._weight(channels, each, *kernel, fan_in=fan_in)
        return self.add("ConvTranspose", weights, bias, output_padding=extra, **given)

    def pool(self) -> None:
        op, kernel = self.pick("AveragePool", "AveragePool", "MaxPool", "LpPool"), self._each(1, 5)
        if self.random.random() < 0.1:
            return self.add(self.pick("GlobalAveragePool", "GlobalMaxPool"))
        given = self._window(kernel, self.random.random() < 0.15)
        given["ceil_mode"] = None if "auto_pad" in given else self.pick(0, 0, 1)
        given["count_include_pad"] = self.pick(0, 1) if op == "AveragePool" else None
        return self.add(op, kernel_shape=kernel, **given)

    def resize(self) -> None:
        mode = self.pick("nearest", "nearest", "linear", "linear", "cubic")
        transforms = "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
        given = {"mode": mode, "coordinate_transformation_mode": self.pick(*transforms)}
        if mode == "nearest":
            given["nearest_mode"] = self.pick(None, "floor", "ceil", "round_prefer_ceil")
        if self.pick(True, False):
            return self.add("Resize", None, None, [*self.y.shape[:2], *self._each(1, 24)], **given)
        scales = [(0.3, 0.5, 0.75, 1, 1.5, 1.7, 2, 2, 3)[at] for at in self._each(0, 8)]
        return self.add("Resize", None, np.float32([1, 1, *scales]), **given)

    def pad(self) -> None:
        mode, least = self.pick("constant", "reflect", "edge", "wrap"), self.pick(0, 0, 0, -1)
        channels = self.pick(0, 0, 0, 1)
        pads = [0, channels, *self._each(least, 4), 0, channels, *self._each(least, 4)]
        fill = self.pick(None, np.float32(-1.5)) if mode == "constant" else None
        self.add("Pad", pads, fill, mode=mode)

    def norm(self) -> None:
        shape, axis = self.y.shape, self.pick(-1, -1, -2, 1)
        scale, bias, mean, spread = (self._weight(shape[1]) for _ in range(4))
        whole, groups = self._weight(*shape[axis:]), math.gcd(shape[1], self.pick(1, 2, 4))
        op, constants, given = self.pick(
            ("BatchNormalization", (scale, bias, mean, np.abs(spread) + 0.1), {}),
            ("InstanceNormalization", (scale, bias), {}),
            ("GroupNormalization", (scale, bias), {"num_groups": groups}),
            ("LayerNormalization", (whole, self._weight(*shape[axis:])), {"axis": axis}),
            ("RMSNormalization", (whole,), {"axis": axis}),
            ("LpNormalization", (), {"axis": axis}),
            ("LRN", (), {"size": self.pick(3, 5), "alpha": self.pick(1e-4, 0.1)}),
        )
        self.add(op, *constants, **given)

    def dense(self) -> None:
        """Add a MatMul, half the time on a flattened input, which gives up to a million weights."""
        if self.pick(True, False):
            self.add("Reshape", [len(self.y), 1, -1])
        size = self.y.shape[-1]
        self.add("MatMul", self._weight(size, self.pick(1, 7, 32, 50), fan_in=size))

    def add(self, op: str, *constants, **attributes) -> None:
        names = [self.nodes[-1].output[0] if self.nodes else "x"]
        for value in constants:
            names.append("" if value is None else f"w{len(self.weights)}")
            if value is not None:
                self.weights.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        self.y = on_cpu(self.model(), {"x": self.x})[name]
        if not 0 < self.y.size <= _MOST_VALUES or not (np.abs(self.y) < 1e30).all():
            raise ValueError("it is empty, too large, or has a window with nothing in it")

    def model(self) -> bytes:
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.x.shape)
        y = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "random", [x], [y], self.weights)
        opsets = [helper.make_opsetid("", 23)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def graph(seed: int, number: int) -> Case:
    """A random graph of one to three layers, with its input and the CPU's answer.

    A graph that ONNX Runtime's CPU refuses is drawn again.
    """
    for attempt in range(100):
        chain = Chain(np.random.default_rng([seed, number, attempt]))
        layers = [chain.convolution, chain.pool] * 2
        layers += [chain.norm, chain.norm, chain.resize, chain.pad, chain.dense]
        try:
            for _ in range(chain.pick(1, 1, 2, 3)):
                chain.pick(*layers)()
                if chain.random.random() < 0.2:
                    chain.add(chain.pick("Relu", "LeakyRelu"))
        except Exception:  # its errors share no base class
            continue
        return Case(str(number), chain.model(), {"x": chain.x}, {chain.nodes[-1].name: chain.y})
    raise RuntimeError("ONNX Runtime's CPU refused a hundred graphs in a row")
