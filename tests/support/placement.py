"""Fails a test in which the CPU did a model's work, unless it is marked `uses_host`.

The CPU's answers are right too, so a test of the backend would pass without the backend. Only this
process is watched.
"""

import pytest

#: These tests are about what runs where, and assert it themselves.
_ABOUT_THE_HOST = (
    "tests/jit/",
    "tests/parts/",
    "tests/cli/test_shipping.py",
    "tests/ort/test_session.py::test_a_patch_leaves_small_calls_and_host_parts_on_the_cpu",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "uses_host: the CPU may run nodes, or answer whole calls")


@pytest.fixture(autouse=True)
def _the_backend_does_the_work(request):
    test = request.node
    if test.get_closest_marker("uses_host") or test.nodeid.startswith(_ABOUT_THE_HOST):
        yield
        return
    from aioqnn._execute import checked, on_cpu
    from aioqnn._runtime import placing

    reasons, host_parts, host_session = set(), on_cpu.host_parts, placing.HostSession

    def answering(jit, reason):
        reasons.add(reason)
        return host_parts(jit, reason)

    def opening(name, part):
        reasons.add(part.reason)
        return host_session(name, part)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_cpu, "host_parts", answering)
        patch.setattr(checked, "host_parts", answering)
        patch.setattr(placing, "HostSession", opening)
        yield
    if reasons:
        message = f"The CPU did work for the backend: {sorted(reasons)}."
        pytest.fail(f"{message} If it should, mark the test uses_host.", pytrace=False)
