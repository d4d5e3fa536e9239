"""Ordinary ONNX exports with a cache, against ONNX Runtime's CPU on the export as it is."""

import itertools
import json

import numpy as np
import pytest

import aioqnn
from aioqnn import InputError, ModelError, UnsupportedError
from aioqnn._cache import folder as cache
from aioqnn._formats.onnx.reader import Value
from aioqnn._subprocess.messages.record import checked_inputs
from aioqnn.generate._export import check_unquantized
from aioqnn.generate._prepare import prepare_step
from tests.support import needs

from . import exports
from .conftest import generated

CODES = aioqnn.Quantization(0.1, 128)


async def follows_the_cpu(model, folder, counts):
    reference, random, session = (
        exports.Reference(folder),
        np.random.default_rng(0),
        model.session(),
    )
    for count in counts:
        if count < 0:
            session.rewind(-count)
            continue
        logits = await session.feed(random.integers(0, model.vocab_size, count))
        expected = reference(session.tokens)
        np.testing.assert_allclose(logits, expected, atol=0.02 * np.abs(expected).max())


def test_only_the_logits_may_be_quantized(tmp_path):
    def codes(name):
        return aioqnn.TensorInfo(name, (1,), np.dtype("f4"), np.dtype("u1"), CODES)

    check_unquantized(tmp_path, [codes("logits")])
    with pytest.raises(UnsupportedError, match='quantized inputs or outputs: "cos"'):
        check_unquantized(tmp_path, [codes("logits"), codes("cos")])


async def test_chunks_steps_rewinds_a_second_turn_and_far_positions(tmp_path):
    folder = exports.write(tmp_path, external=True)
    async with aioqnn.open_generator(folder, context_length=1088) as model:
        assert (model.context_length, model.vocab_size, model.stop_tokens) == (1088, 48, {46, 47})
        await follows_the_cpu(model, folder, [70, 1, 1, -5, 1, 40, 930, 1, -3, 45, 1])
    before = {entry.key: entry.path.stat().st_mtime_ns for entry in cache.entries()}
    async with aioqnn.open_generator(folder, context_length=1088) as model:
        answer = await generated(model.session(), [3, 9, 27, 5, 14, 8], max_tokens=5)
    assert answer == [7, 8, 5, 20, 21]
    assert {entry.key: entry.path.stat().st_mtime_ns for entry in cache.entries()} == before


async def test_optimums_llama():
    folder = needs.public_folder("AIOQNN_SAMPLES") / "exports/tiny_llama"
    async with aioqnn.open_generator(folder, context_length=48, verify=True) as model:
        await follows_the_cpu(model, folder, [20, 1, -2, 28, 1])


async def test_positions_from_the_caches_shape_and_a_sliding_window(tmp_path):
    folder = exports.write(tmp_path, positions="counted", window=24)
    (folder / "config.json").write_text('{"sliding_window": 24}')
    async with aioqnn.open_generator(folder, context_length=300, fallback=None) as model:
        await follows_the_cpu(model, folder, [5, 1, 17, 1, 1, 45, -3, 1, 190, 1, 39, 1, 1])


async def test_optimums_gemma_which_has_no_position_ids():
    folder = needs.public_folder("AIOQNN_SAMPLES") / "exports/tiny_gemma2"
    with np.load(folder / "expected.npz") as saved:
        ids, expected = saved["ids"], saved["logits"]  # from transformers
    async with aioqnn.open_generator(folder, context_length=600, fallback=None) as model:
        session = model.session()
        for start, end in itertools.pairwise([0, 1, 2, 9, 10, 38, 39, 40]):
            logits = await session.feed(ids[start:end])
            np.testing.assert_allclose(logits, expected[end - 1], atol=0.01 * expected.max())
        await follows_the_cpu(model, folder, [510, 1, 49])  # its window is 512


@pytest.mark.uses_host
async def test_a_fault_that_real_text_reaches_moves_to_the_host_or_raises(tmp_path):
    folder = exports.write(tmp_path, gain=3000)
    words = {"unknown": 0, "The": 3, "ferry": 9}  # the text of the check begins so
    tokenizer = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "unknown"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8-sig")
    step = await prepare_step(folder / "model.onnx", 16, 0, None, folder / "tokenizer.json")
    assert step.prompt.ids[:3] == [3, 9, 0]
    with pytest.raises(ModelError, match="gives wrong results"):
        await aioqnn.open_generator(folder, context_length=16, fallback=None).__aenter__()
    async with aioqnn.open_generator(folder, context_length=16) as model:
        session, reference = model.session(), exports.Reference(folder)
        for ids in ([3, 9, 5], [9], [4]):
            logits, expected = await session.feed(ids), reference(session.tokens)
            np.testing.assert_allclose(logits, expected, atol=0.02 * np.abs(expected).max())


def test_a_cache_that_the_steps_of_a_check_share_is_copied_once():
    past, inputs = np.ones(4, np.float32), [Value(name, "float32", (4,)) for name in ("past", "x")]
    steps = [{"past": past, "x": np.full(4, at, np.float32)} for at in range(2)]
    first, second = checked_inputs(steps, "m", inputs)
    assert first["past"] is second["past"] is not past
    assert (first["x"][0], second["x"][0]) == (0, 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"extra": "int64[b, s] token_type_ids,"}, 'input "token_type_ids"'),
        ({"late": "keys"}, "other results once its cache has a fixed size"),
        ({"late": "window", "window": 60}, "other results once its cache has a fixed size"),
    ],
)
async def test_an_export_that_would_be_wrong_is_refused(tmp_path, changes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        await aioqnn.open_generator(
            exports.write(tmp_path, **changes), context_length=64
        ).__aenter__()


async def test_a_context_past_a_window_that_the_export_lacks(tmp_path):
    (exports.write(tmp_path) / "config.json").write_text('{"sliding_window": 64}')
    with pytest.raises(InputError, match="from 2 to 64"):
        await aioqnn.open_generator(tmp_path, context_length=65).__aenter__()
