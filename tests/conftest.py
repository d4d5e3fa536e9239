import compileall
import contextlib
import os
import signal

import pytest

pytest_plugins = ["tests.platforms.emulation", "tests.support.placement"]


def pytest_configure(config):
    config.addinivalue_line("markers", "new_children: aioqnn's children are never forks")
    config.addinivalue_line("markers", "repeats(**values): these variants run only in .ci/matrix")
    # NumPy would start a thread for each core in every worker and child, and they spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A shell's background job ignores Ctrl-C, and so would the children that tests send it to.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under PYTHONDONTWRITEBYTECODE, as in many containers, every child would compile the package.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(config.rootpath / "aioqnn", quiet=2)


def _is_thorough(config):
    return os.environ.get("AIOQNN_TEST_MATRIX") == "full" or config.option.emulated


def _is_repeat(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return any(mark.kwargs.items() <= given.items() for mark in item.iter_markers("repeats"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not _is_thorough(config):
        config.hook.pytest_deselected(items=[item for item in items if _is_repeat(item)])
        items[:] = [item for item in items if not _is_repeat(item)]


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """The whole suite gets a worker for each core, up to eight. A selection stays in one process,
    where it starts sooner and can be debugged. `-n` overrides both.
    """
    cores = yield
    names_files = config.args_source is pytest.Config.ArgsSource.ARGS
    selects = names_files or config.option.keyword or config.option.lf or config.option.emulated
    return 0 if selects or config.option.capture == "no" or cores == 1 else min(cores, 8)


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Keep the developer's own settings, and compile cache, out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith("OTEL_") or name in ("AIOQNN_PROFILE", "AIOQNN_CACHE_LIMIT"):
                patch.delenv(name)
        patch.setenv("AIOQNN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _forked_children(_environment, pytestconfig):
    from tests.support import forking

    forks = forking.SUPPORTED and not _is_thorough(pytestconfig)
    with forking.forked_children() if forks else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _new_children(request):
    from tests.support import forking

    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("new_children"):
            patch.setattr(forking.child, "_start", forking.start_anew)
        yield
