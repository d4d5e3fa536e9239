"""Whisper's rules for choosing a window's tokens, and for reading the times in them.

A window's tokens are phrases, each between two timestamps:

    <|0.00|> The ferry leaves at seven. <|2.40|><|2.60|> It takes two hours. <|4.10|>
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._model.arrays import Array
from ..generate._logits import as_float32, not_finite, summariser
from ._features import HOP
from ._vocabulary import Vocabulary

#: Samples from one timestamp to the next.
TICK = 2 * HOP
#: Over this probability of no speech, a steady sound is taken for noise. Whisper often gives such
#: a sound a confident "you". Speech that is quieter than the noise around it measured 0.07 to 0.21.
NO_SPEECH_IF_STEADY = 0.4
MAX_TOKENS = 224  # of one window
#: A window whose text is a poor guess is tried at each of these in turn.
TEMPERATURES = 0.0, 0.2, 0.4, 0.6, 0.8, 1.0

_MAX_COMPRESSION = 2.4
_MIN_LOG_PROBABILITY = -1.0
_NO_SPEECH = 0.6

#: The first of a range of token ids, and the id after its last.
_Ids = tuple[int, int]
_NO_IDS = 0, 0


class Choices:
    """Chooses the tokens for one window of audio by Whisper's rules, and keeps their probability.

    A window is up to 30 seconds. The rules put each phrase between two timestamp tokens, whose
    times never go back, and forbid the tokens that `vocabulary` suppresses. `sample` picks an id
    from logits, and None takes the likeliest. `name` is the model's, for errors.

    The `tokens` attribute holds the choices so far, without the end token, and `has_ended` says
    whether that has been chosen.
    """

    def __init__(
        self, name: str, vocabulary: Vocabulary, sample: Callable[[Array], int] | None = None
    ) -> None:
        self._name, self._vocabulary, self._sample = name, vocabulary, sample
        self._suppressed = np.array(vocabulary.suppressed, np.intp)
        self._latest = vocabulary.first_timestamp
        self._log_probability = 0.0
        self._summarise = summariser()
        self.tokens: list[int] = []
        self.has_ended = False

    def choose(self, logits: Array) -> int:
        """Choose the next token from the model's float16 or float32 `logits`, and return its id.

        Only tokens that Whisper's rules allow are considered. The choice is added to `tokens`, or
        sets `has_ended` if it is the end token. This writes over some of `logits`. It raises
        `ExecutionError` if an allowed one is NaN, or the largest of those is infinite. When it
        samples, that goes for all of them.
        """
        if self._sample:
            logits = as_float32(logits, self._name)
        logits[self._suppressed] = -np.inf
        text, times = self._allowed(len(logits))
        token, best_text, text_sum = self._summarise(logits, *text)
        likeliest_time, best_time, time_sum = self._summarise(logits, *times)
        # The times share out the probability that a phrase ends here, so they are added up.
        if (total := best_time + math.log(time_sum)) > best_text:
            token, text = likeliest_time, _NO_IDS
        else:
            total = best_text + math.log(text_sum + math.exp(total - best_text))
        if not math.isfinite(total):
            raise not_finite(self._name)
        if self._sample:
            token = self._sample(_only(logits, text, times))
        self._log_probability += logits.item(token) - total
        self._latest = max(self._latest, token)
        if token == self._vocabulary.end:
            self.has_ended = True
        else:
            self.tokens.append(token)
        return token

    def _allowed(self, size: int) -> tuple[_Ids, _Ids]:
        """The text tokens and the timestamps that may follow the tokens chosen so far.

        By Whisper's rules, each phrase lies between two timestamps, and times never go back. The
        end token counts as text. `size` is the number of tokens that the model knows.
        """
        vocabulary, tokens = self._vocabulary, self.tokens
        first, end = vocabulary.first_timestamp, vocabulary.end
        if not tokens:  # the first phrase starts early in the window
            return _NO_IDS, (first, min(first + vocabulary.latest_first_timestamp + 1, size))
        if tokens[-1] < first:  # inside a phrase, which ends later than it started
            return (0, end + 1), (self._latest + 1, size)
        if len(tokens) == 1 or tokens[-2] >= first:  # a phrase has just started
            return (0, end + 1), _NO_IDS
        # A phrase has ended, and so does the window unless another starts.
        return (end, end + 1), (self._latest, size)

    @property
    def mean_log_probability(self) -> float:
        return self._log_probability / (len(self.tokens) + 1)

    def is_noise(self, no_speech: float) -> bool:
        """Whether the audio is noise: the model doubts both that anyone speaks and its own tokens.

        `no_speech` is the model's probability that nobody speaks.
        """
        return no_speech > _NO_SPEECH and self.mean_log_probability < _MIN_LOG_PROBABILITY

    @functools.cached_property
    def compression_ratio(self) -> float:
        """How many times smaller zlib makes the chosen text, which is high if it repeats itself.

        The value is computed only once, so do not read it before the last token has been chosen.
        """
        text = self._vocabulary.text_of(self.tokens).strip().encode()
        return len(text) / len(zlib.compress(text))

    def is_poor(self) -> bool:
        """Whether the chosen text is unlikely, or repeats itself as when the model is stuck."""
        repeats = self.compression_ratio > _MAX_COMPRESSION
        return repeats or self.mean_log_probability < _MIN_LOG_PROBABILITY


def _only(logits: Array, *allowed: _Ids) -> Array:
    """Copy `logits`, with minus infinity for each id outside the `allowed` ranges."""
    kept = np.full_like(logits, -np.inf)
    for start, stop in allowed:
        kept[start:stop] = logits[start:stop]
    return kept


def probability_of(token: int, logits: Array, name: str) -> float:
    """The softmax probability of the id `token` among a row of float16 or float32 `logits`.

    Raises `ExecutionError`, which calls their model `name`, if a logit is NaN or the largest is
    infinite.
    """
    _, peak, total = summariser()(logits, 0, len(logits))
    if not math.isfinite(peak):
        raise not_finite(name)
    return math.exp(logits.item(token) - peak) / total


class Phrase(NamedTuple):
    """The `tokens` of one spoken phrase, with the timestamp tokens around its words.

    `start` and `end` count audio samples from the beginning of the window that holds it. A phrase
    that was cut off has no closing timestamp, and ends where the window does.
    """

    start: int
    end: int
    tokens: list[int]


def phrases_of(choices: Choices, first_timestamp: int, size: int) -> tuple[list[Phrase], int]:
    """Split the tokens that Whisper chose for a window of audio into phrases, at their timestamps.

    `choices` holds the tokens. Ids from `first_timestamp` on are timestamps, and the window has
    `size` samples. A last phrase with no closing timestamp is left to the next window, so no word
    is split, unless it is the only phrase.

    It returns the phrases, and how many samples after this window's start the next one starts. That
    is `size` if the model closed its last phrase and then chose the end token, and otherwise the
    end of the last phrase that is returned.
    """

    def phrase(part: list[int]) -> Phrase:
        start, end = ((token - first_timestamp) * TICK for token in (part[0], part[-1]))
        return Phrase(min(start, size), min(end, size) if end > start else size, part)

    tokens = choices.tokens
    is_time = [token >= first_timestamp for token in tokens]
    starts = [0, *(at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at])]
    parts = [tokens[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    phrases, is_closed = [*map(phrase, parts)], is_time[-2:] == [False, True]
    if is_closed and choices.has_ended:  # nothing follows the last phrase
        return phrases, size
    finished = phrases if is_closed else phrases[:-1] or phrases
    return finished, finished[-1].end
