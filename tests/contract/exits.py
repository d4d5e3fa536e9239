"""Programs that a signal ends at a random moment, counted by how they end.

    python -m tests.contract.exits --count 1000

Each is a fork of this process, which has imported everything and never calls QNN itself. It keeps
32 callers busy on a device that costs no CPU, and leaves through the interpreter's whole exit.
"""

import argparse
import asyncio
import collections
import ctypes
import faulthandler
import gc
import importlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import anyio
import numpy as np

import aioqnn
from aioqnn._qnn.discovery import find_library
from aioqnn.backend import _ONCE_OPEN
from tests.conformance import Conformance
from tests.conformance.build import install

from .rig import compose_sources

LOOPS, DISPATCHERS = ("asyncio", "uvloop", "trio"), ("c", "python")
CALLERS = 32
EXITED, HUNG, BROKE_A_RULE, UPSET_TRIO = 3, 1, 4, 5  # faulthandler chooses the second
ENDINGS = {EXITED: "exited", BROKE_A_RULE: "broke a rule", UPSET_TRIO: "upset trio"}


async def serve(qnn, binary, loop, chance, ring):
    async def caller(options):
        while True:
            await graph.execute(x, **options)

    x = np.ones((8, 8), np.float32)
    async with aioqnn.Backend(qnn.path, max_pending=chance.choice([8, 64])) as backend:
        graph = (await backend.load(binary)).graph()
        await graph.execute(x)
        kinds = [{}, {}, {"timeout": 60}, {"out": np.empty_like(x)}]
        callers = [caller(kinds[index % 4]) for index in range(CALLERS)]
        if loop == "trio":
            async with sys.modules["trio"].open_nursery() as nursery:
                for each in callers:
                    nursery.start_soon(lambda each=each: each)
                await anyio.sleep(0)
                ring()
        else:
            tasks = [asyncio.create_task(each) for each in callers]
            await anyio.sleep(0)
            ring()
            await asyncio.wait(tasks)


def is_the_signals(error):
    """Trio wraps what a handler raises in groups, or in an error of its own."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return True
    inner = [*getattr(error, "exceptions", ()), error.__cause__, error.__context__]
    return any(each is not None and is_the_signals(each) for each in inner)


def is_trios_own(error):
    """Trio guards its scheduler against Ctrl-C alone. Another handler's exception can upset it."""
    if not isinstance(error, sys.modules["trio"].TrioInternalError) or not error.__cause__:
        return False
    frames = traceback.walk_tb(error.__cause__.__traceback__)
    return all(frame.f_globals["__name__"].startswith("trio.") for frame, _ in frames)


def program(library, binary, loop, seed):
    """Ended by `sys.exit` in a handler if the seed is even, and otherwise by Ctrl-C."""

    def ring():
        handler = signal.getsignal(signal.SIGINT) if seed % 2 else lambda *_: sys.exit(EXITED)
        signal.signal(signal.SIGALRM, lambda _, frame: handler(signal.SIGINT, frame))
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.005))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    chance, qnn = random.Random(seed), Conformance(library)
    qnn.mode(chance.choice(["blocking", "blocking-signals", "async-signals"]))
    qnn.hollow()
    try:
        if loop == "trio":
            sys.modules["trio"].run(serve, qnn, binary, loop, chance, ring)
        else:
            with asyncio.Runner(loop_factory=sys.modules[loop].new_event_loop) as runner:
                runner.run(serve(qnn, binary, loop, chance, ring))
    except BaseException as error:
        if not is_the_signals(error):
            if loop == "trio" and seed % 2 == 0 and is_trios_own(error):
                traceback.print_exc()
                sys.exit(UPSET_TRIO)
            raise
    sys.exit(BROKE_A_RULE if qnn.breaches() else EXITED)


def fork(log):
    """None in the child, and in the parent how the child ended."""
    sys.stdout.flush()
    if not (pid := os.fork()):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        os.dup2(2, 1)
        return None
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == HUNG and "Timeout (" in log.read_text():
        return "hung"
    return ENDINGS.get(status, f"crashed ({status})")


def trials(arguments, folder):
    library, model, log = install(folder), folder / "model.bin", folder / "stderr"
    if not fork(log):
        model.write_bytes(asyncio.run(compose_sources())[0].binary)
        os._exit(EXITED)
    binary = model.read_bytes()
    for name in (*arguments.loops, "anyio._backends._asyncio", "anyio._backends._trio"):
        importlib.import_module(name)
    for name in (*_ONCE_OPEN, "aioqnn._dispatch.c_core", "aioqnn._dispatch.python_core"):
        importlib.import_module(name)
    ctypes.CDLL(str(find_library("htp")))  # mapped once, not in each child
    gc.freeze()  # or each exit would copy every page to collect it
    pairs = itertools.product(arguments.loops, arguments.dispatchers)
    endings = {pair: collections.Counter() for pair in pairs}
    for seed in range(1, arguments.count + 1):
        for (loop, dispatcher), counts in endings.items():
            os.environ["AIOQNN_DISPATCH"] = dispatcher
            if not (ending := fork(log)):
                faulthandler.enable()
                faulthandler.dump_traceback_later(arguments.patience, exit=True)
                program(library, binary, loop, seed)
            counts[ending] += 1
            if ending != "exited":
                print(f"{loop}, {dispatcher}, seed {seed}: {ending}\n{log.read_text()[-4000:]}")
            if seed % 10 == 0 or seed == arguments.count:
                print(f"{loop}, {dispatcher}: {dict(counts)}")
    return all(set(counts) <= {"exited", "upset trio"} for counts in endings.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000, help="for each loop and dispatcher")
    parser.add_argument("--patience", type=float, default=60, help="seconds until one has hung")
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=LOOPS)
    parser.add_argument("--dispatchers", nargs="+", choices=DISPATCHERS, default=DISPATCHERS)
    arguments, parent, folder = parser.parse_args(), os.getpid(), tempfile.mkdtemp()
    try:
        sys.exit(0 if trials(arguments, Path(folder)) else 1)
    finally:
        if os.getpid() == parent:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
