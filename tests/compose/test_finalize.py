"""Finalizing when it is stopped, refused or overtaken, and on other event loops."""

import asyncio
import gc
import weakref

import anyio
import numpy as np
import pytest

import aioqnn
from aioqnn import AbortedError, ClosedError, DeviceLostError, GraphError, TimedOutError
from tests.conformance.controller import until
from tests.product.processes import python
from tests.support import graphs


def builder_in(context):
    builder = context.builder("g")
    builder.node("Relu", builder.input("x", 2, np.float32), builder.output("y", 2, np.float32))
    return builder


async def assert_sound(context, graph):
    np.testing.assert_allclose((await graph.execute([-1, 2]))["y"], [0, 2], atol=1e-3)
    assert list((await aioqnn.inspect(await context.to_bytes())).graphs) == ["g"]


async def test_qnn_is_called_only_at_finalize_and_validates_first(conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        builder = builder_in(await backend.create_context())
        before = len(conformance.journal())
        assert conformance.journal()[-1].function == "contextCreate"
        await builder.finalize()
        calls = [entry.function for entry in conformance.journal()[before:]]
    assert [call for call in calls if call != "propertyHasCapability"] == [
        "backendValidateOpConfig",
        "graphCreate",
        "tensorCreateGraphTensor",
        "tensorCreateGraphTensor",
        "graphAddNode",
        "graphFinalize",
    ]


async def test_given_up_while_validating_it_leaves_no_trace(conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        context = await backend.create_context()
        conformance.hold("backendValidateOpConfig", 1)
        task = asyncio.create_task(builder_in(context).finalize())
        [held] = await conformance.held("backendValidateOpConfig")
        task.cancel()
        await asyncio.wait([task])
        held.release()
        await assert_sound(context, await builder_in(context).finalize())
        assert len(conformance.journal("graphCreate")) == 1


@pytest.mark.parametrize("mode", ["blocking", "blocking-signals"])
async def test_given_up_while_compiling_it_can_be_awaited_again(conformance, mode):
    conformance.mode(mode)
    async with aioqnn.Backend(conformance.path) as backend:
        context, token = await backend.create_context(), aioqnn.CancelToken()
        builder = builder_in(context)
        conformance.hold("graphFinalize", 1)
        task = asyncio.create_task(builder.finalize(cancel=token))
        await conformance.held("graphFinalize")
        with pytest.raises(GraphError, match="being finalized"):
            await builder.finalize()
        token.cancel()
        with pytest.raises(AbortedError):
            await task
        with pytest.raises(GraphError, match="being finalized"):
            builder.tensor("late", 1, np.float32)
        with pytest.raises(GraphError, match=r'"g", whose finalize\(\) was cancelled'):
            await context.to_bytes()
        with pytest.raises(GraphError, match=r"finalize\(\) again"):
            context.builder("g")
        if mode == "blocking-signals":
            await until(lambda: not conformance.holding("graphFinalize"))
        conformance.resume()
        await assert_sound(context, await builder.finalize())
        assert len(conformance.journal("graphCreate")) == 1


async def test_a_timeout(conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        conformance.hang("backendValidateOpConfig")
        with pytest.raises(TimedOutError, match="finalize of context"):
            await builder_in(await backend.create_context()).finalize(timeout=0.02)
        conformance.resume()


@pytest.mark.parametrize("point", ["tensorCreateGraphTensor", "graphAddNode", "graphFinalize"])
async def test_a_late_refusal_is_final_and_says_what_it_costs(conformance, point):
    async with aioqnn.Backend(conformance.path) as backend:
        builder = builder_in(await backend.create_context())
        conformance.fail(point, 6000)
        for _ in range(2):
            with pytest.raises(GraphError, match="can no longer be saved"):
                await builder.finalize()
        assert len(conformance.journal("graphCreate")) == 1


def test_an_op_that_cannot_be_placed_is_named():
    script = """
import asyncio, aioqnn
async def main():
    async with aioqnn.Backend(soc="SM8350") as backend:  # it has no float Gather
        b = (await backend.create_context()).builder("g")
        inputs = [b.input("table", (4, 6), "f"), b.input("ids", 2, "i")]
        b.node("Gather", inputs, b.output("y", (2, 6), "f"), name="look:up", params={"axis": 0})
        await b.finalize()
asyncio.run(main())
"""
    assert 'The log names node "look:up" (Gather)' in python("-c", script).stderr


async def test_a_restart_loses_a_composed_context_and_not_the_backend(conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        conformance.fail("graphAddNode", 1007)
        with pytest.raises(DeviceLostError, match="compose it again"):
            await builder_in(await backend.create_context()).finalize()
        context = await backend.create_context()
        await assert_sound(context, await builder_in(context).finalize())


async def test_use_after_close(htp):
    async with await htp.create_context(name="gone") as context:
        builder = builder_in(context)
    for use in (lambda: context.builder("h"), lambda: builder.tensor("t", 1, np.float32)):
        with pytest.raises(ClosedError, match="gone is closed"):
            use()
    for later in (builder.finalize, context.to_bytes):
        with pytest.raises(ClosedError, match="gone is closed"):
            await later()


async def test_finalizing_lets_go_of_the_constants_and_is_profiled():
    async with aioqnn.Backend(profile="basic") as backend:
        context = await backend.create_context()
        builder = context.builder("g")
        inputs = [builder.input("x", (8, 8), "f"), builder.constant("w", graphs.WEIGHTS)]
        builder.node("MatMul", inputs, builder.output("y", (8, 8), "f"))
        copy = weakref.ref(builder._spec.tensors["w"].data)
        await builder.finalize()
        assert context.profile.events
        await until(lambda: (gc.collect(), copy() is None)[1])


@pytest.mark.parametrize("loop, options", [("trio", {}), ("asyncio", {"use_uvloop": True})])
def test_other_loops(loop, options):
    async def main():
        async with aioqnn.Backend() as backend, backend.device.performance("burst"):
            context = await backend.create_context()
            graph = await builder_in(context).finalize()
            await assert_sound(context, graph)
            y = await backend.shared_array(2, np.float32)
            await graph.execute([3, -3], out=y)
            np.testing.assert_allclose(y, [3, 0], atol=1e-3)

    anyio.run(main, backend=loop, backend_options=options)
