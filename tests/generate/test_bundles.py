"""Bundles for Genie, against Genie itself and against NumPy."""

import itertools
import json
import shutil

import numpy as np
import pytest

import aioqnn
from aioqnn import InputError, ModelError, UnsupportedError
from aioqnn.generate._genie import sharing_spill_fill
from aioqnn.options import HtpOptions, Options
from tests.conformance import until

from . import bundles, genie
from .conftest import generated

PROMPT = [3, 9, 27, 5, 14, 8]
TRAINED = "original-max-position-embeddings"
LONG = {"rope-type": "longrope", "short-factor": [1, 1.5, 2, 3], "long-factor": [4, 2, 9, 5]}
SCALINGS = [
    None,
    {"rope-type": "llama3", "factor": 8, "low-freq-factor": 1, "high-freq-factor": 4, TRAINED: 16},
    LONG | {"factor": 4, TRAINED: 8},
    LONG | {"factor": 1, TRAINED: 32},
    LONG | {"factor": 4, TRAINED: 32},
]


def assert_close(logits, ids, **rope):
    expected = bundles.reference(ids, **rope)
    assert (logits.dtype, logits.shape) == (np.float32, (bundles.VOCAB,))
    np.testing.assert_allclose(logits, expected, atol=0.04 * np.abs(expected).max())


async def test_a_bundle_cannot_be_verified(bundle):
    with pytest.raises(InputError, match="not plain ONNX"):
        async with aioqnn.open_generator(bundle, verify=True):
            pass


@pytest.mark.parametrize("given", [None, Options(graphs=["a"]), HtpOptions(graphs=["a"])])
def test_other_options_keep_a_bundles_spill_fill_group(given):
    options = sharing_spill_fill(given, 4096)
    assert (options.spill_fill.size, options.graphs) == (4096, given and given.graphs)
    assert sharing_spill_fill(options, 1) is options


async def test_tokens_equal_those_of_genie(bundle, tmp_path):
    folders = [
        bundles.configure(shutil.copytree(bundle, tmp_path / str(number)), scaling=scaling)
        for number, scaling in enumerate(SCALINGS)
    ]
    answers = [tokens for tokens, _ in genie.generate(folders, PROMPT)]
    assert len({tuple(tokens) for tokens in answers}) == len(SCALINGS)
    for folder, expected in zip(folders, answers, strict=True):
        async with aioqnn.open_generator(folder) as model:
            assert await generated(model.session(), PROMPT, max_tokens=26) == expected, folder


async def test_logits_follow_numpy_through_chunks_steps_rewinds_and_both_lengths(model):
    assert (model.context_length, model.vocab_size, model.stop_tokens) == (32, 48, {47})
    random, session, ids = np.random.default_rng(0), model.session(), []
    for count in (9, 1, 1, 3, 4, -7, 1, 2, -13, 30, -1, 1, -20, 1, 20):
        if count < 0:
            session.rewind(-count)
            del ids[count:]
        else:
            ids += random.integers(0, 48, count).tolist()
            assert_close(await session.feed(ids[-count:]), ids)
        assert session.tokens == ids
    assert len(ids) == 32
    assert_close(await session.feed([]), ids)


async def test_what_was_rewound_leaves_no_trace(model):
    straight, wandering = model.session(), model.session()
    await straight.feed(PROMPT[:4])
    await wandering.feed([*PROMPT[:4], *range(20, 40)])
    wandering.rewind(20)
    np.testing.assert_array_equal(await wandering.feed([7]), await straight.feed([7]))


