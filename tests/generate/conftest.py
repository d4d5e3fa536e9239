import asyncio
import shutil

import pytest

import aioqnn
from tests.conformance.fixtures import conformance  # noqa: F401

from . import bundles


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """Widths 4 and 1, at context lengths 16 and 32. It is shared: change only a `copy`."""
    return asyncio.run(bundles.write(tmp_path_factory.mktemp("bundle"), lengths=(16, 32)))


@pytest.fixture
def copy(bundle, tmp_path):
    return bundles.configure(shutil.copytree(bundle, tmp_path / "copy"))


@pytest.fixture
async def model(bundle):
    async with aioqnn.open_generator(bundle) as model:
        yield model


async def generated(session, ids, **options):
    async with session.generate(ids, **options) as tokens:
        return [token async for token in tokens]
