import asyncio
from pathlib import Path

import pytest

from tests.conformance import MODES
from tests.conformance.fixtures import conformance  # noqa: F401

from .rig import Rig, compose_sources


def pytest_collection_modifyitems(items):
    """On loops other than asyncio, the plainest and the fullest mode stand for all four."""

    def is_redundant(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return (
            item.path.parent == Path(__file__).parent
            and chosen.get("loop", "asyncio") != "asyncio"
            and chosen.get("mode") in ("blocking-signals", "async")
        )

    items[:] = [item for item in items if not is_redundant(item)]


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
