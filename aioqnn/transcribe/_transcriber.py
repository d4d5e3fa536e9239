"""`open_transcriber` loads a Whisper model, and its `Transcriber` turns speech into text."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from numbers import Real
from typing import TYPE_CHECKING

from .._borrowing import borrow, limited
from .._model.arrays import Array
from .._model.options import Fallback, ModelOptions
from .._opening import Closable, opener
from .._prepare.progress import Progress, check_progress
from .._runtime.choices import Priority, ProfileLevel
from .._tasks.workers import offload
from ..backend import Backend, engine_of
from ..errors import InputError
from ..generate._arguments import limit_of
from ..generate._settings import LoadSettings, check_load
from ..graph import Graph
from ..signal import CancelToken
from ._audio import RATE, Audio, samples_of
from ._compiled import load_compiled
from ._export import load_export
from ._features import HOP, LogMel
from ._folders import Export, recognise
from ._rules import Phrase, phrases_of
from ._transcript import Segment, Transcript
from ._vocabulary import Vocabulary
from ._whisper import Whisper
from ._window import Decoded, Request, WindowDecoder

if TYPE_CHECKING:
    from ..options import Options

#: Is told how many of a recording's seconds are done, and how many it has.
_SecondsDone = Callable[[float, float], object]
#: Is awaited with each phrase, as soon as the window that holds it has been decoded.
_OnSegment = Callable[[Segment], Awaitable[object]]


class Transcriber(Closable):
    """A Whisper model that is ready to turn speech into text. It comes from `open_transcriber`.

    Any number of tasks may use it at once. They share the weights, and each has its own KV caches.
    """

    def __init__(self, backend: Backend, model: Whisper, profile: ProfileLevel | None) -> None:
        self._backend, self._model, self._profile = backend, model, profile
        self._idle: WindowDecoder | None = None  # kept, so that the next call allocates nothing

    @property
    def languages(self) -> tuple[str, ...]:
        """The codes of the languages that the model knows, such as "en"."""
        return self._model.vocabulary.codes

    def __repr__(self) -> str:
        return f"<Transcriber {self._model.decoder.name!r}>"

    async def transcribe(
        self,
        audio: Audio,
        *,
        language: str | None = None,
        prompt: str = "",
        temperature: float = 0.0,
        progress: _SecondsDone | None = None,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
    ) -> Transcript:
        """Give the words of a recording, with their language and times.

            transcript = await whisper.transcribe("meeting.mp3")

        `audio` is a file's path, its bytes, or float32 samples at 16 kHz. An array is borrowed: do
        not change it before the call returns. `language` is a code such as "en", and by default is
        detected in the first speech. `prompt` is text whose names and spelling the model should
        follow. Of a long one, only the last tokens count, up to a quarter of the decoder's context.

        The audio is decoded in windows of up to 30 seconds. A `temperature` over 0, up to 1,
        chooses tokens at random, with a fixed seed. At 0 the likeliest are taken, and a window
        whose text comes out unlikely or repetitive is tried again at higher temperatures.
        `progress` is called before each window and at the end, with the seconds that are done and
        the recording's length. `timeout`, in seconds, and `cancel` cover the whole call.
        """
        check_progress(progress)
        limit = limit_of(timeout, cancel)
        return await self._transcribe(audio, language, prompt, temperature, limit, progress)

    async def _transcribe(
        self,
        audio: Audio,
        language: str | None,
        prompt: str,
        temperature: float,
        limit: CancelToken | None,
        progress: _SecondsDone | None = None,
        on_segment: _OnSegment | None = None,
    ) -> Transcript:
        engine, model = engine_of(self._backend), self._model
        engine.check()
        language = model.vocabulary.code_of(language)
        if not (isinstance(temperature, float | Real) and 0 <= temperature <= 1):
            raise InputError(f"temperature is {temperature!r}. Give a number from 0 to 1.")
        # Each of the prompt's tokens costs a step, and leaves less room for the window's own.
        hint = model.vocabulary.hint(prompt, model.decoder.context_length // 4)
        record = engine.recorder.generation(model.decoder.name, len(hint), None, "transcription")
        try:
            with limited(limit or CancelToken(), f"the call to {model.decoder.name}"):
                samples = await offload(samples_of, audio)
            request = Request(hint, float(temperature), limit, record)
            transcript = await self._run(samples, language, request, progress, on_segment)
            record.reason = "stop"
            return transcript
        except Exception as error:
            record.failed(error)
            raise
        finally:
            record.finish()

    async def _run(
        self,
        samples: Array,
        language: str | None,
        request: Request,
        progress: _SecondsDone | None,
        on_segment: _OnSegment | None,
    ) -> Transcript:
        """Transcribe 16 kHz `samples`, one window of up to 30 seconds after another.

        If `language` is None, it is detected. `request` has the call's prompt, temperature, cancel
        token and span. `progress` is called with the seconds done and the total, and `on_segment`
        is awaited with each new phrase.
        """
        model, vocabulary, duration = self._model, self._model.vocabulary, len(samples) / RATE
        decoder, self._idle = self._idle, None
        decoder = decoder or await WindowDecoder.create(self._backend, model, self._profile)
        segments, at = [], 0
        while at < len(samples):
            if progress:
                progress(at / RATE, duration)
            window = samples[at : at + model.features.window]
            if (decoded := await decoder.decode(window, at == 0, language, request)) is None:
                at += len(window)
                continue
            language = decoded.language
            phrases, done = phrases_of(decoded.choices, vocabulary.first_timestamp, len(window))
            for phrase in phrases:
                request.record.given += len(phrase.tokens)
                if (text := vocabulary.text_of(phrase.tokens)).strip():
                    segments.append(_segment(phrase, text, at, decoded))
                    if on_segment:
                        await on_segment(segments[-1])
            at += done
        # After a failure it is dropped, since a cancelled call may still be using its caches.
        self._idle = decoder
        if progress:
            progress(duration, duration)
        return Transcript(language, duration, tuple(segments))


def _segment(phrase: Phrase, text: str, at: int, window: Decoded) -> Segment:
    """Make the public `Segment` for a `phrase` whose words are `text`.

    `window` is the decoded audio window that holds the phrase, and starts at sample `at` of the
    recording.
    """
    return Segment(
        (at + phrase.start) / RATE,
        (at + phrase.end) / RATE,
        text,
        tuple(phrase.tokens),
        seek=at // HOP,
        temperature=window.temperature,
        avg_logprob=window.choices.mean_log_probability,
        compression_ratio=window.choices.compression_ratio,
        no_speech_prob=window.no_speech,
    )


async def transcribe_by_segment(
    transcriber: Transcriber,
    audio: Audio,
    language: str | None,
    prompt: str,
    temperature: float,
    cancel: CancelToken,
    on_segment: _OnSegment | None,
) -> Transcript:
    """Transcribe a recording, and await `on_segment` with each phrase as soon as it is known.

    It returns the whole transcript, and does only that if `on_segment` is None. The server uses it
    to stream its answers. `audio` is a file's path, its bytes, or samples at 16 kHz. A `language`
    of None is detected, and `prompt` is text whose spelling the model should follow. A
    `temperature` of 0 takes the likeliest tokens, and tries higher temperatures if the text is
    poor. `cancel` can cancel the work.
    """
    run = transcriber._transcribe  # noqa: SLF001
    return await run(audio, language, prompt, temperature, cancel, on_segment=on_segment)


@opener
async def open_transcriber(
    stack: AsyncExitStack,
    /,
    folder: str | os.PathLike[str],
    *,
    backend: str | os.PathLike[str] | Backend = "htp",
    priority: Priority = "normal",
    profile: ProfileLevel | None = None,
    soc: int | str | None = None,
    name: str | None = None,
    fallback: Fallback = "cpu",
    verify: bool | None = None,
    rewrite: bool = True,
    options: "Options | None" = None,
    progress: Progress | None = None,
    timeout: float | None = None,
    cancel: CancelToken | None = None,
) -> Transcriber:
    """Load a Whisper model, for the length of a block or, if awaited, until `aclose`.

        async with aioqnn.open_transcriber("whisper-tiny/") as whisper:
            transcript = await whisper.transcribe("meeting.mp3")

    `folder` holds optimum's ONNX export with a KV cache, or AI Hub's compiled encoder and decoder.
    It may start with ``hf://``. `name` labels spans and errors, and defaults to the folder's.

    The other arguments are those of `open_graph`. `backend` and `soc` say where the model runs, and
    `priority` and `profile` apply to its calls. `fallback`, `verify` and `rewrite` say how ONNX is
    compiled and checked, and `options` holds the backend's settings. `progress` is called with the
    name of each step of the load, and `timeout` (in seconds) and `cancel` end the load. Callers do
    not pass `stack`, which the decorator supplies to close the model.
    """
    model_options = ModelOptions(fallback, verify, rewrite)
    label, limit = check_load(
        folder, name, priority, profile, model_options, progress, timeout, cancel
    )
    if not isinstance(verify, bool | None):  # no one set of inputs fits all of Whisper's graphs
        raise InputError(f"verify is a {type(verify).__name__}. Give True, False or None.")
    with limited(limit, f"finding {label}"):
        found = await offload(recognise, folder)
        vocabulary = await offload(Vocabulary, found.folder)
    opened = await stack.enter_async_context(borrow(backend, soc, limit))
    settings = LoadSettings(opened, label, None, priority, model_options, options, limit, progress)
    if isinstance(found, Export):
        encoders, decoder = await load_export(found, vocabulary, settings, stack)
    else:
        encoders, decoder = await load_compiled(found, vocabulary, settings, stack)
    [(_, mels, frames)] = (info.shape for info in encoders[0].inputs.values())
    vocabulary.check_fits(decoder.vocab_size, frames // 2 + 1)
    model = Whisper(LogMel(mels, frames), encoders, decoder, vocabulary)
    return Transcriber(opened, model, profile)


def whisper_graphs(transcriber: Transcriber) -> list[Graph]:
    model = transcriber._model  # noqa: SLF001
    return [*model.encoders, model.decoder.steps[0].graph]
