"""Compose a small classifier from QNN's ops, run it, and compare it with NumPy.

python examples/compose_and_run.py [backend]
"""

import asyncio
import sys

import numpy as np

import aioqnn

rng = np.random.default_rng(0)
HIDDEN = rng.normal(0, 0.3, (32, 16)).astype(np.float32)
BIAS = rng.normal(0, 0.1, 32).astype(np.float32)
CLASSES = rng.normal(0, 0.3, (32, 4)).astype(np.float32)


async def compose_classifier(context: aioqnn.Context, name: str, batch: int) -> aioqnn.Graph:
    builder = context.builder(name)
    # Tensor names must be unique in the whole context, so they carry the graph's.
    features = builder.input(f"{name}.features", (batch, 16), np.float32)
    hidden = builder.tensor(f"{name}.hidden", (batch, 32), np.float32)
    active = builder.tensor(f"{name}.active", (batch, 32), np.float32)
    logits = builder.tensor(f"{name}.logits", (batch, 4), np.float32)
    scores = builder.output(f"{name}.scores", (batch, 4), np.float32)
    weights = builder.constant(f"{name}.weights", HIDDEN)
    bias = builder.constant(f"{name}.bias", BIAS)
    classes = builder.constant(f"{name}.classes", CLASSES)

    builder.node("FullyConnected", [features, weights, bias], hidden)
    builder.node("Relu", hidden, active)
    builder.node("MatMul", [active, classes], logits)
    builder.node("Softmax", logits, scores, params={"axis": 1})
    return await builder.finalize()


async def check_classifier(graph: aioqnn.Graph) -> None:
    [features] = graph.inputs.values()
    batch = rng.normal(size=features.shape).astype(np.float32)
    [scores] = (await graph.execute(batch)).values()

    powers = np.exp(np.maximum(batch @ HIDDEN.T + BIAS, 0) @ CLASSES)
    expected = powers / powers.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(scores, expected, atol=5e-3)  # the NPU computes in float16
    print(f"{graph.name}: classes {scores.argmax(axis=1)}, as NumPy has them")


async def main(library: str = "htp") -> None:
    async with aioqnn.Backend(library) as backend:
        context = await backend.create_context()
        await check_classifier(await compose_classifier(context, "classifier", batch=4))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
