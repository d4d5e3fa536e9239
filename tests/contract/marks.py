"""Which modes and event loops a test runs on. Unmarked: the four modes, on asyncio."""

import asyncio
import functools
import inspect

import pytest


def modes(*names):
    return pytest.mark.parametrize("mode", names)


class _LoopWithoutReaders(asyncio.SelectorEventLoop):
    """Like Windows' default loop."""

    def add_reader(self, *_):
        raise NotImplementedError


def _run(loop, main):
    if loop == "trio":
        pytest.importorskip("trio").run(main)
        return
    factory = {"asyncio": asyncio.new_event_loop, "no-add-reader": _LoopWithoutReaders}.get(loop)
    troubles = []
    with asyncio.Runner(
        loop_factory=factory or pytest.importorskip("uvloop").new_event_loop,
        debug=loop == "asyncio",
    ) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: troubles.append(context))
        runner.run(main())
    assert troubles == []


def every_loop(test):
    @functools.wraps(test)
    def run(loop, **fixtures):
        _run(loop, lambda: test(**fixtures))

    parameters = [*inspect.signature(test).parameters, "loop"]
    run.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in parameters]
    )
    del run.__wrapped__  # or pytest-asyncio would take the test for its own
    return pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio", "no-add-reader"])(run)
