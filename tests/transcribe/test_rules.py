"""Choosing tokens, reading their times, and writing transcripts out."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from aioqnn import ExecutionError, Sampler, Segment, Transcript
from aioqnn.transcribe._rules import Choices, phrases_of, probability_of
from aioqnn.transcribe._vocabulary import Vocabulary

from .whispers import END, TIME, VOCAB, allowed


def chosen(export, logits, dtype=np.float32, sample=None):
    choices = Choices("tiny", Vocabulary(export), sample)
    for row in logits:
        choices.choose(row.astype(dtype))
    return choices


def sure_of(tokens, lead=30):
    return np.eye(VOCAB)[tokens] * lead


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_each_token_is_one_that_the_grammar_allows(export, dtype, temperature):
    for seed in range(10):
        rows = np.random.default_rng(seed).normal(0, 4, (12, VOCAB))
        rows[:, TIME:] -= np.linspace(0, 30, VOCAB - TIME)
        rows[:, END] = -50
        tokens, total, pick = [], 0, Sampler(temperature, seed=0)
        for row in np.float64(rows.astype(dtype)):
            scores = np.where(allowed(tokens), row, -np.inf)
            if np.logaddexp.reduce(scores[TIME:]) > scores[:TIME].max():
                scores[:TIME] = -np.inf
            tokens.append(pick(scores))
            total += scores[tokens[-1]] - np.logaddexp.reduce(scores)
        choices = chosen(export, rows, dtype, Sampler(1, seed=0) if temperature else None)
        assert choices.tokens == tokens
        assert choices.mean_log_probability == pytest.approx(total / 13, abs=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_logits_that_are_not_finite_choose_nothing(export, dtype):
    spoils = [*itertools.product((np.nan, np.inf), (2, VOCAB - 1)), (-np.inf, slice(None))]
    for value, at in spoils:
        rows = sure_of([TIME, 1, 2])
        rows[-1, at] = value
        with pytest.raises(ExecutionError, match="tiny gave logits that are not finite"):
            chosen(export, rows, dtype)
        with pytest.raises(ExecutionError, match="tiny gave logits that are not finite"):
            probability_of(1, rows[-1].astype(dtype), "tiny")


def test_repeated_or_unlikely_text_is_poor(export):
    assert not chosen(export, sure_of([TIME, 1, 2, 4, TIME + 9, END])).is_poor()
    assert chosen(export, sure_of([TIME, *[1, 2] * 14])).is_poor()
    assert chosen(export, sure_of([TIME, 1, 2, 4], lead=0.5)).is_poor()


@pytest.mark.parametrize(
    ("tokens", "has_ended", "times", "done"),
    [
        ("0 a 50 55 b 80", True, [(0, 50), (55, 80)], 100),
        ("0 a 50 55 b 80 80", True, [(0, 50), (55, 80)], 80),  # another phrase starts
        ("0 a 50 55 b", True, [(0, 50)], 50),
        ("0 a 50 55 b 80", False, [(0, 50), (55, 80)], 80),  # it ran out of tokens
        ("5 a b", True, [(5, 100)], 100),
        ("5 a b", False, [(5, 100)], 100),
        ("0 a 120", True, [(0, 100)], 100),  # past the recording's end
    ],
)
def test_the_next_window_starts_after_the_last_whole_phrase(tokens, has_ended, times, done):
    ids = [TIME + int(word) if word.isdigit() else 1 for word in tokens.split()]
    phrases, used = phrases_of(SimpleNamespace(tokens=ids, has_ended=has_ended), TIME, 100 * 320)
    assert [(one.start / 320, one.end / 320) for one in phrases] == times
    assert used == done * 320


def test_subtitles_keep_text_as_text():
    segments = Segment(0, 1.5, " Hello,\n\nyou."), Segment(3599.9996, 3661.02, " 1 <b> --> 2 & 3")
    transcript = Transcript("en", 3700, segments)
    assert transcript.to_srt() == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello, you.\n\n"
        "2\n01:00:00,000 --> 01:01:01,020\n1 <b> - -> 2 & 3\n\n"
    )
    assert transcript.to_vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nHello, you.\n\n"
        "01:00:00.000 --> 01:01:01.020\n1 &lt;b&gt; --&gt; 2 &amp; 3\n\n"
    )
