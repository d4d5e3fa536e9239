"""The ranges of magnitudes that have passed or failed, and the history that keeps them."""

import math

import pytest

from aioqnn._cache import folder as cache
from aioqnn._cache import histories
from aioqnn._model.history import History
from aioqnn._model.open_dims import OpenDims
from aioqnn._model.ranges import Ranges

VERSION_1 = (
    b'{"version": 1, "calls": 5, "sizes": [{"batch": 1, "length": 16}], "flexibility": {"sliced": '
    b'["batch"], "padding": {"length": [true, ""]}, "cuts": {"y": [[1, 0, 1, 0, 1]]}}, "ranges": '
    b'{"a": {"has_passed": true, "powers": [[0, -5, 2]], "zeros": false, "masks": [0], "passes": '
    b'[[[[0, "inf"]], 8]], "failed": [[[[0, "nan"]], false]]}}}'
)


@pytest.mark.parametrize("passed", [1.0, 1.99, 0.04, 4000])
def test_a_range_never_reaches_past_twice_or_a_64th(passed):
    ranges = Ranges([True, False])
    assert not ranges.covers([0, 0])
    ranges.note_pass([passed, 100])
    for peaks in ([passed, 100], [passed / 31, 1], [0, 1]):
        assert ranges.covers(peaks)
    for peak in (passed * 2.01, passed / 65, math.nan, math.inf):
        assert not ranges.covers([peak, 100])
    assert not ranges.covers([passed, 201])


@pytest.mark.parametrize(
    "peak, result",
    [(3e-7, 1), (5e8, 1), (-100, 1), (math.nan, 1), (100, 5000), (100, 1e-4), (100, 0)],
)
def test_a_marginal_pass_vouches_only_for_its_like_and_only_after_eight(peak, result):
    ranges = Ranges([True])
    ranges.note_pass([1])
    for _ in range(8):
        assert not ranges.covers([peak])
        ranges.note_pass([peak], result)
        ranges = Ranges.from_json(ranges.to_json(), [True])
    assert ranges.covers([peak]) and ranges.covers([1])
    assert not any(ranges.covers([other]) for other in (-peak / 4, 50, 1e-4) if other == other)


@pytest.mark.parametrize("peak, result", [(2**-8, 1), (1, 2**-8)])
def test_a_range_ends_where_small_inputs_or_results_would_vanish(peak, result):
    ranges = Ranges([True])
    ranges.note_pass([peak], result)
    assert [ranges.covers([peak / by]) for by in (4, 5)] == [True, False]


def test_silence_has_to_pass_once():
    ranges = Ranges([True])
    ranges.note_pass([1])
    assert not ranges.covers([0])
    ranges.note_pass([0], 0)
    assert ranges.covers([0])


def test_a_failure_blames_only_the_input_that_was_out_of_range():
    ranges = Ranges([True, True])
    ranges.note_pass([1, 1])
    ranges.note_failure([1000, 1], undecided=False)
    ranges.note_pass([1e5, 1])
    assert ranges.failure([900, 0.1]) is not None
    assert ranges.failure([1, 1]) is ranges.failure([1, 1000]) is None


def test_a_call_with_nan_vouches_for_no_other():
    ranges = Ranges([True, True])
    ranges.note_checked([math.nan, 1000])
    assert ranges.covers([math.nan, 1000])
    assert not ranges.covers([0, 1000])


def test_a_history_of_version_1_opens():
    history = History.from_bytes(VERSION_1, [True])
    ranges = history.ranges("a")
    assert (history.next_sampled, history.flexibility.pads("length")) == (8, True)
    assert [ranges.covers([peak]) for peak in (3, 4, math.inf)] == [True, False, True]
    assert ranges.failure([math.nan])
    assert history.to_bytes() == VERSION_1


@pytest.mark.parametrize(
    "data", [b"", b"[]", VERSION_1[:-9], VERSION_1.replace(b"[[0, -5, 2]]", b"[[7, 1, 2]]")]
)
def test_a_damaged_history_is_an_empty_one(data):
    assert not History.from_bytes(data, [True]).ranges("a").has_passed


def test_histories_are_bounded_and_cleared_with_the_cache(monkeypatch):
    monkeypatch.setattr(histories, "_MOST_FILES", 2)
    for key in range(4):
        histories.write(histories.path_for(key), VERSION_1)
    assert len(cache.histories()) == 2
    cache.clear()
    assert not any(cache.folder().iterdir())


def test_a_batch_of_one_is_not_padded_for_being_an_axis_of_a_state():
    dims = OpenDims("m", {"x": ("batch", "length"), "state": (2, "batch", 8)}, {}, {}, {})
    assert [dims.rounded_up(name, 1) for name in ("batch", "length")] == [1, 16]
