"""The conformance backend as a device that costs no CPU, which benchmarks rely on."""

import numpy as np
import pytest

from .marks import modes
from .rig import inputs


@modes("blocking", "async")
@pytest.mark.parametrize("dispatcher", ["c"], indirect=True)
async def test_a_hollow_device_takes_its_latency_and_computes_nothing(rig):
    out = np.full((8, 8), 7, np.float32)
    async with rig.open() as backend:
        rig.qnn.hollow(0.02)
        await rig.model.graph.execute(inputs(1), out=out)
        assert backend.statistics().busy_time >= 0.02
    assert (out == 7).all()
