import asyncio
import os
from collections import defaultdict
from pathlib import Path

import pytest

from tests.conformance import MODES
from tests.conformance.fixtures import conformance  # noqa: F401

from .rig import Rig, compose_sources

_AXES = ("dispatcher", "loop", "mode")


def _is_usual(dispatcher="c", loop="asyncio", mode=None):
    """The C core on asyncio runs in every mode. The plainest and the fullest stand for the four
    for the Python core, the fullest on trio, and the plainest on asyncio's look-alikes.
    """
    if (dispatcher, loop) == ("c", "asyncio"):
        return True
    if (dispatcher, loop) == ("python", "asyncio"):
        return mode not in ("blocking-signals", "async")
    if (dispatcher, loop) == ("c", "trio"):
        return mode in (None, "async-signals")
    return dispatcher == "c" and mode in (None, "blocking")


def pytest_collection_modifyitems(config, items):
    """Leave out the matrix's repeats, unless AIOQNN_TEST_MATRIX is "full", as in .ci/matrix.

    Every case of a test still runs on each core and each loop that it asks for.
    """
    if os.environ.get("AIOQNN_TEST_MATRIX") == "full":
        return
    cases, repeats = defaultdict(list), set()
    for item in items:
        if item.path.parent == Path(__file__).parent and hasattr(item, "callspec"):
            given = dict(item.callspec.params)
            cell = {axis: given.pop(axis) for axis in _AXES if axis in given}
            cases[item.path, item.originalname, repr(given)].append((item, cell))
    for case in cases.values():
        covered = set()
        for item, cell in sorted(case, key=lambda pair: not _is_usual(**pair[1])):
            places = {cell.get("dispatcher"), cell.get("loop")}
            if not _is_usual(**cell) and places <= covered:
                repeats.add(item)
            covered |= places
    config.hook.pytest_deselected(items=list(repeats))
    items[:] = [item for item in items if item not in repeats]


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
