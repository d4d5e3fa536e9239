"""A seeded storm of calls, cancellations, timeouts and faults on the conformance backend.

    python -m tests.contract.storm --calls 100000 --seed 1

The seed fixes what is asked for. How it interleaves is left to the threads.
"""

import argparse
import asyncio
import collections
import os
import random
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

import aioqnn
from tests.conformance import MODES, Conformance
from tests.conformance.build import install

from .resources import resources_return
from .rig import Rig, compose_sources, inputs

PRIORITIES = ("low", "normal", "normal_high", "high")
ROUND = 200  # calls on one Backend
GENERAL = 1100


class Storm:
    def __init__(self, rig, seed):
        self.rig, self.qnn, self.random = rig, rig.qnn, random.Random(seed)
        self.outcomes = collections.Counter()
        self.faults = self.restarts = 0

    def roughen(self):
        choose = self.random.choice
        self.qnn.set(depth=choose((1, 2, 8)), width=choose((1, 2)), early=choose((0, 0, 1)))
        for point in ("execute:start", "execute", "execute:end", "signalTrigger"):
            self.qnn.delay(point, 0, up_to=choose((0, 0, 0.0002, 0.001)))

    async def mischief(self):
        """Now and then, between two calls, do something to everyone else."""
        dice = self.random.random()
        if dice < 0.01:
            self.faults += 1
            self.qnn.fail(self.random.choice(("execute:start", "execute")), GENERAL)
        elif dice < 0.016:
            self.restarts += 1
            self.qnn.restart()
        elif dice < 0.024:
            self.roughen()
        elif dice < 0.03:
            index = self.random.randrange(len(self.rig.models))
            with suppress(aioqnn.DeviceLostError):  # a load, too, is tried only twice
                new = await self.rig.load(index, priority=self.random.choice(PRIORITIES))
                old, self.rig.models[index] = self.rig.models[index], new
                await old.context.aclose()

    async def array_for_out(self, *, shared):
        if shared and hasattr(os, "memfd_create"):
            with open(os.memfd_create("out"), "r+b") as file, suppress(aioqnn.DeviceLostError):
                file.truncate(256)
                return await self.rig.backend.shared_array((8, 8), np.float32, fd=file.fileno())
        return np.zeros((8, 8), np.float32)

    async def call(self, tag):
        dice = self.random
        options = {"priority": dice.choice((None, *PRIORITIES))}
        options["profile"] = dice.choice(("off", "off", "basic", "detailed"))
        if dice.random() < 0.2:
            options["out"] = {"y": await self.array_for_out(shared=dice.random() < 0.3)}
        threat = dice.choice((None, None, None, "timeout", "task", "token", "thread"))
        delay = dice.random() ** 3 * 0.02
        token = aioqnn.CancelToken()
        if threat in ("token", "thread"):
            options["cancel"] = token
        if threat == "timeout" or dice.random() < 0.2:
            options["timeout"] = delay if threat == "timeout" else 600

        model, restarts = dice.choice(self.rig.models), self.restarts
        task = asyncio.create_task(model.graph.execute(inputs(tag), **options))
        await asyncio.sleep(0)  # so that it has begun, and the statistics count it
        cancel = {
            "task": task.cancel,
            "token": token.cancel,
            "thread": lambda: threading.Thread(target=token.cancel).start(),
        }.get(threat)
        timer = cancel and asyncio.get_running_loop().call_later(delay, cancel)
        done, _ = await asyncio.wait([task], timeout=60)
        assert done, f"call {tag} was lost"
        if timer:
            timer.cancel()
        self.outcomes[self.judge(task, tag, model, threat, options, restarts)] += 1

    def judge(self, task, tag, model, threat, options, earlier_restarts):
        """Check that the call deserved its outcome, and name it."""
        if task.cancelled():
            assert threat == "task"
            # With out=, a call that a close has failed waits on, and may then be cancelled too.
            if "out" in options and model not in self.rig.models:
                return "closed or cancelled"
            return "cancelled"
        error = task.exception()
        if error is None:
            model.check(tag, task.result())
            assert (task.result().profile is None) == (options["profile"] == "off")
            return "completed"
        outcome, deserved = {
            aioqnn.AbortedError: ("cancelled", threat in ("token", "thread")),
            aioqnn.TimedOutError: ("timed_out", threat == "timeout"),
            aioqnn.ExecutionError: ("faulted", getattr(error, "code", None) == GENERAL),
            aioqnn.DeviceLostError: ("lost", self.restarts > max(earlier_restarts, 1)),
            aioqnn.ClosedError: ("closed", model not in self.rig.models),
        }.get(type(error), (None, False))
        if not deserved:
            raise error
        return outcome

    async def blow(self, tags):
        async def caller():
            for tag in tags:
                await self.mischief()
                await self.call(tag)

        before = self.outcomes.copy()
        options = {"lanes": self.random.choice((1, 2, 2, 3))}
        async with self.rig.open(3, max_pending=self.random.choice((4, 256)), **options) as backend:
            self.roughen()
            async with asyncio.TaskGroup() as group:
                for _ in range(self.random.choice((2, 4, 8, 32))):
                    group.create_task(caller())
            await self.rig.idle()
            counts, seen = backend.statistics(), self.outcomes - before
        assert (counts.waiting, counts.running) == (0, 0)
        assert (counts.completed, counts.timed_out) == (seen["completed"], seen["timed_out"])
        assert 0 <= counts.cancelled - seen["cancelled"] <= seen["closed or cancelled"]
        counted = counts.completed + counts.timed_out + counts.cancelled + counts.failed
        # A call that finds its context closed is refused before it is counted.
        assert 0 <= seen.total() - counted <= seen["closed"]


async def storm(rig, seed, calls):
    """Gives how many calls had each outcome."""
    weather, troubles = Storm(rig, seed), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: troubles.append(context))
    rig.qnn.set(journaling=False, memory=True)
    async with rig.open():  # whatever the libraries keep for good, they now have
        await rig.model.works()
    for first in range(0, calls, ROUND):
        # A shared array keeps its descriptor for as long as a traceback's cycle holds it.
        async with resources_return(collect=True):
            await weather.blow(iter(range(first, min(first + ROUND, calls))))
        left = troubles, rig.qnn.breaches(), rig.qnn.live()
        assert left == ([], [], {}), left
    assert weather.outcomes.total() == calls
    assert weather.outcomes["faulted"] <= weather.faults
    return weather.outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000, help="shared among the four modes")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    sources = asyncio.run(compose_sources())
    for number, mode in enumerate(MODES):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Conformance(install(Path(folder))), mode, sources)
            seed, calls = arguments.seed * len(MODES) + number, arguments.calls // len(MODES)
            outcomes = asyncio.run(storm(rig, seed, calls))
        restarts = rig.qnn.gauge("restarts")
        print(f"{rig.backend.info.dispatcher} {mode}: {dict(outcomes)}, {restarts} restarts")


if __name__ == "__main__":
    main()
