"""Small models that the emulator gets wrong unaided. They are in the folder AIOQNN_SAMPLES."""

import numpy as np
import onnxruntime
import pytest

import aioqnn
from tests.support import needs

WRONG = [
    *("averagepool_ceil", "averagepool_same_crash", "conv1d_same", "gatherelements_negative"),
    *("logsoftmax_single", "pad_edge", "pad_edge_conv1d", "residual_overflow", "resize_linear"),
    *("resize_nearest", "rmsnorm_spelt_out", "softplus"),
]
ORDINARY = [
    *("clip_q", "if_rate", "l2_large", "large_offset", "ln_mul", "logmel_silence", "rope_far"),
    *("silu_16bit", "stft_alarm"),
]
NEED_THE_HOST = {"if_rate", "large_offset", "logmel_silence", "residual_overflow", "rope_far"}


@pytest.fixture
async def backend():
    async with aioqnn.Backend() as backend:
        yield backend


def sample(name):
    [path] = needs.public_folder("AIOQNN_SAMPLES").glob(f"*/{name}.onnx")
    with np.load(path.with_suffix(".npz")) as inputs:
        return path, dict(inputs)


async def assert_right(graph, path, inputs):
    """Within 2% of each output's peak."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    actual = await graph.execute(inputs)
    for output, expected in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        allowed = 0.02 * np.abs(expected).max()
        np.testing.assert_allclose(actual[output.name], expected, rtol=0, atol=allowed)
    return actual


def on_npu(graph):
    return {name for part in graph.parts if part.backend == "htp" for name in part.nodes}


@pytest.mark.parametrize("name", [*WRONG, *ORDINARY])
@pytest.mark.uses_host
async def test_it_is_right_with_no_options(backend, name):
    path, inputs = sample(name)
    graph = (await backend.load(path)).graph()
    outputs = await assert_right(graph, path, inputs)
    if name not in NEED_THE_HOST:
        assert {part.backend for part in outputs.parts} == {"htp"}
    if name == "logmel_silence":
        assert on_npu(graph) == {"Conv_2", "Conv_4"}
        noise = np.random.default_rng(0).standard_normal(inputs["x"].shape, np.float32)
        for loudness in (1e-3, 1e-4, 1e-5):
            await assert_right(graph, path, {"x": noise * np.float32(loudness)})


@pytest.mark.uses_host
async def test_a_model_that_is_useless_on_the_cpu_too_is_reported_with_the_reason(backend, caplog):
    path, inputs = sample("absurd_scale")
    context = await backend.load(path)
    await assert_right(context.graph(), path, inputs)
    assert "absurd scale" in str(context.accuracy) and "aioqnn quantize" in caplog.text


@pytest.mark.uses_host
async def test_loud_audio_is_refused_or_mended_once_the_check_has_it(backend):
    path, inputs = sample("logmel_int16")
    with pytest.raises(aioqnn.ModelError, match="float16 ends at 65,504"):
        await backend.load(path, verify=inputs, fallback=None)
    await assert_right((await backend.load(path, verify=inputs)).graph(), path, inputs)
