"""A size that depends on the data is not fixed by the file's noting one."""

import numpy as np
import pytest

import aioqnn
from tests.compiler.rewritten import model

X = np.array([[True, False], [True, True]])


@pytest.mark.uses_host
async def test_a_nonzero_with_a_noted_size_is_refused_or_runs_on_the_host():
    noted = model("(bool[2, 2] x) => (int64[2, 3] y) { [find] y = NonZero(x) }").SerializeToString()
    async with aioqnn.Backend() as backend:
        with pytest.raises(aioqnn.ModelError, match='"find" gives a size that depends on the data'):
            await backend.load(noted, fallback=None)
        graph = (await backend.load(noted)).graph()
        for x in (X, ~X):
            np.testing.assert_array_equal((await graph.execute(x))["y"], np.nonzero(x))
