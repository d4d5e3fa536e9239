"""Random graphs, cut at random places, are disturbed at the end of each of their parts."""

import asyncio
import random
import threading

import numpy as np
import pytest

import aioqnn
from aioqnn._runtime.host import HostSession
from tests.conformance import MODES, until
from tests.conformance.controller import PATIENCE
from tests.contract.resources import resources_return
from tests.support.split import OPS, SHAPE, Cut, Node, load, split

from .conftest import check, inputs

ENDINGS = {
    "cancel": asyncio.CancelledError,
    "token": aioqnn.AbortedError,
    "timeout": aioqnn.TimedOutError,
    "close": aioqnn.ClosedError,
    "restart": None,
}


def random_cuts(rng):
    """Values stay below 2048, up to which float16 holds whole numbers."""
    bounds, cuts, binaries = {"x": 8, "z": 8}, [], 0
    for _ in range(rng.randint(3, 6)):
        nodes = []
        for _ in range(rng.randint(1, 3)):
            names = [rng.choice(list(bounds)[-2:]), rng.choice(list(bounds))]
            bound = sum(bounds[name] for name in names)
            op = rng.choice(list(OPS) if bound < 200 else ["Max", "Min"])
            nodes.append(Node(f"t{len(bounds)}", op, names[:1] if op == "Neg" else names))
            bounds[nodes[-1].result] = (
                bound if op in ("Add", "Sub") else max(map(bounds.get, names))
            )
        binary = rng.randint(0, binaries) if rng.random() < 0.65 else None
        binaries += binary == binaries
        cuts.append(Cut(binary, nodes))
    return cuts, dict.fromkeys([list(bounds)[-1], *rng.sample(list(bounds)[2:], 2)])


class Stops:
    """Holds a call at the end of each part, on the NPU or on the host."""

    def __init__(self, qnn, monkeypatch):
        self.qnn, self.on_host, self.holding = qnn, [], False
        run = HostSession.run

        def held(session, given):
            ran, released = run(session, given), threading.Event()
            self.on_host.append(released)
            assert not self.holding or released.wait(PATIENCE)
            return ran

        monkeypatch.setattr(HostSession, "run", held)

    async def reach(self, cuts, call):
        """The end of the last of these parts, unless the call ends first."""
        seen = set()

        def arrived():
            return [one for one in self.qnn.holding("execute:end") if one.id not in seen]

        release = None
        for cut in cuts:
            if release:
                release()
            await until(lambda: arrived() or self.on_host or call.done(), "the next part")
            if call.done():
                return
            if cut.binary is None:
                release = self.on_host[0].set
                if cut is not cuts[-1]:
                    self.on_host.clear()
            else:
                [held] = arrived()
                release = held.release
                seen.add(held.id)

    def hold(self):
        self.holding, self.on_host = True, []
        self.qnn.hang("execute:end")

    def resume(self):
        self.holding = False
        self.qnn.resume()
        for event in self.on_host:
            event.set()


async def disturb(backend, stops, context, cuts, boundary, how, seed):
    graph, given, token = context.graph(), inputs(seed), aioqnn.CancelToken()
    out = {name: np.empty(SHAPE, np.float32) for name in list(graph.outputs)[: seed % 3]}
    options = {"timeout": {"timeout": 0.03}, "token": {"cancel": token}}.get(how, {})
    timed_out = backend.statistics().timed_out
    stops.hold()
    call = asyncio.ensure_future(graph.execute(given, out=out or None, **options))
    await stops.reach(cuts[: boundary + 1], call)
    started, closing = len(stops.qnn.executed()), None
    if how == "close":
        closing = asyncio.ensure_future(context.aclose())
        await asyncio.sleep(0)
    elif how == "timeout":
        await until(lambda: backend.statistics().timed_out > timed_out)
    else:
        {"cancel": call.cancel, "token": token.cancel, "restart": stops.qnn.restart}[how]()
        await asyncio.sleep(0)
    stops.resume()
    if ENDINGS[how] is None:
        check(await call, given, cuts)
        return
    with pytest.raises(ENDINGS[how]):
        await call
    if closing:
        await closing
    await until(lambda: not backend.statistics().running)
    assert how == "timeout" or len(stops.qnn.executed()) == started, "a later part ran"


@pytest.mark.parametrize("seed", range(4))
async def test_nothing_is_wrong_or_leaked(conformance, monkeypatch, seed):
    cuts, outputs = random_cuts(random.Random(seed))
    model = await split(cuts, "x z", " ".join(outputs))
    monkeypatch.setenv("AIOQNN_DISPATCH", "python" if seed % 4 in (1, 2) else "c")
    conformance.mode(MODES[seed % 4])
    stops = Stops(conformance, monkeypatch)
    async with aioqnn.Backend(conformance.path) as backend:
        await (await load(backend, model)).aclose()  # importing ONNX Runtime may start a thread
        async with resources_return(collect=True):
            try:
                for boundary in range(len(cuts)):
                    context = await load(backend, model)
                    for turn, how in enumerate(sorted(ENDINGS, key="close".__eq__), boundary):
                        check(await context.graph().execute(inputs(turn)), inputs(turn), cuts)
                        await disturb(backend, stops, context, cuts, boundary, how, turn)
                    assert "context" not in conformance.live()
            finally:
                stops.resume()
        engine = backend._engine
        await until(lambda: not engine.dispatcher._in_flight)
        assert not engine.dispatcher.calls and not engine.hosts
