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
from ..generate._logits import log_sum_exp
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


class Choices:
    """Chooses the tokens for one window of audio by Whisper's rules, and keeps their probability.

    A window is up to 30 seconds. The rules put each phrase between two timestamp tokens, whose
    times never go back, and forbid the tokens that `vocabulary` suppresses. `sample` picks an id
    from logits, and None takes the likeliest. The `tokens` attribute holds the choices so far,
    without the end token, and `has_ended` says whether that has been chosen.
    """

    def __init__(
        self, vocabulary: Vocabulary, sample: Callable[[Array], int] | None = None
    ) -> None:
        self._vocabulary, self._sample = vocabulary, sample
        self._suppressed = np.array(vocabulary.suppressed, np.intp)
        self._latest = vocabulary.first_timestamp
        self._log_probability = 0.0
        self._unscored: tuple[Array, int, float] | None = None  # logits, the token, their peak
        self.tokens: list[int] = []
        self.has_ended = False

    def choose(self, logits: Array) -> int:
        """Choose the next token from the model's float32 `logits`, and return its id.

        Only tokens that Whisper's rules allow are considered. The choice is added to `tokens`, or
        sets `has_ended` if it is the end token. This writes over `logits` and keeps the array until
        the next choice, so do not reuse that.
        """
        self.add_probability()
        first = self._vocabulary.first_timestamp
        self._forbid(logits)
        text, times = logits[:first], logits[first:]
        best_text = logits.item(likeliest := int(text.argmax()))
        total = log_sum_exp(times, _peak(times))
        # The times share out the probability that a phrase ends here, so they are added up.
        if total > best_text:
            token = first + (self._sample(times) if self._sample else int(times.argmax()))
            self._log_probability += logits.item(token) - total
        else:
            token = self._sample(logits) if self._sample else likeliest
            self._unscored = logits, token, best_text
        self._latest = max(self._latest, token)
        if token == self._vocabulary.end:
            self.has_ended = True
        else:
            self.tokens.append(token)
        return token

    def add_probability(self) -> None:
        """Add the last chosen token's log-probability to the running total, if that is still to do.

        It takes a pass over all the logits, so it is best called while the device runs the next
        token. Calling it is optional.
        """
        if self._unscored is not None:
            (logits, token, peak), self._unscored = self._unscored, None
            self._log_probability += logits.item(token) - log_sum_exp(logits, peak)

    def _forbid(self, logits: Array) -> None:
        """Set to minus infinity the logit of each token that may not follow those chosen so far.

        By Whisper's rules, each phrase lies between two timestamps, and times never go back. The
        model's suppressed tokens, and its other special tokens but the end token, are always
        forbidden.
        """
        vocabulary, tokens = self._vocabulary, self.tokens
        first = vocabulary.first_timestamp
        logits[self._suppressed] = logits[vocabulary.end + 1 : first] = -np.inf
        if not tokens:  # the first phrase starts early in the window
            logits[:first] = logits[first + vocabulary.latest_first_timestamp + 1 :] = -np.inf
        elif tokens[-1] < first:  # inside a phrase, which ends later than it started
            logits[first : self._latest + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first:  # a phrase has just started
            logits[first:] = -np.inf
        else:  # a phrase has ended, and so does the window unless another starts
            logits[: vocabulary.end] = logits[first : self._latest] = -np.inf

    @property
    def mean_log_probability(self) -> float:
        self.add_probability()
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


def probability_of(token: int, logits: Array) -> float:
    """The softmax probability of the id `token` among a row of float32 `logits`."""
    return math.exp(float(logits[token]) - log_sum_exp(logits, _peak(logits)))


def _peak(logits: Array) -> float:
    return float(logits.item(logits.argmax()))  # `max` takes longer to start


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
