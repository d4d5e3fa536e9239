import shutil

import numpy as np
import pytest

import aioqnn

from . import folders
from .folders import put, put_stages, reference, token_vectors

TEXTS = ["a b c", "d", "e f g h i j"]


@pytest.fixture
def folder(tmp_path):
    """Its export takes eight tokens exactly. All are equal, so the cache compiles it once."""
    return folders.write(tmp_path / "words", folders.LONGEST)


def assert_close(vectors, expected):
    np.testing.assert_allclose(vectors, np.array(expected, np.float32), atol=5e-3, strict=True)


async def test_texts_are_padded_for_an_export_of_one_length_and_run_on_the_npu(folder):
    async with aioqnn.open_embedder(folder) as model:
        assert_close(await model.embed(TEXTS), [reference(text) for text in TEXTS])
        assert [part.backend for part in model.graph.parts] == ["htp"]
        assert (await model.embed([])).shape == (0, 8)


async def test_a_long_text_is_refused_unless_it_may_be_cut(folder):
    model = await aioqnn.open_embedder(folder / "model.onnx")
    for text, size in (("a b c d e f g", "9 tokens"), ("a b c d e f " * 99, "1,188 characters")):
        with pytest.raises(aioqnn.InputError, match=f"text 1 has {size}.*truncate=True"):
            await model.embed(["a", text])
        assert_close(await model.embed([text], truncate=True), [reference("a b c d e f")])
    for texts, cause in (
        ("a b", "even for one"),
        ([1], "text 0 is a int"),
        (["\ud800"], "Unicode"),
    ):
        with pytest.raises(aioqnn.InputError, match=cause):
            await model.embed(texts)
    await model.aclose()
    with pytest.raises(aioqnn.ClosedError):
        await model.embed(["a"])


async def test_the_folder_says_how_to_pool_and_whether_to_normalize(folder):
    modes = ["lasttoken", "cls", "max", "mean_sqrt_len_tokens", "weightedmean"]
    put(
        put_stages(folder, "Transformer", "Pooling"),
        "1_Pooling/config.json",
        {"pooling_mode": modes},
    )
    prompts = {"prompts": {"query": "M "}, "default_prompt_name": "query", "truncate_dim": 38}
    put(folder, "config_sentence_transformers.json", prompts)
    put(folder, "sentence_bert_config.json", {"do_lower_case": True})
    rows = token_vectors("m a")
    expected = [rows[3], rows[0], rows.max(0), rows.sum(0) / 2, [0.1, 0.2, 0.3, 0.4] @ rows]
    async with aioqnn.open_embedder(folder) as model:
        assert_close(await model.embed(["A"]), [np.concatenate(expected)[:38]])


async def test_pooling_is_never_guessed_and_no_stage_is_skipped(folder):
    shutil.rmtree(folder / "1_Pooling")
    with pytest.raises(aioqnn.ModelError, match='pooling="mean"'):
        await aioqnn.open_embedder(folder)
    async with aioqnn.open_embedder(folder, pooling="max") as model:
        assert_close(await model.embed(["a b"]), [reference("a b", lambda rows: rows.max(0))])
    put_stages(folder, "Transformer", "Pooling", "Dense")
    with pytest.raises(aioqnn.UnsupportedError, match='"Dense"'):
        await aioqnn.open_embedder(folder, pooling="mean")


@pytest.mark.uses_host
async def test_an_open_length_needs_no_dims(tmp_path):
    steps = []
    async with aioqnn.open_embedder(folders.write(tmp_path), progress=steps.append) as model:
        assert_close(await model.embed(TEXTS[:1]), [reference(TEXTS[0])])
        await model.graph.ready()
        assert_close(await model.embed(TEXTS[:1]), [reference(TEXTS[0])])
        assert [part.backend for part in model.graph.parts] == ["htp"]
    assert steps
