"""`Session.chat`: its prompts, its text, and what it keeps between turns."""

import json
import random

import numpy as np
import pytest

import aioqnn
from aioqnn._formats.tokenizer import TokenizerFile
from aioqnn.generate import _export, _template
from aioqnn.generate._chat import StopStrings, TextDecoder
from aioqnn.generate._folders import find_model
from aioqnn.generate._template import Template
from aioqnn.generate._tokenizer import Tokenizer

from . import bundles, exports
from .bundles import TEMPLATE, greedy

HELLO = [{"role": "user", "content": "t27 t5 t14"}]


async def answer(session, messages, **options):
    async with session.chat(messages, **options) as reply:
        assert "".join([piece async for piece in reply]) == reply.text
    return reply


async def test_a_second_turn_runs_only_its_new_tokens(copy):
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    async with aioqnn.open_generator(copy) as model:
        session = model.session()
        first = await answer(session, HELLO, max_tokens=4)
        assert first.text == greedy("t3 t9 t27 t5 t14 t8", 4)
        assert (first.finish_reason, first.prompt_tokens, first.completion_tokens) == (
            "length",
            6,
            4,
        )
        turns = [{"role": "assistant", "content": first.text}, {"role": "user", "content": "t1"}]
        second = await answer(session, HELLO + turns, max_tokens=3)
        assert (second.prompt_tokens, second.cached_tokens) == (12, 9)
        assert second.text == (await answer(model.session(), HELLO + turns, max_tokens=3)).text

        held = session.tokens
        for messages, cause in (
            ([{"role": "user", "content": "t1 " * 29}], "has 32 tokens.*takes 32"),
            ([{"role": "user", "content": " " * 2000}], "over 1,024 characters"),
            ([{"role": "user", "content": "\ud800"}], "Unicode"),
            ([{"role": "user", "content": "t1", "when": object()}], "only what JSON can"),
            ([{"role": "user"}], '"content"'),
            ("hello", "must be a list"),
        ):
            with pytest.raises(aioqnn.InputError, match=cause):
                await answer(session, messages)
        assert session.tokens == held

        for script, options, expected in (
            ([1, 2, 47], {}, ("t1 t2", "stop")),
            ([1, 2, 3, 4], {"stop": "2 t3"}, ("t1 t", "stop")),
            ([1, 2], {"stop": ["2 t3"], "max_tokens": 2}, ("t1 t2", "length")),
            ([1] * 26, {"max_tokens": 99}, (" ".join(["t1"] * 26), "length")),
        ):
            reply = await answer(session, HELLO, sample=lambda _, s=script: s.pop(0), **options)
            assert (reply.text, reply.finish_reason) == expected


async def test_a_folder_with_no_template_refuses_a_chat(model):
    with pytest.raises(aioqnn.ModelError, match="has no chat template"):
        await answer(model.session(), HELLO)


def test_a_template_has_what_transformers_gives_it():
    source = """\
{% if tools is not none or documents is not none %}TOOLS{% endif %}
{{ bos_token }}{{ pad_token is defined }}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% if message.role == "tool" %}{{ raise_exception("No tools here") }}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ strftime_now("%Y") | length }}{% endif %}"""
    template = Template("model", source, {"bos_token": "<s>"})
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": "<é> & '"}]
    assert template.render(messages, 99) == """<s>False\n{"role": "user", "content": "<é> & '"}4"""
    with pytest.raises(aioqnn.InputError, match="refuses these messages: No tools here"):
        template.render([{"role": "tool", "content": ""}], 99)


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ (messages | length + 8) ** 99999999999 }}",
        "{% set n = namespace(s=1) %}{% for a in 'x' * 99 %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    ],
)
def test_a_template_that_never_ends_is_stopped_and_the_next_request_is_served(runaway, monkeypatch):
    monkeypatch.setattr(_template, "SECONDS", 0.3)
    template = Template("model", f"{{% if messages %}}{runaway}{{% endif %}}fine", {})
    with pytest.raises(aioqnn.ModelError, match=r"did not finish within|too much memory"):
        template.render(HELLO, 99)
    monkeypatch.undo()
    assert template.render([], 99) == "fine"


def test_a_bundle_names_its_tokenizer_its_first_token_and_its_sampling(copy):
    (copy / "tokenizer.json").rename(copy / "words.json")
    context = {"size": 32, "bos-token": 3, "eos-token": 47}
    sampler = {"temp": 0.8, "top-k": 40, "top-p": 0.95, "seed": 42}
    bundles.configure(
        copy, tokenizer={"path": "C:\\m\\words.json"}, context=context, sampler=sampler
    )
    named = [{"name": "default", "template": "{{ bos_token }} t1 {{ eos_token }}"}]
    (copy / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    tokenizer = Tokenizer("model", find_model(copy).text)
    assert tokenizer.encode_text("t1", 32) == tokenizer.encode_text("t3 t1", 32) == [3, 1]
    assert tokenizer.encode_chat(HELLO, 32) == [3, 1, 47]
    assert tokenizer.sampling == (0.8, 40, 0.95, 1, None)


def test_a_path_names_one_variant_and_the_folders_sampling_applies(tmp_path):
    (exports.write(tmp_path) / "onnx").mkdir()
    variant = (tmp_path / "model.onnx").rename(tmp_path / "onnx/model_fp16.onnx")
    (tmp_path / "onnx/model.onnx").touch()
    settings = {"do_sample": True, "top_p": 0.8, "repetition_penalty": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    export = find_model(variant)
    assert (export.path, export.text.sampling) == (variant, (1, 50, 0.8, 2, None))
    sample = export.text.sampling.changed(temperature=0).sampler([0, 0, 2])
    assert [sample(np.array(row)) for row in ([3.0, 2, 1], [3.0, 1, 1], [-1.0, -1.5, -3])] == [
        1,
        0,
        1,
    ]


async def test_an_export_that_no_npu_holds_is_refused_before_it_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(_export, "_LARGEST_BINARY", 10_000)  # its weights take 10,600 in float16
    monkeypatch.delattr(_export, "prepare_step")
    with pytest.raises(aioqnn.ModelError, match="Use a smaller model"):
        await aioqnn.open_generator(exports.write(tmp_path))


def test_streamed_text_is_the_whole_text_however_tokens_split_it(tmp_path):
    """Each token is one byte, as in Llama's byte fallback. The last character may be cut short."""
    model = {"type": "BPE", "vocab": {f"<0x{n:02X}>": n for n in range(256)}, "merges": []}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    settings = {"version": "1.0", "model": model | {"byte_fallback": True}, "decoder": decoder}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    decode, draw = TokenizerFile(path).decode, random.Random(0)
    for _ in range(500):
        whole, *stops = ("".join(draw.choices("ab é語😀", k=size)) for size in (20, 2, 3))
        decoder, cutter, text = TextDecoder(decode), StopStrings(stops), ""
        for byte in whole.encode():
            text += "" if cutter.found else cutter.add(decoder.add(byte))
        ends = [end for end in range(21) if whole[:end].endswith(tuple(stops))]
        stop = (
            max((one for one in stops if whole[: ends[0]].endswith(one)), key=len) if ends else ""
        )
        assert text + cutter.held == (whole[: ends[0] - len(stop)] if ends else whole)
    for prompt in ("語語", "語é", "é語", "😀a"):  # as /v1/completions continues one
        decoder = TextDecoder(decode, list(prompt.encode()))
        assert "".join(map(decoder.add, "語 é".encode())) + decoder.flush() == "語 é"
    decoder = TextDecoder(decode)
    assert [decoder.add(0xE8), decoder.flush()] == ["", "\ufffd"]
