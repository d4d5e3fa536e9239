"""Whichever thread runs the shared loop, every call gets its own answer and none is left behind."""

import asyncio
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aioqnn._ort import portal
from tests.support import needs


@pytest.fixture(autouse=True)
def _all_are_brief(monkeypatch):
    monkeypatch.setattr(portal, "BRIEF", 60)
    monkeypatch.setattr(portal, "_ENDING_SIGNALS", [])  # pytest-timeout has a handler


def when_led(work):
    """Call until the caller's own thread runs the loop, and do `work` then."""
    caller = threading.get_ident()

    async def attempt():
        return [await work()] if threading.get_ident() == caller else []

    while not (results := portal.call(attempt)):
        pass
    return results[0]


def test_the_loops_thread_takes_back_a_call_that_lasts():
    async def until_moved():
        first = threading.get_ident()
        while threading.get_ident() == first:
            await asyncio.sleep(0.001)
        return threading.current_thread().name

    assert when_led(until_moved) == "aioqnn loop"


def test_background_work_goes_on_when_the_calls_pause():
    ended = threading.Event()

    async def start():
        asyncio.get_running_loop().call_later(0.01, ended.set)

    when_led(start)
    assert ended.wait(60)


@needs.linux("signals")
def test_ctrl_c_cancels_a_call_that_runs_the_loop_and_lands_in_no_task():
    endings, ended = [], threading.Event()

    async def interrupted():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()
        except BaseException as error:
            endings.append(type(error))
            ended.set()

    with pytest.raises(KeyboardInterrupt):
        when_led(interrupted)
    assert ended.wait(60)
    assert endings == [asyncio.CancelledError]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_many_threads_get_their_own_answers():
    def calls(seed):
        delays = random.Random(seed).choices([0, 0, 0, 0.001, 0.01], k=30)
        return [portal.call(lambda one=one: asyncio.sleep(one, seed)) for one in delays]

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(calls, range(6))] == [[seed] * 30 for seed in range(6)]
