"""Compares a backend's outputs with the CPU's. It needs only NumPy, so any process can use it.

    result = compare_outputs(actual, expected, rules, inputs)
    if result.wrong: ...

docs/accuracy.md states the rule, under "What is a fault".
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from .arrays import Array
from .floats import MINUS_INFINITY

#: The largest RMS error of results that agree, as a share of the reference's RMS.
MOST_RMS_ERROR = 0.08
#: The largest error of any one value in results that agree, as a share of the output's scale.
MOST_ERROR = 0.25
#: The scale of a tensor that is all zeros.
SCALE_OF_ZEROS = 0.1

# A backend may answer an infinite value with any value past this.
_FAR = 60000.0
# Sections of an output are judged apart if one is this many times the size of another.
_APART = 16
# Masks write -10,000 or less, to which a score may be added. Values below this are taken for a
# mask's if they are this many times the size of all the others.
_MASK_BELOW, _MASK_APART = -9000.0, 64
# A section that is nearly zero is not held to a precision that float16 lacks.
_LEAST_SECTION_SCALE = 0.01
# A row of probabilities varies if it spans this much, which is four of float16's steps below 1.
_VARIES = 0.002
_PADDING_MASK = re.compile("(attention|attn|input)_?mask", re.IGNORECASE)


class OutputRule(NamedTuple):
    """How one output of a model is compared with the CPU's, as worked out from the model's graph.

    `kind` is "value" for an ordinary output, and "random" for one that differs on each run. It is
    "decided" for an index, a threshold or a length that comes from floats, or anything that depends
    on one, since rounding can change that by a jump.

    An output that a Concat joined has *sections*, such as boxes and scores. `axis` is the axis that
    they are joined along, and `starts` says where each but the first starts. `probabilities` says
    for each section, or for the whole output, whether it holds probabilities.

    If the output is quantized, `step` is the distance between neighbouring values, and otherwise 0.
    If it holds the quantized integers themselves, `zero_point` is the one that means zero. A rule
    can be stored as a JSON list.
    """

    kind: Literal["value", "decided", "random"] = "value"
    probabilities: tuple[bool, ...] = (False,)
    axis: int = 0
    starts: tuple[int, ...] = ()
    step: float = 0.0
    zero_point: int = 0


class Agreement(NamedTuple):
    """The result of comparing one call's outputs with the CPU's.

    `wrong` names the outputs that do not agree. `undecided` names those that do not agree and may
    still be right: rounding can tip a decision such as the index of a maximum, and no two runs of a
    random model agree. Only the tensors inside the model can tell. `error` is the largest error of
    any value, as a share of its output's largest magnitude (or of 1, for probabilities).
    """

    wrong: tuple[str, ...]
    undecided: tuple[str, ...]
    error: float


def compare_outputs(
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    rules: Mapping[str, OutputRule],
    inputs: Mapping[str, Array],
) -> Agreement:
    """Compare a backend's outputs (`actual`) with the CPU's (`expected`), and say which disagree.

    Only outputs that both have are compared. `rules` says how to judge each, such as whether it
    holds probabilities, and an output without a rule is judged as plain values. `inputs` are the
    call's inputs, whose attention mask shows which positions are padding and do not count.
    """
    wrong: list[str] = []
    undecided: list[str] = []
    largest = 0.0
    for name in (name for name in expected if name in actual):
        rule = rules.get(name) or OutputRule()
        agrees, error = _judged(
            without_padding(actual, expected, name, inputs), expected[name], rule
        )
        largest = max(largest, error)
        if not agrees:
            (wrong if rule.kind == "value" else undecided).append(name)
    return Agreement(tuple(wrong), tuple(undecided), largest)


def without_padding(
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    name: str,
    inputs: Mapping[str, Array],
) -> Array:
    """Return the backend's output ``actual[name]``, with the CPU's values at its padded positions.

    Those positions then agree with ``expected[name]``, the CPU's output. This applies to an output
    of shape (batch, length, ...) with three axes or more. A position is padded where the attention
    mask is 0. That is the first of the call's `inputs` that has a name such as "attention_mask" or
    "input_mask", has the shape (batch, length), and holds both zeros and ones and nothing else. In
    any other case the output is returned as it is.
    """
    got, wanted = actual[name], expected[name]
    if got.size != wanted.size or wanted.ndim < 3:
        return got
    for key, mask in inputs.items():
        fits = _PADDING_MASK.search(key) and mask.shape == wanted.shape[:2]
        if fits and mask.any() and not mask.all() and np.isin(mask, (0, 1)).all():
            padded = (mask == 0).reshape(mask.shape + (1,) * (wanted.ndim - 2))
            return np.where(padded, wanted, got.reshape(wanted.shape))
    return got


def without_masks(
    actual: Array, expected: Array, tolerance: float = MOST_RMS_ERROR
) -> tuple[Array, Array]:
    """Zero the masked positions of an output, so that its other values can be compared.

    `actual` is the output from the backend, `expected` is the CPU's, and both are returned in that
    order, as copies if anything is masked. The masked positions are those where `expected` is a
    float between -9,000 and -1e30, provided that it has other values too, and that each masked
    value is at least 64 times their largest magnitude. Errors are measured against the largest
    magnitude, so such a value would hide every other error.

    If `actual` misses a masked value by more than `tolerance`, as a share of that value, its
    position gets the error in place of 0, so that the miss still counts.
    """
    if expected.dtype.kind != "f" or actual.shape != expected.shape:
        return actual, expected
    masked = (expected < _MASK_BELOW) & (expected > np.float64(MINUS_INFINITY))
    if not masked.any():
        return actual, expected
    others, depths = expected[~masked], -expected[masked].astype(np.float64)
    if not others.size or depths.min() < _MASK_APART * peak(others):
        return actual, expected
    distances = errors(actual[masked], expected[masked])
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    got[masked], wanted[masked] = np.where(distances > tolerance * depths, distances, 0), 0
    return got, wanted


def errors(actual: Array, expected: Array) -> Array:
    """The absolute error of each element of a backend's output, `actual`, against the CPU's.

    Where the CPU's output, `expected`, is NaN, any value counts as right. Where it is an infinity
    or is below -1e30, a value past 60,000 of the same sign counts as right. Any other NaN in
    `actual` has an infinite error, and so has every element if the arrays differ in size.
    """
    if actual.shape != expected.shape:
        if actual.size != expected.size:
            return np.full(expected.shape if expected.size else (), math.inf)
        actual = actual.reshape(expected.shape)
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.nan_to_num(np.abs(got - wanted), nan=math.inf, posinf=math.inf)
        fine = np.isnan(wanted) | ((wanted < MINUS_INFINITY) & (got < -_FAR))
        fine |= np.isposinf(wanted) & (got > _FAR)
    return np.where(fine, 0.0, distance)


def peak(tensor: Array) -> float:
    """The largest magnitude in a tensor, leaving out infinities, NaN and values of -1e30 or less.

    Attention masks use such values for minus infinity.
    """
    return float(np.abs(_ordinary(tensor)).max(initial=0))


def _ordinary(tensor: Array) -> Array:
    """A flat float64 array of a tensor's finite values, without those of -1e30 or less."""
    values = tensor.astype(np.float64)
    return np.asarray(values[np.isfinite(values) & (values > MINUS_INFINITY)])


