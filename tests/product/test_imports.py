"""How the package's files import each other, beyond the layers that `lint-imports` keeps."""

import graphlib

import grimp
import pytest

import aioqnn

from .processes import python


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph("aioqnn", cache_dir=None)
    importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
    assert "aioqnn" in importers["aioqnn.builder"]  # late or type-only, so those are seen
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(error.args[1]), pytrace=False)


ENTERING = """
import asyncio, importlib, sys, traceback
import aioqnn

class Watcher:
    def find_spec(self, name, *_):
        if name in ("aioqnn.generate", "aioqnn.profile"):
            for frame, _ in traceback.walk_stack(None):
                if frame.f_code.co_name == "_find_and_load":
                    if frame.f_locals["name"].startswith(name + "."):
                        print("entered by", frame.f_locals["name"])

async def open_one():
    async with aioqnn.Backend():
        pass

sys.meta_path.insert(0, Watcher())
if sys.argv[1] == "open":
    asyncio.run(open_one())
else:
    importlib.import_module("aioqnn." + sys.argv[1])
"""


@pytest.mark.parametrize("first", ["open", *aioqnn._LATER])
def test_a_package_that_imports_its_files_is_never_entered_by_one_of_them(first):
    """Python locks the file before its package. A thread that comes by the package locks them the
    other way round, and one of the two is then handed a module that is half made."""
    done = python("-c", ENTERING, first)
    assert done.returncode == 0, done.stderr
    assert "entered by" not in done.stdout


OPENING_TWICE = """
import asyncio, sys, threading
import aioqnn

class Pause:
    def find_spec(self, name, *_):
        if name == "aioqnn._runtime.shared_memory":  # which the first open's modules import
            loop.call_soon_threadsafe(halfway.set)
            go_on.wait(30)

async def main():
    global loop
    loop = asyncio.get_running_loop()
    names = ["aioqnn._runtime.opening"]
    first = asyncio.create_task(import_off_loop(names))
    await halfway.wait()
    second = asyncio.create_task(import_off_loop(names))
    await asyncio.sleep(0)
    print(second.done())
    go_on.set()
    await asyncio.gather(first, second)

from aioqnn._tasks.workers import import_off_loop
halfway, go_on = asyncio.Event(), threading.Event()
sys.meta_path.insert(0, Pause())
asyncio.run(main())
"""


def test_a_second_open_waits_for_a_module_that_the_first_is_still_importing():
    assert python("-c", OPENING_TWICE).stdout.split() == ["False"]
