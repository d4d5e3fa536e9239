"""A compiled model's many small inputs are measured as one, and a refusal still names its input."""

from types import SimpleNamespace

import numpy as np
import pytest

from aioqnn import InputError
from aioqnn._execute.limits import LimitsRunner

from .test_arrays import port


class Inner(SimpleNamespace):
    outputs = parts = inputs_as_given = outputs_as_returned = None

    async def run(self, *_, **__):
        return "ran"


@pytest.mark.parametrize("order", "CF")
async def test_each_input_keeps_its_own_limit(order):
    ports = [port(f"x{at}")._replace(limit=10.0 + at) for at in range(10)]
    runner = LimitsRunner(Inner(inputs={one.info.name: one.info for one in ports}), "model", ports)

    async def run(value):
        inputs = {name: np.ones((2, 3), "f4", order) for name in runner.inputs}
        inputs["x7"][1, 2] = value
        return await runner.run(None, inputs, raw=False, out=None, level=0)

    assert [await run(value) for value in (1, 16, -3e38)] == ["ran"] * 3
    for value in 18, np.nan, np.inf:
        with pytest.raises(InputError, match='"x7"'):
            await run(value)