def _judged(actual: Array, expected: Array, rule: OutputRule) -> tuple[bool, float]:
    """Compare one output of the backend (`actual`) with the CPU's (`expected`).

    `rule` says how: for instance, whether the output is quantized or holds probabilities. Returns
    whether the two agree, and the largest error as a share of the output's largest magnitude (or of
    1, for probabilities). Booleans, and integers that are not quantized values, agree only if they
    are equal. Arrays of different sizes give False and infinity.
    """
    if actual.size != expected.size:
        return False, math.inf
    actual = actual.reshape(expected.shape)
    if expected.dtype.kind != "f":
        if not rule.step:
            worst = float(errors(actual, expected).max(initial=0))
            return bool((actual == expected).all()), worst / (peak(expected) or SCALE_OF_ZEROS)
        actual, expected = (
            np.asarray(one.astype(np.float64) - rule.zero_point) for one in (actual, expected)
        )
    agrees, largest = True, 0.0
    for got, wanted, is_probability, least in sections(actual, expected, rule):
        if not rule.step:  # with one step for all values, the others have no precision to judge
            got, wanted = without_masks(got, wanted)
        distance = np.maximum(errors(got, wanted) - rule.step, 0)
        if is_probability:
            rms = scale = 1.0
        else:
            scale = max(peak(wanted), least) or SCALE_OF_ZEROS
            rms = max(_rms(_ordinary(wanted)), least) or SCALE_OF_ZEROS
        error = float(distance.max(initial=0)) / scale
        if is_probability and _has_flattened_row(got, wanted, rule.step):
            error = max(error, 1.0)
        agrees &= error <= MOST_ERROR and _rms(distance) <= MOST_RMS_ERROR * rms
        largest = max(largest, error)
    return agrees, largest


def sections(
    actual: Array, expected: Array, rule: OutputRule
) -> Iterator[tuple[Array, Array, bool, float]]:
    """Split an output into the sections that are compared separately, such as boxes and scores.

    `actual` is from the backend and `expected` from the CPU. `rule` says where a Concat joined the
    sections. The output is yielded whole, as one section, unless one section's peak is over 16
    times another's, or only some are probabilities.

    For each section, this yields its actual values, its expected values, whether they are
    probabilities, and a lower limit for the scale that its errors are measured against. That limit
    is 0 for a whole output.
    """
    if rule.starts and rule.axis < expected.ndim:
        got, wanted = (np.split(one, list(rule.starts), rule.axis) for one in (actual, expected))
        peaks = [peak(one) for one in wanted]
        if len(set(rule.probabilities)) > 1 or max(peaks) > _APART * min(peaks):
            least = min(_LEAST_SECTION_SCALE, _rms(_ordinary(expected)))
            for section in zip(got, wanted, rule.probabilities, strict=True):
                yield *section, least
            return
    yield actual, expected, all(rule.probabilities), 0.0


def _has_flattened_row(actual: Array, expected: Array, step: float) -> bool:
    """Whether the backend gives a constant row of probabilities where the CPU's row varies.

    `actual` is the backend's output and `expected` is the CPU's. Where all the probabilities are
    small, the size of the errors would not show that fault. `step` is the output's quantization
    step, or 0 if it has none. A CPU row counts as varying only if its values span more than three
    steps.
    """
    actual, expected = np.squeeze(actual), np.squeeze(expected)
    if not expected.ndim or not expected.size:
        return False
    with np.errstate(invalid="ignore"):
        varies = np.ptp(expected, axis=-1) > max(_VARIES, 3 * step)
        return bool((varies & (np.ptp(actual, axis=-1) == 0)).any())


def _rms(values: Array) -> float:
    with np.errstate(over="ignore"):
        return math.sqrt(float(np.square(values).mean())) if values.size else 0.0
