import numpy as np
import pytest

from aioqnn import InputError, Sampler

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_k": 99, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
    ],
)
def test_it_draws_with_these_chances(options, weights):
    sample, logits = Sampler(seed=0, **options), np.log(CHANCES, dtype=np.float32) + 80
    counts = np.bincount([sample(logits) for _ in range(3000)], minlength=5)
    np.testing.assert_allclose(counts / 3000, weights / np.sum(weights), atol=0.03)
    np.testing.assert_array_equal(counts == 0, np.equal(weights, 0))


def test_a_seed_repeats_its_choices():
    first, again, other = (
        [sample(np.zeros(1000, np.float32)) for _ in range(9)]
        for sample in (Sampler(seed=seed) for seed in (1, 1, 2))
    )
    assert first == again != other


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "seed"])
@pytest.mark.parametrize("value", [-1, float("nan"), "1"])
def test_values_that_make_no_sense(name, value):
    with pytest.raises(InputError, match=name):
        Sampler(**{name: value})
