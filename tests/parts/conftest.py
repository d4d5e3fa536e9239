import asyncio

import numpy as np
import pytest

import aioqnn
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.support.split import SHAPE, expected, host, npu, split

#: Two NPU parts in a row from two binaries, the host, and the first binary again. "a" skips parts.
CUTS = [
    npu("a = Add x x"),
    npu("b = Sub a z", "c = Neg b", binary=1),
    host("d = Max c x", "e = Neg d"),
    npu("y = Add e a"),
]


def inputs(seed=0, names="x z"):
    rng = np.random.default_rng(seed)
    return {name: rng.integers(-8, 9, SHAPE).astype(np.float32) for name in names.split()}


def check(outputs, given, cuts=CUTS):
    values = expected(cuts, given)
    for name, array in outputs.items():
        np.testing.assert_allclose(array, values[name], atol=0.01, err_msg=name)


@pytest.fixture(scope="session")
def mixed():
    return asyncio.run(split(CUTS, "x z", "y c d"))


@pytest.fixture
async def htp():
    async with aioqnn.Backend() as backend:
        yield backend


@pytest.fixture(params=["c", "python"])
def dispatcher(request, monkeypatch):
    monkeypatch.setenv("AIOQNN_DISPATCH", request.param)
