"""For a conftest.py: ``from tests.conformance.fixtures import conformance  # noqa: F401``."""

import tempfile
from pathlib import Path

import pytest

from .build import install
from .controller import Conformance, block_until


@pytest.fixture
def conformance(tmp_path_factory):
    """A fresh conformance backend. The test fails if it breaks a rule or leaks a handle."""
    folder = tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp())  # mktemp slows as they add up
    controller = Conformance(install(Path(folder)))
    yield controller
    controller.resume()
    block_until(lambda: not controller.gauge("executions"), "the last executions to end")
    assert controller.breaches() == [], controller.breaches()
    assert controller.live() == {}