async def test_each_binary_is_loaded_once_and_a_step_is_one_call(bundle, conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        async with aioqnn.open_generator(bundle, backend=backend) as model:
            await model.session().feed(PROMPT)
        assert len(conformance.journal("contextCreateFromBinary")) == 3
        assert backend.statistics().completed == 2
        assert len(conformance.journal("execute")) == 2 + 3  # no logits for the first chunk
        assert "context" not in conformance.live()


async def test_embeddings_from_a_table(tmp_path):
    await bundles.write(tmp_path, (4,), embeddings=True)
    (np.rint(bundles.TABLE * 1000) + 9000).astype("<u2").tofile(tmp_path / "table.bin")
    codes = {"datatype": "ufixed16", "quant-param": {"scale": 0.001, "offset": -9000}}
    bundles.configure(tmp_path, embedding={"lut-path": "table.bin", **codes})
    async with aioqnn.open_generator(tmp_path) as model:
        assert model.context_length == 29  # it has no graph for one token
        assert_close(await model.session().feed(PROMPT), PROMPT)


async def test_one_graph_a_binary_with_float16_edges_and_other_hidden_names(tmp_path):
    config = json.loads((bundles.configure(tmp_path) / "genie_config.json").read_text())
    names = config["dialog"]["engine"]["model"]["binary"]["ctx-bins"] = []
    async with aioqnn.Backend() as backend:
        for width, number in itertools.product((4, 1), (1, 2, 3)):
            context = await backend.create_context()
            await bundles.compose(context, number, width, 32, make=bundles.OtherPart)
            names.append(f"{len(names)}.bin")
            await context.save(tmp_path / names[-1])
    (tmp_path / "genie_config.json").write_text(json.dumps(config))
    async with aioqnn.open_generator(tmp_path) as model:
        session = model.session()
        for ids in (PROMPT, [1], [2, 3]):
            assert_close(await session.feed(ids), session.tokens)


async def test_a_bundle_that_was_moved_and_saved_by_notepad(copy, tmp_path):
    config = copy / "genie_config.json"
    (copy / "llama.json").write_text(config.read_text().replace("/", "\\\\"), "utf-16")
    config.unlink()
    async with aioqnn.open_generator(copy.rename(tmp_path / "moved"), context_length=12) as model:
        assert model.context_length == 12
        assert_close(await model.session().feed(PROMPT), PROMPT)


@pytest.mark.parametrize(
    ("tokens", "vocab_size", "stops"),
    [
        ({"n-vocab": 40, "eos-token": 39}, 40, {39}),  # the logits are padded
        ({"n-vocab": 40, "eos-token": 45, "eot-token": 43}, 48, {43, 45}),  # as in Qwen 2.5's
        ({"n-vocab": 64, "eos-token": 2, "eot-token": 60}, 48, {2}),  # as in Mistral's
    ],
)
async def test_published_configurations_misstate_the_vocabulary(copy, tokens, vocab_size, stops):
    async with aioqnn.open_generator(bundles.configure(copy, context=tokens)) as model:
        assert (model.vocab_size, model.stop_tokens) == (vocab_size, stops)
        assert len(await model.session().feed(stops)) == vocab_size


async def test_a_bundle_whose_configuration_is_broken_or_missing(copy):
    (copy / "genie_config.json").unlink()
    (copy / "llama.json").write_text('{"dialog": {"engine": {},}}')
    with pytest.raises(ModelError, match=r"llama\.json cannot be read as JSON.* line 1"):
        await aioqnn.open_generator(copy).__aenter__()
    (copy / "llama.json").unlink()
    with pytest.raises(ModelError, match=r"no configuration.* genie_config\.json"):
        await aioqnn.open_generator(copy).__aenter__()


async def test_an_unknown_input_is_refused_by_name(tmp_path):
    await bundles.write(tmp_path, (1,), extra="per_layer_inputs")
    with pytest.raises(UnsupportedError, match='input "per_layer_inputs"'):
        await aioqnn.open_generator(tmp_path).__aenter__()


@pytest.mark.parametrize(
    ("old", "new", "kind", "cause"),
    [
        ('"basic"', '"ssd-q1"', UnsupportedError, 'dialog type "ssd-q1"'),
        (
            '"rope-dim"',
            '"rope-scaling": {"rope-type": "qwen2vl-mrope"}, "x"',
            UnsupportedError,
            "mrope",
        ),
        ('"rope-dim": 4', '"rope-dim": 8', ModelError, r'rope-dim" in .* must be 4'),
        ('"size": 32', '"size": "32"', ModelError, r'"dialog\.context\.size" .* whole number'),
        ("part_2_of", "part_3_of", ModelError, r"parts \[1, 3\] of the 3"),
        ("part_2_of", "part_9_of", ModelError, r"part_9_of_3\.bin does not exist"),
        ("}}}}", "}", ModelError, "cannot be read as JSON"),
    ],
)
async def test_configurations_that_cannot_be_used(copy, old, new, kind, cause):
    config = copy / "genie_config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(kind, match=cause):
        await aioqnn.open_generator(copy).__aenter__()


async def test_folders_that_cannot_be_used(bundle, tmp_path):
    async def refused(folder, kind, cause, **options):
        with pytest.raises(kind, match=cause):
            await aioqnn.open_generator(folder, **options).__aenter__()

    await refused(bundle, InputError, "at most 32", context_length=33)
    await refused(bundle / "part_1_of_3.bin", ModelError, "is a file")
    await refused(tmp_path, ModelError, "holds no language model")
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"type": "decoder-pipeline"}}))
    await refused(tmp_path, UnsupportedError, "ONNX Runtime GenAI.*onnxruntime-genai")


async def test_a_bundles_own_mode_holds_while_it_generates_unless_the_user_chose_one(copy):
    cores = [{"core_id": 0, "perf_profile": "burst"}]
    (copy / "htp_backend_ext_config.json").write_text(json.dumps({"devices": [{"cores": cores}]}))
    async with aioqnn.Backend() as backend, aioqnn.open_generator(copy, backend=backend) as model:

        async def mode():
            async with model.session().generate(PROMPT):
                return backend.device.performance_mode

        assert (backend.device.performance_mode, await mode()) == ("default", "burst")
        await until(lambda: backend.device.performance_mode == "default")
        async with backend.device.performance("power_saver"):
            assert await mode() == "power_saver"
        await backend.device.set_performance("default")
        assert await mode() == "default"
