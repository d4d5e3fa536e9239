"""Both layouts on the HTP emulator, against ONNX Runtime's CPU."""

import asyncio
import json
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import aioqnn
from aioqnn.profile import Tracing
from aioqnn.transcribe import _window
from aioqnn.transcribe._rules import Choices
from aioqnn.transcribe._transcriber import whisper_graphs
from tests.compose.test_memory import allocated, registrations  # noqa: F401
from tests.support import hub

from .conftest import recording
from .whispers import (
    ENGLISH,
    PREVIOUS,
    SPANISH,
    START,
    TIME,
    TRANSCRIBE,
    WORDS,
    merge_decoders,
    sound,
    write_compiled,
)

CODES = {ENGLISH: "en", SPANISH: "es"}


def first_phrases(reference, samples, opening):
    """The reference's tokens for a window, up to the end of its last whole phrase."""
    tokens, lead = reference.greedy(samples, opening)
    assert lead > 0.1, "float16 could tip a choice: take another sound"
    times = [at for at, token in enumerate(tokens) if token >= TIME]
    return tokens[: times[1::2][-1] + 1] if len(times) > 1 else tokens


def tokens_of(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


@pytest.mark.parametrize("layout", ["export", "merged", "compiled"])
async def test_the_npu_gives_the_cpus_tokens_and_language(
    export, compiled, layout, reference, tmp_path
):
    folder, languages = compiled if layout == "compiled" else export, set()
    if layout == "merged":
        folder = merge_decoders(shutil.copytree(export, tmp_path / "merged"))
    async with aioqnn.open_transcriber(hub.cached(folder, tmp_path), fallback=None) as whisper:
        for seed in (7, 6, 1):
            samples = sound(2, seed)
            language = reference.language(samples)
            expected = first_phrases(reference, samples, [START, language, TRANSCRIBE])
            transcript = await whisper.transcribe(samples)
            assert tokens_of(transcript)[: len(expected)] == expected
            assert transcript.language == CODES[language]
            words = [WORDS[token] for token in tokens_of(transcript) if token < TIME]
            assert transcript.text == "".join(words).strip()
            languages.add(language)
    assert languages == {ENGLISH, SPANISH}


async def test_a_language_and_a_prompt_reach_the_model(whisper, reference):
    samples = sound(2, 6)  # which is Spanish
    expected = first_phrases(reference, samples, [START, ENGLISH, TRANSCRIBE])
    transcript = await whisper.transcribe(samples, language="en-GB")
    assert (transcript.language, tokens_of(transcript)[: len(expected)]) == ("en", expected)
    samples = sound(2, 13)
    expected = first_phrases(reference, samples, [PREVIOUS, 5, 9, START, ENGLISH, TRANSCRIBE])
    transcript = await whisper.transcribe(samples, prompt=WORDS[5] + WORDS[9])
    assert tokens_of(transcript)[: len(expected)] == expected
    with pytest.raises(aioqnn.InputError, match=r"'German'.*knows en, es"):
        await whisper.transcribe(samples, language="German")
    with pytest.raises(aioqnn.InputError, match="from 0 to 1"):
        await whisper.transcribe(samples, temperature=1.5)


async def test_a_long_recording_goes_on_from_the_last_whole_phrase(whisper, reference):
    samples = np.concatenate([np.zeros(64_000, np.float32), sound(2, 0), sound(0.5, 1)])
    steps = []
    transcript = await whisper.transcribe(samples, progress=lambda *step: steps.append(step))
    first, second, *_ = segments = transcript.segments
    opening = [START, ENGLISH, TRANSCRIBE]
    assert list(first.tokens) == first_phrases(reference, samples[64_000:96_000], opening)
    assert first.end == pytest.approx(4 + (first.tokens[-1] - TIME) * 0.02)
    window = samples[round(first.end * 16_000) :][:32_000]
    assert list(second.tokens[:3]) == reference.greedy(window, opening, is_first=False)[0][:3]
    assert second.start == pytest.approx(first.end + (second.tokens[0] - TIME) * 0.02)
    times = [time for segment in segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and times[-1] <= transcript.duration == 6.5
    assert steps[:4] == [(0, 6.5), (2, 6.5), (4, 6.5), (first.end, 6.5)]
    assert steps[-1] == (6.5, 6.5)


async def test_files_give_the_words_of_their_samples_also_at_once(whisper):
    expected = await whisper.transcribe(sound(2, 7))
    files = recording(sound(2, 7), codec="pcm_f32le"), recording(sound(2, 7), channels=2)
    others = await asyncio.gather(
        whisper.transcribe(sound(0.3, 3)), *map(whisper.transcribe, files)
    )
    assert [one.segments for one in others[1:]] == [expected.segments] * 2


async def test_caches_that_the_driver_cannot_allocate_are_ordinary_memory(
    whisper, reference, monkeypatch
):
    async def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(aioqnn.Backend, "shared_array", refuse)
    expected = first_phrases(reference, sound(2, 7), [START, ENGLISH, TRANSCRIBE])
    assert tokens_of(await whisper.transcribe(sound(2, 7))) == expected


async def test_the_encoder_writes_straight_into_shared_memory(
    compiled,
    reference,
    conformance,
    allocated,  # noqa: F811
):
    async with aioqnn.open_transcriber(compiled, backend=conformance.path) as whisper:
        transcript = await whisper.transcribe(sound(2, 7))
    opening = [START, ENGLISH, TRANSCRIBE]
    assert tokens_of(transcript) == first_phrases(reference, sound(2, 7), opening)
    encoder, step, *_ = (call.arguments for call in conformance.journal("execute"))
    handles = {entry.created for entry in registrations(conformance)}
    assert {encoder["output_memory"], step["input_memory"]} <= handles


async def test_the_encoders_outputs_are_converted_to_the_decoders_dtype(reference, tmp_path):
    async with aioqnn.open_transcriber(await write_compiled(tmp_path, "float")) as whisper:
        encoder, decoder = whisper_graphs(whisper)
        assert encoder.outputs["k_cache_cross_0"].dtype != decoder.inputs["k_cache_cross_0"].dtype
        transcript = await whisper.transcribe(sound(2, 7))
    opening = [START, ENGLISH, TRANSCRIBE]
    assert tokens_of(transcript) == first_phrases(reference, sound(2, 7), opening)


async def test_silence_has_no_words_and_costs_no_call_and_no_memory(compiled):
    async with aioqnn.Backend() as backend:
        whisper = await aioqnn.open_transcriber(compiled, backend=backend)
        tracemalloc.start()
        try:
            for seconds in (0, 200):
                transcript = await whisper.transcribe(np.broadcast_to(0.0, seconds * 16_000))
                assert transcript == aioqnn.Transcript(None, seconds, ())
            assert tracemalloc.get_traced_memory()[1] < 3e6  # a copy of the samples is 12.8 MB
        finally:
            tracemalloc.stop()
        assert backend.statistics().completed == 0
        await whisper.aclose()
        with pytest.raises(aioqnn.ClosedError):
            await whisper.transcribe(sound(1))


async def test_a_steady_sound_has_no_words_if_the_model_doubts_it(whisper, monkeypatch):
    hiss = np.random.default_rng(0).normal(0, 0.02, 32_000)
    monkeypatch.setattr(_window, "NO_SPEECH_IF_STEADY", 0)  # this model is sure of everything
    assert await whisper.transcribe(hiss) == aioqnn.Transcript(None, 2, ())
    assert (await whisper.transcribe(sound(2, 7))).text


async def test_a_poor_guess_is_tried_again_without_encoding_again(compiled, monkeypatch):
    verdicts = [False, True]
    monkeypatch.setattr(Choices, "is_poor", lambda _: verdicts.pop())
    async with aioqnn.Backend() as backend:
        whisper = await aioqnn.open_transcriber(compiled, backend=backend, name="tiny")
        transcript = await whisper.transcribe(sound(2, 7))
        calls = [call.model for call in backend.timeline() if call.model.endswith("coder")]
    # Each try takes a step for each token and for the end. The opening runs once.
    steps = 2 + 2 * (len(tokens_of(transcript)) + 1)
    assert (verdicts, calls) == ([], ["tiny.encoder", *["tiny.decoder"] * steps])


async def test_one_span_holds_the_encoders_call_and_the_steps_and_no_words(compiled):
    exporter, tracers = InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    async with (
        aioqnn.Backend(tracing=Tracing(tracer_provider=tracers)) as backend,
        aioqnn.open_transcriber(compiled, backend=backend, name="tiny", priority="low") as whisper,
    ):
        transcript = await whisper.transcribe(sound(2, 7))
    spans = exporter.get_finished_spans()
    [root] = [span for span in spans if span.name == "transcription tiny"]
    calls = [span for span in spans if span.parent and span.parent.span_id == root.context.span_id]
    count = len(tokens_of(transcript))
    steps = ["qnn.execute tiny.decoder"] * (3 + count)
    assert [span.name for span in calls] == ["qnn.execute tiny.encoder", *steps]
    assert {span.attributes["qnn.priority"] for span in calls} == {"low"}
    assert root.attributes["gen_ai.usage.output_tokens"] == count
    assert not any(transcript.text in span.to_json() for span in spans)


@pytest.mark.parametrize("calls_before", [0, 3])
async def test_a_call_that_is_given_up_ends_at_once_and_does_no_harm(
    compiled, conformance, calls_before
):
    async with aioqnn.open_transcriber(compiled, backend=conformance.path) as whisper:
        expected, token = await whisper.transcribe(sound(2, 7)), aioqnn.CancelToken()
        conformance.hang()
        call = asyncio.ensure_future(whisper.transcribe(sound(2, 5), cancel=token))
        for _ in range(calls_before):
            (await conformance.held())[0].release()
        await conformance.held()
        token.cancel()
        with pytest.raises(aioqnn.AbortedError):
            await call
        with pytest.raises(aioqnn.TimedOutError):
            await whisper.transcribe(sound(2, 5), timeout=0.01)
        conformance.resume()
        assert await whisper.transcribe(sound(2, 7)) == expected


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def change(name, **values):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))

    return edit


