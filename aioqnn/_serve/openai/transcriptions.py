"""The route /v1/audio/transcriptions, which turns an uploaded recording into text."""

import asyncio
import dataclasses
import json
from contextlib import suppress
from typing import Any, NamedTuple

from python_multipart import FormParser
from python_multipart.multipart import File, parse_options_header
from starlette.datastructures import Headers

from ..._borrowing import limited
from ..._tasks.workers import compute
from ..._words import quoted
from ...transcribe import Segment, Transcript
from ...transcribe._languages import NAMES
from ...transcribe._transcriber import transcribe_by_segment
from ..bodies import SLICE, Answer, Body
from ..endpoint import Exchange, Site
from ..refusal import Refusal
from . import parsing
from .endpoint import OpenAiEndpoint
from .models import ServedTranscriber

_FORMATS = "json", "text", "srt", "vtt", "verbose_json"
#: Fields that would change the answer and that we lack, with the values that ask for nothing.
_UNSUPPORTED = {
    "timestamp_granularities[]": ("segment",),
    "include[]": (),
}
_MOST_PARTS = 64
#: A small file can hold hours of sound, so only a few are held decoded. The others wait.
_AT_ONCE = 4
_REMEDY = 'Send a form with "file" and "model", as curl -F and OpenAI\'s clients do.'


class Transcription(NamedTuple):
    model: str
    audio: bytes
    language: str | None
    prompt: str
    temperature: float
    response_format: str
    streams: bool


class Transcriptions(OpenAiEndpoint):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def serve(self, exchange: Exchange) -> None:
        content_type = Headers(scope=exchange.scope).get("content-type", "")
        # The body is a form, so the lower limit on JSON does not apply.
        limits = dataclasses.replace(self.site.limits, json=self.site.limits.body)
        asked = await self.read(exchange, lambda body: _parse(body, content_type), limits)
        whisper = exchange.admit(self.site.catalog.find(asked.model, ServedTranscriber))
        deltas = _Deltas(exchange) if asked.streams else None
        with limited(exchange.cancel, "the request"):
            await self._turns.acquire()
        try:
            given = asked.audio, asked.language, asked.prompt, asked.temperature
            transcript = await transcribe_by_segment(whisper, *given, exchange.cancel, deltas)
        finally:
            self._turns.release()
        if asked.streams:
            done = {"type": "transcript.text.done", "text": transcript.text}
            await exchange.send_event(json.dumps(done))
            await exchange.send_event("[DONE]", is_last=True)
        else:
            await exchange.answer(await compute(_answer, transcript, asked.response_format))


class _Deltas:
    """A callback that sends each segment of a transcript to the client as a server-sent event.

    `exchange` is the HTTP request that it answers. The events' texts, joined, make up the whole
    transcript.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._is_first = exchange, True

    async def __call__(self, segment: Segment) -> None:
        delta, self._is_first = segment.text.lstrip() if self._is_first else segment.text, False
        await self._exchange.send_event(
            json.dumps({"type": "transcript.text.delta", "delta": delta})
        )


def _parse(body: Body, content_type: str) -> Transcription:
    fields, files = _form(body, content_type)
    for key, value in fields:
        if key in _UNSUPPORTED and value.lower() not in ("", *_UNSUPPORTED[key]):
            raise parsing.unsupported(key)
    given = {key: value for key, value in fields if value}
    for key, found in (("model", given), ("file", files)):
        if key not in found:
            raise Refusal(f'"{key}" is missing. {_REMEDY}', param=key)
    if (form := given.get("response_format", "json")) not in _FORMATS:
        raise Refusal(
            f'"response_format" must be one of {quoted(_FORMATS)}.', param="response_format"
        )
    language, prompt = given.get("language"), given.get("prompt", "")
    temperature = _temperature(given.get("temperature", "0"))
    streams = _streams(given.get("stream", "false"), form)
    return Transcription(
        given["model"], files["file"], language, prompt, temperature, form, streams
    )


def _temperature(text: str) -> float:
    """Read a request's "temperature" field, and refuse the request unless it is from 0 to 1."""
    with suppress(ValueError):
        if 0 <= (temperature := float(text)) <= 1:
            return temperature
    raise Refusal('"temperature" must be a number from 0 to 1.', param="temperature")


def _streams(stream: str, response_format: str) -> bool:
    """Whether `stream`, a request's "stream" field, asks for server-sent events.

    Events carry text and no times, so the request is refused if its `response_format` needs times.
    """
    if stream.lower() in ("false", "0"):
        return False
    if stream.lower() not in ("true", "1"):
        raise Refusal('"stream" must be true or false.', param="stream")
    if response_format not in ("json", "text"):
        message = f'a stream has no times, which "{response_format}" needs. Leave out one of them.'
        raise Refusal(message, param="stream")
    return True


def _form(body: Body, content_type: str) -> tuple[list[tuple[str, str]], dict[str, bytes]]:
    """Parse a multipart/form-data body in memory, given its Content-Type header.

    Returns the text fields as (name, value) pairs, and the bytes of each file by its field's name.
    """
    kind, parameters = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or b"boundary" not in parameters:
        raise Refusal(f"the body is not multipart/form-data. {_REMEDY}", 415)
    parts: list[Any] = []

    def add(part: object) -> None:
        parts.append(part)
        if len(parts) > _MOST_PARTS:
            raise Refusal(f"the form has over {_MOST_PARTS} parts. {_REMEDY}", 413)

    ended: list[bool] = []
    config = {"MAX_MEMORY_FILE_SIZE": body.limits.body}
    data = body.take()
    try:
        parser = FormParser(
            "multipart/form-data",
            add,
            add,
            lambda: ended.append(True),
            boundary=parameters[b"boundary"],
            config=config,
        )
        for start in range(0, len(data), SLICE):
            parser.write(bytes(data[start : start + SLICE]))
    except ValueError:
        ended.clear()
    if not ended:
        raise Refusal(f"the form is cut short or malformed. {_REMEDY}")
    fields, files = [], {}
    for part in parts:
        name = (part.field_name or b"").decode(errors="replace")
        if isinstance(part, File):
            part.file_object.seek(0)
            files[name] = part.file_object.read()
        else:
            fields.append((name, (part.value or b"").decode(errors="replace")))
    return fields, files


def _answer(transcript: Transcript, form: str) -> Answer:
    if form in ("json", "verbose_json"):
        code = transcript.language or ""  # there is none if nobody speaks
        whole = {"task": "transcribe", **transcript.to_dict(), "language": NAMES.get(code, code)}
        return Answer([json.dumps({"text": transcript.text} if form == "json" else whole).encode()])
    writers = {"srt": transcript.to_srt, "vtt": transcript.to_vtt}
    text = writers[form]() if form in writers else f"{transcript.text}\n"
    media_type = b"text/vtt" if form == "vtt" else b"text/plain"
    return Answer([text.encode()], content_type=media_type + b"; charset=utf-8")
