import asyncio

import pytest

from tests.conformance import MODES
from tests.conformance.fixtures import conformance  # noqa: F401

from .rig import Rig, compose_sources


@pytest.fixture(params=["c", "python"])
def dispatcher(request, monkeypatch):
    monkeypatch.setenv("AIOQNN_DISPATCH", request.param)
    return request.param


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def sources():
    return asyncio.run(compose_sources())


@pytest.fixture
def rig(conformance, dispatcher, mode, sources):  # noqa: F811
    return Rig(conformance, mode, sources)
