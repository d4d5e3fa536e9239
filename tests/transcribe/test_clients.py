"""The command, the server's route and the assistant example."""

import json
import shutil

import httpx
import numpy as np
import openai
import pytest

from tests.cli.conftest import aioqnn  # noqa: F401
from tests.embed import folders
from tests.generate import bundles
from tests.generate.conftest import bundle  # noqa: F401
from tests.product.processes import python
from tests.serve.running import serving
from tests.support.jaeger import otlp_receiver
from tests.support.needs import ROOT

from .conftest import recording
from .whispers import ENGLISH, START, TIME, TRANSCRIBE, WORDS, sound


@pytest.fixture(scope="module")
def question(tmp_path_factory):
    (path := tmp_path_factory.mktemp("audio") / "question.flac").write_bytes(
        recording(sound(2, 7), form="flac", codec="flac")
    )
    return path


@pytest.fixture(scope="module")
def words(reference):
    """What the question says, from 0 to 1.74 seconds."""
    first, *tokens, last = reference.greedy(sound(2, 7), [START, ENGLISH, TRANSCRIBE])[0]
    assert (first, last) == (TIME, TIME + 87)
    return "".join(WORDS[token] for token in tokens).strip()


def test_the_command_prints_or_writes_each_format(aioqnn, compiled, question, words, tmp_path):  # noqa: F811
    assert aioqnn("transcribe", compiled, question)[:2] == (0, f"{words}\n")
    report = aioqnn("transcribe", compiled, question, "--json").json()
    assert (report["text"], report["language"], report["duration"]) == (words, "en", 2)
    assert aioqnn("transcribe", compiled, question, "-o", "a.srt").status == 0
    assert (tmp_path / "a.srt").read_text() == f"1\n00:00:00,000 --> 00:00:01,740\n{words}\n\n"


def test_one_bad_recording_does_not_stop_the_others(aioqnn, compiled, question, words, tmp_path):  # noqa: F811
    (tmp_path / "bad.wav").write_text("no sound")
    done = aioqnn("transcribe", compiled, "bad.wav", question, "--format", "vtt", "-o", "out")
    assert done.status == 2 and "bad.wav" in done.err and "1 of the 2 recordings" in done.err
    [written] = (tmp_path / "out").iterdir()
    assert written.name == "question.vtt" and words in written.read_text()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["gone.wav"], "gone.wav does not exist"),
        (["a.wav", "a.mp3", "-o", "out"], "written to one file"),
        (["a.wav", "a.mp3", "--format", "srt"], "Give --output a folder"),
        (["a.wav", "--json", "-o", "a.srt"], "ask for json and srt"),
        (["a.wav", "-o", "a.mp3"], "a file is in its way"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(aioqnn, tmp_path, arguments, error):  # noqa: F811
    for name in ("a.wav", "a.mp3"):
        (tmp_path / name).write_text("kept")
    done = aioqnn("transcribe", "no model", *arguments)
    assert done.status == 2 and error in done.err
    assert {path.read_text() for path in tmp_path.iterdir()} == {"kept"}


def test_openais_client_transcribes_a_file(compiled, question, words):
    with (
        serving([f"whisper={compiled}"]) as (url, _),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):

        def ask(**fields):
            return client.audio.transcriptions.create(
                **{"model": "whisper", "file": question} | fields
            )

        assert ask(temperature=0).text == words
        assert ask(response_format="text", language="en") == f"{words}\n"
        assert ask(response_format="vtt") == f"WEBVTT\n\n00:00:00.000 --> 00:00:01.740\n{words}\n\n"
        verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
        assert [(one.start, one.end) for one in verbose.segments] == [(0, 1.74)]
        type(verbose).model_validate(verbose.to_dict())  # it has every field that OpenAI promises
        assert verbose.language == "english" and ask(language=verbose.language).text == words
        assert -1 < verbose.segments[0].avg_logprob < 0 < verbose.segments[0].compression_ratio
        warm = ask(response_format="verbose_json", temperature=0.25)
        assert {one.temperature for one in warm.segments} == {0.25}
        twice = "twice.wav", recording(np.tile(sound(2, 7), 2))
        *deltas, done = ask(file=twice, stream=True)
        assert len(deltas) > 1 and done.type == "transcript.text.done"
        assert "".join(one.delta for one in deltas) == done.text == ask(file=twice).text
        # Past the limit on JSON, which is not for a form.
        assert ask(file=("quiet.wav", recording(sound(140) * 0, codec="pcm_f32le"))).text == ""
        for fields, error in (
            ({"file": ("a.wav", b"no sound")}, "holds no audio"),
            ({"language": "xx"}, "knows en, es"),
            ({"file": ("a.wav", b"no sound"), "stream": True}, "holds no audio"),
            ({"response_format": "srt", "stream": True}, "has no times"),
            ({"response_format": "tsv"}, "must be one of"),
            ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ):
            with pytest.raises(openai.BadRequestError, match=error):
                ask(**fields)
        for temperature in (1.5, "nan", "warm"):
            with pytest.raises(openai.BadRequestError, match="from 0 to 1") as refused:
                ask(temperature=temperature)
            assert refused.value.param == "temperature"

        form = {"content-type": "multipart/form-data; boundary=b"}
        part = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n'
        for headers, body, status, error in (
            ({}, json.dumps({"model": "whisper"}), 415, "not multipart"),
            (form, part, 400, "cut short"),
            (form, b"junk", 400, "malformed"),
            (form, b"--b\r\n\r\nnameless\r\n--b--\r\n", 400, "malformed"),
            (form, part * 100, 413, "over 64 parts"),
            (form, part + b"--b--\r\n", 400, '"file" is missing'),
        ):
            answer = httpx.post(f"{url}/v1/audio/transcriptions", content=body, headers=headers)
            assert answer.status_code == status and error in answer.json()["error"]["message"]


def test_the_assistant_answers_in_one_trace(compiled, bundle, question, words, tmp_path):  # noqa: F811
    search = folders.write(tmp_path / "search", folders.LONGEST)
    talk = shutil.copytree(bundle, tmp_path / "talk")
    (talk / "chat_template.jinja").write_text("t3 t9 t27")
    with otlp_receiver() as receiver:
        arguments = ROOT / "examples/assistant.py", question, compiled, search, talk
        done = python(*arguments, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url)
    assert done.returncode == 0, done.stderr
    assert f"Heard: {words}\nFound: " in done.stdout
    assert f"Answer: {bundles.greedy('t3 t9 t27', 2)}" in done.stdout
    [root] = [span for span in receiver.spans if span.name == "question"]
    names = {span.name for span in receiver.spans if span.trace_id == root.trace_id}
    models = f"{compiled.name}.encoder", f"{compiled.name}.decoder", "search", "talk", "camera"
    assert {f"qnn.execute {model}" for model in models} <= names
