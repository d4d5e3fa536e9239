"""Small graphs composed through the API: quicker than compiling ONNX, and on any backend."""

import numpy as np

WEIGHTS = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)


def _names(context, name):
    """The first graph's tensors are "x" and "y". Later ones need names of their own."""
    prefix = f"{name}_" if context.graphs else ""
    return f"{prefix}x", f"{prefix}y"


async def matmul(context, name="matmul", weights=WEIGHTS, rows=8):
    """y = x @ weights, in float32."""
    builder = context.builder(name)
    x, y = _names(context, name)
    builder.input(x, (rows, weights.shape[0]), np.float32)
    builder.output(y, (rows, weights.shape[1]), np.float32)
    builder.node("MatMul", [x, builder.constant(f"{name}_weights", weights)], y, name="product")
    return await builder.finalize()


async def add(context, name="add", amount=1.0, shape=(4,), dtype=np.float32):
    """y = x + amount."""
    builder = context.builder(name)
    x, y = _names(context, name)
    builder.input(x, shape, dtype)
    builder.output(y, shape, dtype)
    constant = builder.constant(f"{name}_amount", np.full(1, amount, dtype))
    builder.node("ElementWiseAdd", [x, constant], y, name="sum")
    return await builder.finalize()


async def chain(context, name="chain", length=120, shape=(1, 8)):
    """Sigmoid and Tanh by turns, `length` nodes named "step<i>"."""
    builder = context.builder(name)
    x, y = _names(context, name)
    value = builder.input(x, shape, np.float32)
    for step in range(length):
        if step == length - 1:
            result = builder.output(y, shape, np.float32)
        else:
            result = builder.tensor(f"{name}_{step}", shape, np.float32)
        builder.node("Tanh" if step % 2 else "Sigmoid", value, result, name=f"step{step}")
        value = result
    return await builder.finalize()


async def binary(backend, *composers):
    """The context binary of the graphs that these compose, such as `binary(backend, matmul)`."""
    async with await backend.create_context() as context:
        for compose in composers or (matmul,):
            await compose(context)
        return await context.to_bytes()
