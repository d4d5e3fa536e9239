"""The rule for when two results agree."""

import json

import numpy as np
import pytest

from aioqnn._model.agreement import OutputRule, compare_outputs, without_masks

ONES = np.ones(100, np.float32)
PROBABILITY = OutputRule(probabilities=(True,))


def agrees(actual, expected, rule=None, **inputs):
    result = compare_outputs({"y": actual}, {"y": expected}, {"y": rule} if rule else {}, inputs)
    return not result.wrong and not result.undecided


def with_first(value):
    return np.float32([value, *ONES[1:]])


@pytest.mark.parametrize(
    "actual, expected",
    [
        (ONES * 1.07, True),
        (ONES * 1.09, False),
        (with_first(1.24), True),
        (with_first(1.26), False),
        (with_first(np.nan), False),
        (ONES[1:], False),
    ],
)
def test_the_rms_error_and_the_worst_value_are_both_limited(actual, expected):
    assert agrees(actual, ONES) == expected


def test_padded_positions_are_not_judged():
    expected, mask = np.ones((1, 4, 8), np.float32), np.array([[1, 1, 1, 0]])
    assert agrees(expected * mask[..., None], expected, attention_mask=mask)
    assert not agrees(expected * mask[..., None], expected, attention_mask=mask[:, ::-1])
    assert not agrees(expected * mask[..., None], expected, input_ids=mask)


def test_a_small_probability_may_be_far_off_but_a_row_may_not_be_flat():
    scores = np.linspace(0.001, 0.02, 50, dtype=np.float32)
    assert not agrees(scores * 2, scores)
    assert agrees(scores * 2, scores, PROBABILITY)
    assert not agrees(scores * 0, scores, PROBABILITY)
    assert agrees(scores * 0, scores / 1e5, PROBABILITY)


def test_sections_of_very_different_sizes_are_judged_apart():
    expected, actual = np.float32([[600, 300, 2, 1]]), np.float32([[600, 300, 1, 2]])
    stored = json.dumps(OutputRule(probabilities=(False, False), axis=1, starts=(2,)))
    assert agrees(actual, expected)
    assert not agrees(actual, expected, OutputRule(*json.loads(stored)))


@pytest.mark.parametrize("lowest", [-1e4, -65504, -1e9, np.finfo("f4").min, -np.inf])
def test_a_masks_value_does_not_hide_the_errors_beside_it(lowest):
    def masked(scores, value=lowest):
        return np.float32([value, *scores])

    assert agrees(masked(ONES * 1.05, lowest * 0.999), masked(ONES))
    assert not agrees(masked(ONES * 2), masked(ONES))
    assert not agrees(masked(ONES, 0), masked(ONES))


def test_a_value_that_is_taken_for_a_mask_is_held_to_the_tolerance():
    actual, expected = without_masks(np.float32([-20400, 1]), np.float32([-20000, 1]), 0.01)
    assert (actual.tolist(), expected.tolist()) == ([400, 1], [0, 1])


def test_large_negative_values_that_are_no_mask_set_the_scale():
    values = np.linspace(-30000, 0, 100, dtype=np.float32)
    assert agrees(values + 500, values)
    assert not agrees(np.float32([-131008, 1]), np.float32([-2e9, 1]))


def test_quantized_values_may_be_a_step_off():
    codes, rule = np.uint8([130, 126, 129]), OutputRule(step=1, zero_point=128)
    assert not agrees(codes + 1, codes)
    assert agrees(codes + 1, codes, rule)
    assert not agrees(codes + 2, codes, rule)


@pytest.mark.parametrize("kind", ["decided", "random"])
def test_outputs_alone_cannot_condemn_an_index_or_a_random_value(kind):
    result = compare_outputs(
        {"y": np.array([3])}, {"y": np.array([4])}, {"y": OutputRule(kind)}, {}
    )
    assert (result.wrong, result.undecided) == ((), ("y",))
