"""NPU parts that follow each other run inside the core."""

import asyncio
from contextlib import asynccontextmanager, suppress

import numpy as np
import pytest

import aioqnn
from aioqnn._dispatch.core import STARVATION_LIMIT
from tests.compose.test_memory import allocated  # noqa: F401
from tests.conformance import RESTART, block_until, until
from tests.contract.rig import settle
from tests.contract.test_interrupts import Interrupter, run_on
from tests.support import graphs, needs
from tests.support.split import SHAPE, load, npu, split

from .conftest import check

pytestmark = pytest.mark.usefixtures("dispatcher")

#: Each doubles its input, so the backend's journal shows 1, 2, 4, 8 for a call that is given 1.
CUTS = [
    npu("a = Add x x"),
    npu("b = Add a a", binary=1),
    npu("c = Add b b", binary=1),
    npu("y = Add c c"),
]


@pytest.fixture(scope="session")
def doubling():
    return asyncio.run(split(CUTS))


@pytest.fixture(params=["blocking", "async-signals"])
def qnn(request, conformance):
    conformance.mode(request.param)
    return conformance


@asynccontextmanager
async def opened(qnn, model, **options):
    async with aioqnn.Backend(qnn.path, **options) as backend:
        try:
            yield backend, (await load(backend, model)).graph()
        finally:
            qnn.resume()


async def works(graph, tag=1, **options):
    given = {"x": np.full(SHAPE, tag, np.float32)}
    check(await graph.execute(given, **options), given, CUTS)


def executed(qnn):
    return list(map(round, qnn.executed()))


async def started(awaitable):
    task = asyncio.ensure_future(awaitable)
    await settle()
    return task


async def test_a_chain_needs_no_turn_of_the_loop(qnn, doubling):
    async with opened(qnn, doubling) as (_, graph):
        qnn.hold(count=1)
        call = await started(works(graph))
        (await qnn.held())[0].release()
        block_until(lambda: len(executed(qnn)) == 4)
        await call
        assert executed(qnn) == [1, 2, 4, 8]


@pytest.mark.parametrize("lanes", [1, 2])
async def test_only_a_higher_call_starts_between_its_parts(qnn, doubling, lanes):
    async with opened(qnn, doubling, lanes=lanes) as (backend, graph):
        other = await graphs.add(await backend.create_context())
        qnn.hold(count=1)
        calls = [await started(works(graph))]
        [first] = await qnn.held()
        for tag, priority in ((100, "low"), (200, "high")):
            calls.append(await started(other.execute([tag] * 4, priority=priority)))
        await until(lambda: lanes == 1 or calls[2].done())
        first.release()
        await asyncio.gather(*calls)
        assert executed(qnn) == [1, 200, 2, 4, 8, 100]


async def test_chains_that_overlap_starve_no_lower_call(qnn, doubling):
    async with opened(qnn, doubling) as (backend, graph):
        twin = (await load(backend, doubling)).graph()
        other = await graphs.add(await backend.create_context())
        qnn.hold()
        calls = [await started(works(each)) for each in [graph, twin] * (STARVATION_LIMIT + 4)]
        calls.append(await started(other.execute([100] * 4, priority="low")))
        qnn.resume()
        await asyncio.gather(*calls)
        before = executed(qnn)[: executed(qnn).index(100)]
        assert STARVATION_LIMIT <= before.count(8) <= STARVATION_LIMIT + 4


async def test_a_cancel_stops_it_at_the_next_boundary(qnn, doubling):
    async with opened(qnn, doubling) as (backend, graph):
        qnn.hang("execute:end", 1)
        token = aioqnn.CancelToken()
        call = await started(works(graph, cancel=token))
        [first] = await qnn.held("execute:end")
        token.cancel()
        with pytest.raises(aioqnn.AbortedError):
            await call
        first.release()
        await until(lambda: not backend.statistics().running)
        await works(graph, 3, priority="low")
        assert executed(qnn) == [1, 3, 6, 12, 24]


async def test_it_goes_on_from_the_part_that_a_restart_hit(qnn, doubling):
    async with opened(qnn, doubling) as (_, graph):
        qnn.fail("execute", RESTART, after=2)
        await works(graph)
        assert executed(qnn) == [1, 2, 4, 4, 8]


async def test_a_part_that_fails_ends_it(qnn, doubling):
    async with opened(qnn, doubling) as (_, graph):
        qnn.fail("execute", 6001, after=1)
        with pytest.raises(aioqnn.QnnError, match="split"):
            await works(graph)
        await works(graph, 3, priority="low")
        assert executed(qnn) == [1, 2, 3, 6, 12, 24]


@needs.linux("shared memory")
async def test_shared_memory_is_registered_for_the_parts_that_use_it(qnn, doubling, allocated):  # noqa: F811
    async with opened(qnn, doubling) as (backend, graph):
        x, y = [await backend.shared_array(SHAPE, np.float32) for _ in "xy"]
        x[:] = 1
        await graph.execute(x, out=y)
        np.testing.assert_allclose(y, 16, atol=0.01)
        assert qnn.live()["memory"] == 2


@pytest.mark.parametrize("method", ["submit", "deliver", "cancel"])
def test_an_interrupt_at_each_line_harms_no_other_call(conformance, doubling, method):
    interrupter = Interrupter(method)

    async def call(graph, tag):
        token = aioqnn.CancelToken()
        with suppress(KeyboardInterrupt, aioqnn.AbortedError):
            running = await started(guarded(works(graph, tag, cancel=token, profile="basic")))
            with suppress(KeyboardInterrupt):
                if method == "cancel":
                    token.cancel()
            conformance.resume()
            await running

    async def guarded(awaitable):
        with suppress(KeyboardInterrupt):
            await awaitable

    async def main():
        async with opened(conformance, doubling) as (backend, graph):
            while not interrupter.is_spent:
                conformance.hold()
                with interrupter.once():
                    await asyncio.gather(call(graph, 1), call(graph, 2))
                await works(graph, priority="low", timeout=30)
                await until(lambda: not backend._engine.dispatcher._in_flight)

    run_on("asyncio", main)
    assert interrupter.raised >= 2
