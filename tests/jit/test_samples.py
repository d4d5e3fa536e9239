"""Small models after public bug reports give the CPU's answers with no options."""

import numpy as np
import pytest

import aioqnn
from tests.support import needs
from tests.support.models import Built

NAMES = ["logmel_int16", "rope_far"]
MORE = [
    *("across_rows", "clip_q", "if_rate", "l2_large", "large_offset", "ln_mul", "logmel_silence"),
    *("silu_16bit", "stft_alarm", "unmasked_mean"),
]
CPU, NPU = "onnxruntime", "htp"
#: Where the parts of each model run once it is ready, unless that is wholly on the NPU.
PARTS = {
    "logmel_int16": [NPU, CPU],  # the host has the nodes from the squaring to the logarithm
    "logmel_silence": [NPU, CPU],
    "large_offset": [CPU, NPU],  # the host standardizes the input
    "rope_far": [CPU],  # beside the angles, too little is left to pay for a trip to the NPU
    "if_rate": [CPU],  # all of its work is inside an If
}


def sample(name):
    folder = needs.public_folder("AIOQNN_SAMPLES") / "ordinary"
    return Built(folder / f"{name}.onnx", {}, {}, {}), dict(np.load(folder / f"{name}.npz"))


async def assert_agrees(graph, model, inputs):
    outputs = await graph.execute(inputs)
    for name, expected in model.reference(inputs).items():
        assert outputs[name].shape == expected.shape
        error = np.abs(outputs[name].astype(float) - expected)
        assert error.max() <= 0.08 * np.abs(expected).max(), (name, outputs.parts)
    return outputs


def later_calls(name, inputs):
    if name == "rope_far":
        return [inputs | {"position_ids": np.arange(at, at + 8)[None]} for at in range(0, 4001, 8)]
    if name.startswith("logmel"):  # it fades into faint noise
        x, random = inputs["x"], np.random.default_rng(0)
        loudest = x / np.abs(x).max() / 2
        noises = random.normal(0, 1e-5, (40, *x.shape))
        return [{"x": np.float32(loudest * 0.7**at + noise)} for at, noise in enumerate(noises)]
    return [inputs] * 2


@pytest.mark.parametrize(
    "name", [*NAMES, *(pytest.param(one, marks=pytest.mark.repeats(name=one)) for one in MORE)]
)
@pytest.mark.parametrize("warm_up", [True, False])
@pytest.mark.repeats(warm_up=False)
async def test_it_is_right_from_its_first_call(name, warm_up):
    model, inputs = sample(name)
    async with aioqnn.open_graph(model) as graph:
        if warm_up:
            random = np.random.default_rng(0)
            harmless = {
                key: random.random(one.shape, "f") if one.dtype.kind == "f" else np.zeros_like(one)
                for key, one in inputs.items()
            }
            await assert_agrees(graph, model, harmless)
            await graph.ready()
        await assert_agrees(graph, model, inputs)
        await graph.ready()
        for later in later_calls(name, inputs):
            outputs = await assert_agrees(graph, model, later)
            assert [part.backend for part in outputs.parts] == PARTS.get(name, [NPU])
        await graph.ready()
