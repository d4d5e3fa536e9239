"""Waiting for room changes how much memory calls hold, and not when they run."""

import itertools
import random

import anyio
import numpy as np
import pytest

from aioqnn._dispatch.admission import Admission
from aioqnn._dispatch.core import PRIORITIES, Plan
from aioqnn._dispatch.python_queue import ContextQueue, Job, Queue
from aioqnn._tasks import threads
from tests.conformance import until

from .marks import modes
from .rig import at_line, settle


@modes("blocking")
async def test_a_flood_leaves_a_free_lane_to_another_model(rig):
    async with rig.open(2, max_pending=4) as backend:
        flood = [await rig.running(1, at="execute:start")]
        flood += [await rig.start(tag) for tag in range(2, 12)]
        for call in [await rig.start(tag, 1) for tag in range(50, 56)]:
            await call.succeeds()
        assert backend.statistics().waiting == 10
        rig.qnn.resume()
        for call in flood:
            await call.succeeds()
    assert rig.qnn.executed() == [1, *range(50, 56), *range(2, 12)]


@modes("blocking")
@pytest.mark.parametrize("model", [0, 1], ids=["same model", "another model"])
async def test_only_sixteen_pass_a_low_call_though_there_is_no_room(rig, model):
    async with rig.open(2, lanes=1, max_pending=24):
        calls = [await rig.running(0, priority="high")]
        calls += [await rig.start(tag, priority="high") for tag in range(1, 41)]
        calls.append(await rig.start(101, model, priority="low"))
        rig.qnn.resume()
        for call in calls:
            await call.succeeds()
    assert rig.qnn.executed().index(101) == 17


@modes("blocking")
async def test_a_second_flood_converts_only_two_inputs_past_the_limit(rig):
    converted = set()

    class Lazy:
        def __array__(self, dtype=None, copy=None):
            converted.add(self)
            return np.zeros((8, 8), np.float32)

    async with rig.open(2, lanes=1, max_pending=4), anyio.create_task_group() as floods:
        first = await rig.running(1)
        for model in rig.models:
            for _ in range(20):
                floods.start_soon(model.graph.execute, Lazy())
            await settle()
        await until(lambda: len(converted) >= 5)  # on workers
        await until(lambda: not threads.any_busy())
        before = len(converted)
        rig.qnn.resume()
        await rig.model.works(priority="low")
        await rig.models[1].works()
        await first.succeeds()
    assert (before, len(converted)) == (3 + 2, 40)


class Simulation:
    """One lane behind an `Admission`, with a loop that is never late."""

    def __init__(self, size):
        self.admission, self.queue = Admission(size), Queue(1, 1, 1)
        self.plans = [Plan(None, ContextQueue(), 0, (), ()) for _ in range(3)]
        self.owners = [[] for _ in self.plans]  # equal and unhashable: only identity tells
        self.calls, self.order, self.running, self.most = {}, [], None, 0

    def arrive(self, ticket, model, priority):
        job = Job(self.plans[model], ticket, ticket, priority, 0, 0, (False, 0))
        self.calls[ticket] = call = SimulatedCall(self.owners[model], job, self.queue)
        if self.admission.enter(call):
            call.wake()
        self.most = max(self.most, sum(call.admitted for call in self.calls.values()))

    def step(self):
        ended = self.running
        if ended:
            self.queue.finish(ended)
            ended.context.calling = False
        self.running = self.queue.start()  # a lane does not wait for the loop
        if ended:
            self.order.append(ended.ticket)
            self.admission.leave(self.calls.pop(ended.ticket))


class SimulatedCall:
    admitted = False

    def __init__(self, owner, job, queue):
        self.owner, self.priority, self.wake = owner, job.priority, lambda: queue.add(job)


@pytest.mark.parametrize("size", [1, 2, 5, 40])
@pytest.mark.parametrize("seed", range(5))
def test_calls_run_in_the_order_of_a_queue_without_a_limit(size, seed):
    def simulate(size):
        chance, simulation = random.Random(seed), Simulation(size)
        kinds = [(chance.randrange(3), chance.randrange(PRIORITIES)) for _ in range(2 + seed)]
        for ticket in range(400):
            simulation.arrive(ticket, *chance.choice(kinds))
        while simulation.calls:
            simulation.step()
        assert simulation.admission.waiting == 0
        assert simulation.most <= size + 2 * len(set(kinds))
        return simulation.order

    assert simulate(size) == simulate(400)


class Sleeper:
    admitted = woke = False

    def __init__(self, owner):
        self.owner, self.priority = owner, 1

    def wake(self):
        self.woke = self.admitted


def test_leaving_again_mends_an_interrupt_at_any_line():
    def interrupt():
        raise KeyboardInterrupt

    for number in itertools.count():
        admission, calls = Admission(1), [Sleeper(owner) for owner in "aaaaabbb"]
        visitor = Sleeper("c")
        for call in calls[:5]:
            call.woke = admission.enter(call)
        first = calls.pop(0)
        try:
            with at_line(number, interrupt):
                admission.enter(visitor)
                admission.leave(first)
                admission.leave(visitor)
            break
        except KeyboardInterrupt:
            admission.leave(first)
            admission.leave(visitor)
        for call in calls[4:]:
            call.woke = admission.enter(call)
        while awake := [call for call in calls if call.woke]:
            admission.leave(awake[0])
            calls.remove(awake[0])
        assert (calls, admission.waiting) == ([], 0), number
        assert admission.enter(Sleeper("a")) and not admission.enter(Sleeper("a"))
    assert number > 50
