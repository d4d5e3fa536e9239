"""The work on a row of logits, in C and in NumPy."""

import itertools

import numpy as np
import pytest

from aioqnn import ExecutionError
from aioqnn.generate._logits import as_float32, numpy_summary, summariser, widener

pytestmark = pytest.mark.emulated("windows", "aarch64")


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_session_gets_a_copy_of_its_logits_unless_they_are_not_finite(dtype):
    logits = np.array([1.5, -np.inf, -2], dtype)
    copy = as_float32(logits, "tiny")
    np.testing.assert_array_equal(copy, np.float32(logits), strict=True)
    assert not np.shares_memory(copy, logits)
    for spoiled in ([1, np.nan], [1, np.inf], [-np.inf, -np.inf]):
        with pytest.raises(ExecutionError, match="tiny gave logits that are not finite"):
            as_float32(np.array(spoiled, dtype), "tiny")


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


@pytest.fixture(params=["vectors", "plain", "numpy"])
def summarise(request):
    if request.param == "numpy":
        return numpy_summary
    return summariser(vectors=request.param == "vectors")


@pytest.mark.parametrize(
    ("dtype", "spreads"), [(np.float16, (0, 1e-6, 0.5, 5, 1e4)), (np.float32, (0, 0.5, 5, 1e30))]
)
def test_a_range_of_logits_is_summed_up_as_in_float64(summarise, dtype, spreads):
    counts = 1, 63, 64, 513, 51_865
    for spread, mean, count in itertools.product(spreads, (-30, 0.01, 30), counts):
        logits = np.random.default_rng(count).normal(mean, spread, count + 5).astype(dtype)
        logits[1::7], logits[[2, -2]] = -np.inf, np.nan  # each NaN is just outside the range
        inside = np.float64(logits[3:-2])
        best, peak, total = summarise(logits, 3, count + 3)
        assert (best, peak) == (3 + inside.argmax(), inside.max())
        assert total == pytest.approx(np.exp(inside - peak).sum(), rel=2e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_range_without_a_finite_peak_says_so(summarise, dtype):
    logits, largest = np.full(1100, -np.inf, dtype), np.finfo(dtype).max
    for start, stop in ((0, 1100), (5, 5), (1100, 1100), (9, 3)):
        assert summarise(logits, start, stop)[1:] == (-np.inf, 1)
    for at, value in itertools.product((0, 600, 1099), (np.nan, -np.nan, np.inf)):
        (spoiled := np.zeros_like(logits))[at] = value
        assert np.isnan(summarise(spoiled, 0, 1100)[1])
    for value in (largest, -largest):
        logits[700] = value
        assert summarise(logits, 0, 1100) == (700, value, pytest.approx(1, abs=1e-5))
