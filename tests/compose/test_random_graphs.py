"""Random small graphs give NumPy's results, before and after a round trip through a binary."""

import numpy as np
import pytest

F32 = np.float32

# Every op here is continuous with a small slope, so rounding to float16 cannot grow much.
UNARY = {
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "ElementWiseAbs": np.abs,
    "ElementWiseNeg": np.negative,
}
BINARY = {
    "ElementWiseAdd": np.add,
    "ElementWiseSubtract": np.subtract,
    "ElementWiseMultiply": np.multiply,
    "ElementWiseMaximum": np.maximum,
    "ElementWiseMinimum": np.minimum,
}


class RandomGraph:
    """Keeps NumPy's value beside each tensor that it adds."""

    def __init__(self, builder, seed):
        self.builder, self.rng = builder, np.random.default_rng(seed)
        self.values, self.inputs, self.outputs = {}, {}, {}
        count = self.rng.integers(2, 10)
        name = self.source(tuple(self.rng.integers(1, 7, 2)), as_input=True)
        for index in range(count):
            op_type, inputs, params, value = self.step(name)
            name = f"t{index}"
            shown = index == count - 1 or self.rng.random() < 0.3
            (builder.output if shown else builder.tensor)(name, value.shape, F32)
            builder.node(op_type, inputs, name, params=params)
            self.values[name] = value
            if shown:
                self.outputs[name] = value

    def pick(self, choices):
        return list(choices)[self.rng.integers(len(choices))]

    def source(self, shape, as_input):
        name = f"s{len(self.values)}"
        self.values[name] = value = self.rng.uniform(-1, 1, shape).astype(F32)
        if as_input:
            self.inputs[self.builder.input(name, shape, F32).name] = value
        else:
            self.builder.constant(name, value)
        return name

    def operand(self, shape):
        """An earlier tensor of this shape, a new input or a new constant."""
        earlier = [name for name, value in self.values.items() if value.shape == shape]
        if earlier and self.rng.random() < 0.6:
            return self.pick(earlier)
        return self.source(shape, as_input=self.rng.random() < 0.5)

    def step(self, a):
        x, axis = self.values[a], self.pick([0, 1])
        rows, columns = x.shape
        match self.pick(["unary", "binary", "binary", "matmul", "transpose", "concat", "mean"]):
            case "unary":
                op_type = self.pick(UNARY)
                return op_type, [a], {}, UNARY[op_type](x)
            case "binary":
                op_type = self.pick(BINARY)
                b = self.operand(self.pick([x.shape, (1, columns), (rows, 1)]))
                return op_type, [a, b], {}, BINARY[op_type](x, self.values[b])
            case "matmul":
                b = self.operand((columns, self.pick(range(1, 7))))
                return "MatMul", [a, b], {}, x @ self.values[b]
            case "transpose":
                return "Transpose", [a], {"perm": [1, 0]}, x.T
            case "concat":
                b = self.operand(x.shape)
                return "Concat", [a, b], {"axis": axis}, np.concatenate([x, self.values[b]], axis)
        return "ReduceMean", [a], {"axes": [axis], "keep_dims": True}, x.mean(axis, keepdims=True)


@pytest.mark.parametrize("seeds", [range(12), range(12, 24)], ids=str)
async def test_random_graphs(backend, seeds):
    error = 1e-2 if backend.info.name == "htp" else 1e-5
    for seed in seeds:
        async with await backend.create_context() as context:
            made = RandomGraph(context.builder("random"), seed)
            composed = await made.builder.finalize()
            async with await backend.load(await context.to_bytes()) as loaded:
                for graph in (composed, loaded.graph()):
                    outputs = await graph.execute(made.inputs)
                    assert outputs.keys() == made.outputs.keys()
                    scale = max(np.abs(value).max() for value in made.values.values())
                    for name, expected in made.outputs.items():
                        np.testing.assert_allclose(
                            outputs[name], expected, atol=error * scale, err_msg=f"seed {seed}"
                        )
