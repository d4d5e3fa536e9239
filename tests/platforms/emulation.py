"""`pytest --emulated=PLATFORM`, which .ci/windows and .ci/aarch64 give: what runs there.

Emulation is slow and has gaps, so a test runs under it only if it is marked

    @pytest.mark.emulated("windows", "aarch64")

or is a contract test that contract.toml lists. Of those, one variant runs.
"""

import re
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

PLATFORMS = ("windows", "aarch64")

_TESTS = Path(__file__).parents[1]
# Of each axis, the value to run if the test has it. Windows' own loop is what "asyncio" gives,
# and a token, unlike a timeout, runs no race against the clock.
_PREFERRED = {"dispatcher": "c", "loop": "asyncio", "mode": "async-signals", "limit": "token"}


def listed():
    """For each contract test by (module, name), the platforms that cannot run it, and why."""
    modules = tomllib.loads(Path(__file__).with_name("contract.toml").read_text("utf-8"))
    return {(module, name): why for module in modules for name, why in modules[module].items()}


def pytest_addoption(parser):
    parser.addoption("--emulated", choices=PLATFORMS, help="run what is chosen for that platform")


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated(*platforms): also run under Wine or qemu in CI")
    if config.option.emulated:
        from tests.conformance import controller

        controller.PATIENCE *= 5  # before any test imports it


def pytest_ignore_collect(collection_path, config):
    """Windows collects every file, to show that it can. qemu would take minutes over that."""
    if config.option.emulated != "aarch64" or not collection_path.match("test_*.py"):
        return None
    if collection_path.parent == _TESTS / "contract":
        return not any(module == collection_path.stem for module, _ in listed()) or None
    return not re.search(r"mark\.emulated\(.*aarch64", collection_path.read_text("utf-8")) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not (platform := config.option.emulated):
        return
    chosen, variants, reasons = set(), defaultdict(list), listed()
    for item in items:
        if any(platform in mark.args for mark in item.iter_markers("emulated")):
            chosen.add(item)
        elif item.path.parent == _TESTS / "contract":
            variants[item.path.stem, item.originalname].append(item)
    unlisted = {platform: "not listed in tests/platforms/contract.toml"}
    for test, found in variants.items():
        chosen.add(item := max(found, key=_likeness))
        if reason := reasons.get(test, unlisted).get(platform):
            item.add_marker(pytest.mark.skip(reason))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def _likeness(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return [given.get(axis) == value for axis, value in _PREFERRED.items()]
