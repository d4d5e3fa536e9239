import asyncio
import gc

import pytest

from aioqnn._borrowing import _shared
from aioqnn._ort import portal
from aioqnn._ort.router import Router


@pytest.fixture(autouse=True, scope="module")
def _sessions_closed():
    """Give the shared Backend back, or other tests could not choose a SoC."""
    yield
    for router in [one for one in gc.get_objects() if type(one) is Router and one._graph]:
        router._close()  # as dropping its session does

    async def closed():
        while len(portal.shared_portal().tasks) > 1:
            await asyncio.sleep(0.01)

    portal.call(closed)
    assert not _shared
