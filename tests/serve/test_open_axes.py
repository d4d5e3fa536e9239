"""A model is served with no ``--dim``, up to a limit on each axis that it leaves open."""

import numpy as np
import pytest

import aioqnn
from aioqnn._serve.oip.models import ServedGraph
from tests.serve import wire
from tests.support import models


@pytest.mark.uses_host
async def test_an_open_axis_past_the_limit_is_refused(serve, tmp_path):
    model = models.matmul(tmp_path / "open.onnx", rows="rows")
    client = await serve(["open"], loads=False, dim=5)
    async with aioqnn.open_graph(model.path) as graph:
        client.catalog.find("open", ServedGraph).loaded(graph)
        fits, long = [
            await client.post("/v2/models/open/infer", **wire.request({"x": np.ones(shape, "f4")}))
            for shape in ((5, 8), (6, 8))
        ]
    assert (fits.status_code, long.status_code) == (200, 400)
    assert "--max-dim" in long.text
