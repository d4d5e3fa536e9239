import gc

import pytest

from aioqnn._borrowing import _shared
from aioqnn._ort import portal


@pytest.fixture(autouse=True, scope="module")
def _sessions_closed():
    """Dropped sessions give the shared Backend back, or other tests could not choose a SoC."""
    yield
    gc.collect()

    async def closed():
        while len(portal._tasks) > 1:
            await portal.asyncio.sleep(0.01)

    portal.call(closed)
    assert not _shared