def other_weights(folder):
    model = onnx.load(path := folder / "decoder_with_past_model.onnx")
    head = next(one for one in model.graph.initializer if one.name == "head")
    head.raw_data = head.raw_data[64:] + head.raw_data[:64]
    onnx.save(model, path)


def two_encoders(folder):
    shutil.copy(folder / "HfWhisperEncoder.bin", folder / "HfWhisperDecoder.bin")


@pytest.mark.parametrize(
    ("layout", "damage", "words"),
    [
        ("export", shutil.rmtree, "does not exist"),
        ("export", remove("decoder_with_past_model.onnx"), "lacks decoder_with_past_model.onnx"),
        ("export", change("config.json", model_type="t5"), 'of type "t5"'),
        ("export", other_weights, "gives other results than"),
        ("compiled", remove("HfWhisperDecoder.bin"), 'no model with "decoder" in its name'),
        ("compiled", remove("tokenizer.json"), "lacks tokenizer.json.*Hugging Face"),
        ("compiled", change("generation_config.json", no_timestamps_token_id=49), "do not fit"),
        ("compiled", two_encoders, 'not laid out as AI Hub.*lacks "input_ids"'),
    ],
)
async def test_a_wrong_folder_is_refused(export, compiled, tmp_path, layout, damage, words):
    damage(folder := shutil.copytree(export if layout == "export" else compiled, tmp_path / "a"))
    with pytest.raises((aioqnn.ModelError, aioqnn.UnsupportedError), match=words):
        await aioqnn.open_transcriber(folder)


@pytest.mark.parametrize("opener", ["open_generator", "open_embedder", "open_transcriber"])
@pytest.mark.parametrize(
    "wrong", ["folder", "priority", "profile", "rewrite", "progress", "cancel"]
)
async def test_a_wrong_argument_is_refused_before_the_folder_is_read(opener, wrong):
    with pytest.raises(aioqnn.InputError, match=wrong):
        await getattr(aioqnn, opener)(**{"folder": "no such folder", wrong: 1.5})
