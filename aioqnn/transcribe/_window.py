"""Runs Whisper's encoder and decoder on one window of audio, which is up to 30 seconds."""

from typing import NamedTuple

from .._borrowing import limited
from .._execute.arrays import to_storage
from .._execute.disposable import DisposableOut
from .._model.arrays import Array
from .._runtime.choices import ProfileLevel, priority_of
from .._tasks.workers import compute
from .._telemetry.generation import GenerationRecord
from ..backend import Backend
from ..generate._sampler import Sampler
from ..generate._stepper import Stepper, cache_array
from ..graph import Outputs
from ..signal import CancelToken
from ._audio import as_float
from ._features import is_silent, is_steady
from ._rules import MAX_TOKENS, NO_SPEECH_IF_STEADY, TEMPERATURES, Choices, probability_of
from ._whisper import Whisper


class Request(NamedTuple):
    """The settings of one `transcribe` call, which apply to each window of its audio.

    `hint` holds the tokens of the user's prompt, which come before Whisper's start token. A
    `temperature` of 0 takes the likeliest tokens, and tries higher temperatures if the text is
    poor. `limit` is the call's timeout and cancel token, and `record` records its span and metrics.
    """

    hint: list[int]
    temperature: float
    limit: CancelToken | None
    record: GenerationRecord


class Decoded(NamedTuple):
    """What Whisper heard in one window of audio, which is up to 30 seconds.

    `language` is a code such as "en". `choices` holds the tokens and their probability, and they
    were chosen at `temperature`. `no_speech` is the probability that nobody speaks.
    """

    language: str
    choices: Choices
    temperature: float
    no_speech: float


class WindowDecoder:
    """Runs Whisper on up to 30 seconds of audio at a time, and owns the KV caches for that.

    `model` is loaded on `backend`, and `profile` is passed to each `Graph.execute`. `encoded` holds
    the arrays for the keys and values of cross-attention, by the decoder's input names. The class
    method `create` allocates them. After a call has failed, do not use this object again, since the
    device may still be writing to them.
    """

    def __init__(
        self,
        backend: Backend,
        model: Whisper,
        profile: ProfileLevel | None,
        encoded: dict[str, Array],
    ) -> None:
        self._model, self._profile, self._encoded = model, profile, encoded
        self._stepper = Stepper(backend, model.decoder, profile, encoded)
        self._priority = priority_of(model.decoder.priority)
        given = model.encoders[-1].outputs
        #: The encoder writes these arrays itself. The others need converting.
        self._written_in_place = DisposableOut(
            {name: array for name, array in encoded.items() if given[name].dtype == array.dtype}
        )

    @classmethod
    async def create(
        cls, backend: Backend, model: Whisper, profile: ProfileLevel | None
    ) -> "WindowDecoder":
        infos, encoded = model.decoder.steps[0].graph.inputs, {}
        for name in model.encoders[-1].outputs:  # every step reads them, so the device shares them
            encoded[name] = await cache_array(backend, infos[name].shape, infos[name].storage_dtype)
        return cls(backend, model, profile, encoded)

    async def decode(
        self, samples: Array, is_first: bool, language: str | None, request: Request
    ) -> Decoded | None:
        """Transcribe up to 30 seconds of 16 kHz `samples`, or give None if nobody speaks in them.

        That is so if they are silent, or if the model doubts that anyone speaks and either the
        sound is steady or its text is unlikely.

        The result has the tokens and their language. `is_first` says whether the samples start the
        recording, which decides how they are padded. `language` is a code, or None to detect it.
        `request` has the call's prompt, temperature, cancel token and span. At a temperature of 0,
        text that comes out unlikely or repetitive is tried again at higher ones. If every try is
        poor, the last is returned.
        """
        # A run of silent windows makes no call that the limit could end.
        with limited(request.limit or CancelToken(), f"the call to {self._model.decoder.name}"):
            features = await compute(self._features, samples, is_first, priority=self._priority)
        if features is None:
            return None
        await self._encode(features, request)
        vocabulary = self._model.vocabulary
        # Only after the start token alone does the model say what it hears, and in which language.
        logits = await self._stepper.logits([vocabulary.start], request.limit, request.record)
        no_speech = probability_of(vocabulary.no_speech, logits, self._model.decoder.name)
        if no_speech > NO_SPEECH_IF_STEADY and await compute(
            is_steady, samples, priority=self._priority
        ):
            return None
        language = language or vocabulary.likeliest_language(logits)
        opening = request.hint + vocabulary.opening(language)
        cached = 0 if request.hint else 1
        for temperature in [request.temperature] if request.temperature else TEMPERATURES:
            choices = await self._choose(opening, cached, temperature, request)
            if choices.is_noise(no_speech):
                return None
            if not choices.is_poor():
                break
            cached = len(opening)
        return Decoded(language, choices, temperature, no_speech)

    def _features(self, samples: Array, is_first: bool) -> Array | None:
        """The spectrogram of the audio `samples` in the encoder's dtype, or None for silence.

        `is_first` says whether they start the recording, which decides how they are padded to the
        encoder's length. This blocks.
        """
        if is_silent(samples := as_float(samples)):
            return None
        [info] = self._model.encoders[0].inputs.values()
        return self._model.features(samples, is_first=is_first).astype(info.dtype, copy=False)

    async def _encode(self, features: Array, request: Request) -> None:
        """Run Whisper's encoder on the spectrogram `features`, and store its results.

        The results are the keys and values of cross-attention, which the decoder's calls then read.
        `request` gives the cancel token and the span for the encoder's calls.
        """
        for graph in self._model.encoders:
            out = self._written_in_place if graph is self._model.encoders[-1] else None
            call = graph.execute(features, cancel=request.limit, profile=self._profile, out=out)
            outputs = await request.record.step(call)
            features = next(iter(outputs.values()))
        if len(self._written_in_place) < len(self._encoded):
            await compute(self._convert, outputs, priority=self._priority)

    def _convert(self, outputs: Outputs) -> None:
        """Store those of the encoder's `outputs` that the decoder takes in another dtype.

        This blocks.
        """
        infos = self._model.decoder.steps[0].graph.inputs
        for name, array in self._encoded.items():
            if name not in self._written_in_place:
                where = f'input "{name}"'
                array[...] = to_storage(outputs[name], infos[name], where, raw=False, narrow=False)

    async def _choose(
        self, opening: list[int], cached: int, temperature: float, request: Request
    ) -> Choices:
        """Decode the text of the audio that was last encoded, choosing tokens at `temperature`.

        They follow the tokens in `opening`, of which the first `cached` are in the KV cache
        already. It stops at the end token, after `MAX_TOKENS` tokens, or when the context is full.
        The result holds the chosen tokens and their probability. `request` gives the cancel token
        and the span for the calls.
        """
        length = min(self._model.decoder.context_length, len(opening) + MAX_TOKENS)
        tokens, stepper = opening.copy(), self._stepper
        # The seed is fixed, so that a recording gives the same words every time.
        sample = Sampler(temperature, seed=0) if temperature else None
        choices = Choices(self._model.decoder.name, self._model.vocabulary, sample)
        stepper.forget_past(cached)
        while not choices.has_ended and len(tokens) < length:
            logits = await stepper.logits(tokens, request.limit, request.record)
            tokens.append(choices.choose(logits))
            request.record.chose()
        return choices
