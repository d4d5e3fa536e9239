"""Choosing tokens, reading their times, and writing transcripts out."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from aioqnn import Segment, Transcript
from aioqnn.generate._logits import exp_summer, widener
from aioqnn.transcribe._rules import Choices, phrases_of
from aioqnn.transcribe._vocabulary import Vocabulary

from .whispers import END, TIME, VOCAB, allowed


def chosen(export, logits):
    choices = Choices(Vocabulary(export))
    for row in logits:
        choices.choose(np.float32(row))
    return choices


def sure_of(tokens, lead=30):
    return np.eye(VOCAB)[tokens] * lead


@pytest.mark.parametrize("seed", range(10))
def test_each_token_is_the_best_that_the_grammar_allows(export, seed):
    rows = np.random.default_rng(seed).normal(0, 4, (12, VOCAB))
    rows[:, TIME:] -= np.linspace(0, 30, VOCAB - TIME)
    rows[:, END] = -50
    tokens, total = [], 0
    for row in rows:
        scores = np.where(allowed(tokens), row, -np.inf)
        if np.logaddexp.reduce(scores[TIME:]) > scores[:TIME].max():
            scores[:TIME] = -np.inf
        tokens.append(scores.argmax())
        total += scores.max() - np.logaddexp.reduce(scores)
    choices = chosen(export, rows)
    assert choices.tokens == tokens
    assert choices.mean_log_probability == pytest.approx(total / 13, abs=1e-4)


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


@pytest.mark.parametrize("vectors", [True, False])
def test_float16_logits_keep_every_value(vectors):
    if (widen := widener(vectors=vectors)) is None:
        pytest.skip("the Python core uses NumPy's own cast")
    codes = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = codes[np.isfinite(codes)][1:]  # so that a part of a block is left over
    np.testing.assert_array_equal(widen(finite), np.float32(finite), strict=True)
    for value, at in itertools.product((np.inf, -np.inf, np.nan), (0, 70, len(finite) - 1)):
        (spoiled := finite.copy())[at] = value
        assert widen(spoiled) is None


@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize("spread", [0, 0.5, 5, 1e4, 1e30])
def test_exponentials_add_up_as_in_float64(vectors, spread):
    for count in (1, 63, 64, 51_865):
        logits = np.float32(np.random.default_rng(count).normal(30, spread, count))
        logits[1::7] = -np.inf
        expected = np.exp(np.float64(logits) - logits.max()).sum()
        found = exp_summer(vectors=vectors)(logits, float(logits.max()))
        assert found == pytest.approx(expected, rel=2e-5)
