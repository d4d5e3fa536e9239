import pytest

import aioqnn
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.support import needs


@pytest.fixture
def cpu_library():
    return str(needs.old_sdk() / "libQnnCpu.so")


@pytest.fixture(params=["htp", "cpu"])
def library(request):
    return "htp" if request.param == "htp" else request.getfixturevalue("cpu_library")


@pytest.fixture
async def backend(library):
    async with aioqnn.Backend(library) as backend:
        yield backend


@pytest.fixture
async def htp():
    async with aioqnn.Backend("htp") as backend:
        yield backend


@pytest.fixture
async def cpu(cpu_library):
    async with aioqnn.Backend(cpu_library) as backend:
        yield backend


@pytest.fixture
async def context(backend):
    return await backend.create_context()
