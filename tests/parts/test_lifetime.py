"""The parts of a model are loaded, stopped and freed as a whole."""

import asyncio
import gc
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import aioqnn
from aioqnn.options import HtpOptions, SpillFillGroup
from tests.conformance import until
from tests.support import graphs, needs
from tests.support.split import host_part, load, port, split

from .conftest import check, inputs

LOAD = "contextCreateFromBinary"


async def endless():
    """A host part that counts for as long as its input says."""
    value = helper.make_tensor_value_info
    kinds = TensorProto.INT64, TensorProto.BOOL, TensorProto.INT64
    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Add", ["i", "v"], ["w"])],
        "body",
        [value(name, kind, []) for name, kind in zip(("i", "go", "v"), kinds, strict=True)],
        [value("on", TensorProto.BOOL, []), value("w", TensorProto.INT64, [])],
    )
    loop = helper.make_node("Loop", ["n", "", "n"], ["y"], "count", body=body)
    n, y = (port(name, (), np.int64) for name in "ny")
    model = await split([], "", "")
    return model._replace(inputs=(n,), outputs=(y,), parts=(host_part([loop], [n], "y"),))


@pytest.mark.parametrize("how", ["cancel", "context", "backend"])
async def test_a_host_part_holds_no_lane_and_can_be_stopped(how):
    async with aioqnn.Backend(lanes=1) as backend:
        context = await load(backend, await endless())
        assert (await context.graph().execute(4))["y"] == 10
        [session] = backend._engine.hosts
        call = asyncio.ensure_future(context.graph().execute(2**62))
        await until(lambda: session.is_running)
        other = await graphs.add(await backend.create_context())
        await other.execute([1, 2, 3, 4], priority="low")
        if how == "cancel":
            call.cancel()
        else:
            await (context if how == "context" else backend).aclose()
            assert session.session is None
        with pytest.raises(asyncio.CancelledError if how == "cancel" else aioqnn.ClosedError):
            await call
        await until(lambda: not session.is_running)


async def test_dropping_it_frees_every_part(conformance, mixed):
    async with aioqnn.Backend(conformance.path) as backend:
        context = await load(backend, mixed)
        assert conformance.live()["context"] == 2
        del context
        gc.collect()
        await until(lambda: "context" not in conformance.live() and not backend._engine.hosts)


async def test_a_failed_load_frees_what_it_had_loaded(conformance, mixed):
    async with aioqnn.Backend(conformance.path) as backend:
        conformance.fail(LOAD, 5002, after=1)
        with pytest.raises(aioqnn.QnnError):
            await load(backend, mixed)
        assert conformance.handles()["context"] == (1, 1) and not backend._engine.hosts


@pytest.mark.parametrize("loaded", [0, 1])
async def test_a_cancelled_load_frees_what_it_had_loaded(conformance, mixed, loaded):
    async with aioqnn.Backend(conformance.path) as backend:
        conformance.hang(LOAD)
        token = aioqnn.CancelToken()
        loading = asyncio.ensure_future(load(backend, mixed, cancel=token))
        [held] = await conformance.held(LOAD)
        if loaded:
            held.release()
            await until(lambda: conformance.holding(LOAD) not in ([], [held]))
        token.cancel()
        with pytest.raises(aioqnn.AbortedError):
            await loading
        conformance.resume()
        await until(lambda: conformance.handles().get("context") == (loaded + 1,) * 2)
        await until(lambda: not backend._engine.hosts)


def groups(backend):
    return [context.settings.spill_fill for context in backend._engine.table.live]


async def test_its_binaries_share_a_spill_fill_buffer(conformance, mixed):
    model = mixed._replace(spill_fill=4096)
    async with aioqnn.Backend(conformance.path) as backend:
        context = await load(backend, model)
        first, second = groups(backend)
        assert first == second and first.size == 4096
        conformance.restart()
        check(await context.graph().execute(inputs()), inputs())
        await context.aclose()
        theirs = SpillFillGroup("mine", 8192)
        async with await load(backend, model, options=HtpOptions(spill_fill=theirs)):
            assert groups(backend) == [theirs] * 2


async def test_it_does_without_a_group_that_the_backend_refuses(htp, mixed):
    graph = (await load(htp, mixed._replace(spill_fill=4096))).graph()
    assert groups(htp) == [None, None]
    check(await graph.execute(inputs()), inputs())


PROGRAM = """
import asyncio, gc, os, sys, warnings
import aioqnn
from tests.parts.test_lifetime import endless, load, until

async def main():
    global backend, graph
    backend = await aioqnn.Backend().__aenter__()
    graph = (await load(backend, await endless())).graph()
    warnings.simplefilter("ignore", DeprecationWarning)
    if not (child := os.fork()):
        try:
            await graph.execute(4)
        except aioqnn.ClosedError:
            del backend, graph
            gc.collect()
            os._exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), (await graph.execute(4))["y"])
    call = asyncio.ensure_future(graph.execute(2**62))
    await until(lambda: any(host.is_running for host in backend._engine.hosts), "the host")

asyncio.new_event_loop().run_until_complete(main())
sys.exit(3)
"""


@needs.linux("fork")
def test_a_fork_and_an_exit_in_the_middle_of_a_host_part():
    command = [sys.executable, "-c", PROGRAM]
    ran = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout.splitlines()[-1:]) == (3, ["7 10"]), ran.stderr
