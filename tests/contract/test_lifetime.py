"""Loops that end, references that go, and more than one loop."""

import asyncio
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import aioqnn
from tests.conformance import block_until, until
from tests.support import graphs

from .marks import every_loop, modes
from .resources import resources_return
from .rig import Model, check, inputs, settle

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(autouse=True)
def _quick_collections():
    """Keep what earlier tests left out of the collector's way."""
    gc.freeze()
    yield
    gc.unfreeze()


async def opened(rig, **options):
    """A backend that nobody is going to close, and a model on it."""
    backend = await aioqnn.Backend(rig.qnn.path, **options).__aenter__()
    return backend, Model(await backend.load(rig.sources[0].binary), rig.sources[0])


def collected(rig):
    """Whether all is freed, once the collector has run."""
    gc.collect()
    return not rig.qnn.live()


def litter():
    """Take and overwrite any small array's memory that has been freed."""
    return [np.full((8, 8), 7, np.float32) for _ in range(64)]


async def leave_calls_behind(rig):
    backend, model = await opened(rig, lanes=1)
    rig.qnn.hang()
    tasks = [asyncio.create_task(model.graph.execute(inputs(tag))) for tag in (1, 2)]
    await rig.qnn.held()
    return backend, tasks


@pytest.mark.parametrize("ending", ["asyncio.run", "loop.close"])
def test_the_loop_ends_with_a_call_held(rig, ending):
    backend = None
    if ending == "asyncio.run":  # which cancels the tasks first
        asyncio.run(leave_calls_behind(rig))
    else:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)  # asyncio reports the tasks as pending
        backend = loop.run_until_complete(leave_calls_behind(rig))[0]
        loop.close()
    gc.collect()
    arrays = litter()
    assert rig.qnn.journal("contextFree") == []
    rig.qnn.resume()
    if backend:  # its tasks can never end, and they hold it
        asyncio.run(backend.aclose())
    block_until(lambda: collected(rig))
    assert rig.statuses(1) == [0]
    assert all((array == 7).all() for array in arrays)


async def test_every_reference_is_dropped_and_the_collector_runs_mid_call(rig):
    async with resources_return():
        backend, model = await opened(rig)
        rig.qnn.hang()
        task = asyncio.create_task(model.graph.execute(inputs(1)))
        await rig.qnn.held()
        task.cancel()
        await asyncio.wait([task])
        del backend, model, task
        gc.collect()  # which would never return if it waited for the call
        await settle()
        arrays = litter()
        assert rig.qnn.journal("contextFree") == []
        rig.qnn.resume()
        await until(lambda: collected(rig))
        assert all((array == 7).all() for array in arrays)


async def test_a_graph_holds_its_context_and_backend(rig):
    backend, model = await opened(rig)
    graph, w = model.graph, model.w
    del backend, model
    gc.collect()
    await settle()
    check(1, await graph.execute(inputs(1)), w)
    del graph
    await until(lambda: collected(rig))


@modes("blocking")
@pytest.mark.parametrize("composed", [False, True])
async def test_a_dropped_model_leaves_the_device_without_the_collector(rig, composed):
    async with rig.open(models=0) as backend:
        before = rig.qnn.live()
        gc.disable()
        try:
            if composed:
                graph = await graphs.matmul(await backend.create_context(), "m", rig.sources[0].w)
            else:
                graph = (await backend.load(rig.sources[0].binary)).graph()
            check(1, await graph.execute(inputs(1)), rig.sources[0].w)
            assert rig.qnn.live() != before
            del graph
            await until(lambda: rig.qnn.live() == before, "the context to be freed")
        finally:
            gc.enable()


@modes("blocking")
@every_loop
@pytest.mark.parametrize("ending", ["read", "left early", "error read", "error left"])
async def test_a_dropped_model_that_has_streamed_leaves_too(rig, ending):
    async def stream(graph):
        items = [inputs(1), {} if "error" in ending else inputs(2), *map(inputs, range(3, 9))]
        with suppress(aioqnn.InputError):
            async with graph.stream(items) as results:
                async for _ in results:
                    if "left" in ending:
                        break
        return results

    async with rig.open(models=0):
        before = rig.qnn.live()
        gc.disable()
        try:
            _kept = await stream((await rig.load()).graph)
            await until(lambda: rig.qnn.live() == before, "the context to be freed")
        finally:
            gc.enable()


@every_loop
async def test_a_borrowed_input_lives_until_the_backend_lets_go_and_no_longer(rig):
    async def cancel_when_held():
        await rig.qnn.held()
        token.cancel()

    token, x = aioqnn.CancelToken(), inputs(1)
    reference = weakref.ref(x)
    async with rig.open():
        rig.qnn.hang()
        rig.tasks.start_soon(cancel_when_held)
        try:
            await rig.model.graph.execute(x, cancel=token)
        except aioqnn.AbortedError:
            del x
        assert reference() is not None
        rig.qnn.resume()
        await rig.idle()
        await until(lambda: reference() is None)


async def session(rig, tags):
    async with aioqnn.Backend(rig.qnn.path) as backend:
        model = Model(await backend.load(rig.sources[tags[0]].binary), rig.sources[tags[0]])
        await asyncio.gather(*(model.works(tag) for tag in tags))
    return backend, model


def test_two_runs_in_a_row(rig):
    _, stale = asyncio.run(session(rig, [0, 2]))
    asyncio.run(session(rig, [1, 3]))
    with pytest.raises(aioqnn.ClosedError):
        asyncio.run(stale.works())


def test_two_loops_in_two_threads_and_one_closes_under_the_other(rig):
    rig.qnn.hold()
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(asyncio.run, session(rig, [tag])) for tag in (0, 1)]
        block_until(lambda: len(rig.qnn.holding()) == 2)
        for call in rig.qnn.holding():
            call.release()
            runs[int(call.tag)].result()


@modes("blocking")
async def test_another_loop_is_refused_and_does_no_harm(rig):
    async with rig.open():
        for use in (rig.model.works, rig.load):
            with pytest.raises(aioqnn.ClosedError, match="loop"):
                await asyncio.to_thread(asyncio.run, use())
        await rig.model.works()


@modes("blocking", "async-signals")
def test_a_backend_whose_loop_has_ended_can_be_closed_from_the_next(rig):
    backend, model = asyncio.run(opened(rig))
    with pytest.raises(aioqnn.ClosedError, match="loop"):
        asyncio.run(model.works())
    asyncio.run(backend.aclose())
    assert rig.qnn.live() == {}


@modes("blocking")
def test_a_loop_that_ends_before_it_hears_of_a_close_leaves_no_socket_to_warn(rig):
    loop = asyncio.new_event_loop()
    backend = loop.run_until_complete(aioqnn.Backend(rig.qnn.path).__aenter__())
    asyncio.run(backend.aclose())
    loop.close()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del backend, loop
        gc.collect()
    assert (caught, rig.qnn.live()) == ([], {})
