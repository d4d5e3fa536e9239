"""Shared arrays. No x86 library registers memory, so that part runs on the conformance backend."""

import asyncio
import ctypes
import gc
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn import ExecutionError, InputError
from tests.conformance.controller import until
from tests.support import graphs, models, needs

F32 = np.float32
CLOSE = {"atol": 1e-2}


@pytest.fixture
def allocated(conformance):
    """Puts a FastRPC library beside the backend, and gives the count of its live blocks."""
    conformance.set(memory=True)
    library = Path(conformance.path).with_name("libcdsprpc.so")
    source = Path(__file__).with_name("fastrpc.c")
    compiler = needs.program("cc", "install a C compiler")
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.c_int.in_dll(ctypes.CDLL(library), "live")


@pytest.fixture
async def npu(conformance, allocated):
    async with aioqnn.Backend(conformance.path) as backend:
        yield backend


@pytest.fixture
def descriptor():
    if not hasattr(os, "memfd_create"):
        pytest.skip("needs Linux, for memfd_create")
    with os.fdopen(os.memfd_create("camera"), "r+b", buffering=0) as file:
        file.write(np.arange(16, dtype=F32).tobytes())
        yield file


async def adder(backend):
    return await backend.load(await graphs.binary(backend, graphs.add))


async def collected(condition):
    await until(lambda: (gc.collect(), condition())[1])


async def test_a_first_use_that_waits_for_a_load_holds_up_no_other_call(conformance, npu):
    binary = await graphs.binary(npu, graphs.add)
    graph = (await npu.load(binary)).graph()
    [info] = graph.inputs.values()
    shared = await npu.shared_array(info.shape, F32)
    conformance.hang("contextCreateFromBinary")
    load = asyncio.create_task(npu.load(binary))
    await conformance.held("contextCreateFromBinary")
    try:
        with pytest.raises(aioqnn.TimedOutError):
            await graph.execute(shared, timeout=0.1)
        assert await graph.execute(np.ones(info.shape, F32), timeout=30)
    finally:
        conformance.resume()
        await load


async def test_large_shared_arrays_are_bound_without_a_worker(npu, tmp_path, monkeypatch):
    model = models.matmul(tmp_path / "m.onnx", 64, rows=4096)
    graph = (await npu.load(model, verify=False)).graph()
    x, y = [await npu.shared_array((4096, 64), F32) for _ in range(2)]
    x[:] = np.tile(np.eye(64), (64, 1))
    monkeypatch.delattr("aioqnn._execute.off_loop.off_loop")
    assert (await graph.execute(x, out=y))["y"] is y
    np.testing.assert_allclose(y[-64:], model.weights["w"], **CLOSE)


def registrations(conformance):
    """Leaves out the probes, which register bytes."""
    return [
        one for one in conformance.journal("memRegister") if one.arguments["data_type"] != 0x108
    ]


async def test_ordinary_memory_stands_in_and_says_so(backend, descriptor):
    graph = (await adder(backend)).graph()
    x = await backend.shared_array(4, F32, fd=descriptor.fileno(), offset=16)
    y = await backend.shared_array((4,), F32)
    assert (x.shared, y.shared, backend.capabilities.shared_memory) == (False, False, False)
    assert isinstance(y, np.ndarray) and not y.any()
    assert (await graph.execute(x, out=y))["y"] is y
    np.testing.assert_allclose(y, [5, 6, 7, 8], **CLOSE)


async def test_one_models_output_feeds_the_next_with_no_copy(conformance, npu):
    first, second = (await adder(npu)).graph(), (await adder(npu)).graph()
    between = await npu.shared_array(4, F32)
    assert between.shared and npu.capabilities.shared_memory and not between.any()
    for start in (0, 10):
        await first.execute(np.full(4, start, F32), out=between)
        np.testing.assert_allclose((await second.execute(between))["y"], start + 2, **CLOSE)

    written, read = registrations(conformance)  # once for each context
    assert written.handle != read.handle
    for entry in (written, read):
        assert entry.arguments.pop("fd") > 2
        expected = {"type": 2, "offset": 0, "total_size": 16, "data_type": 0x232}
        assert entry.arguments == {**expected, "dimensions": (4).to_bytes(4, "little")}
    calls = [entry.arguments for entry in conformance.journal("execute")]
    assert [call.get("output_memory") for call in calls] == [written.created, None] * 2
    assert [call.get("input_memory") for call in calls] == [None, read.created] * 2


async def test_a_plain_view_of_shared_memory_is_shared_too(conformance, npu):
    graph, x = (await adder(npu)).graph(), np.asarray(await npu.shared_array(4, F32))
    np.testing.assert_allclose((await graph.execute(x))["y"], 1, **CLOSE)
    [entry], [call] = registrations(conformance), conformance.journal("execute")
    assert call.arguments["input_memory"] == entry.created


async def test_a_descriptor_that_the_user_brings(conformance, npu, descriptor):
    graph = (await adder(npu)).graph()
    rows = await npu.shared_array((3, 4), F32, fd=descriptor.fileno(), offset=16)
    await graph.execute(rows[0], out=rows[2])
    places = [
        (one.arguments["offset"], one.arguments["total_size"]) for one in registrations(conformance)
    ]
    assert places == [(16, 64), (48, 64)]
    written = np.frombuffer(os.pread(descriptor.fileno(), 16, 48), F32)
    np.testing.assert_allclose(written, [5, 6, 7, 8], **CLOSE)

    descriptor.close()
    np.testing.assert_allclose((await graph.execute(rows[1]))["y"], [9, 10, 11, 12], **CLOSE)


async def test_what_is_made_from_a_shared_array(conformance, npu):
    graph, array = (await adder(npu)).graph(), await npu.shared_array((2, 4), F32)
    array += np.arange(8).reshape(2, 4).astype(F32)
    assert array.shared and array[1].shared and array.T.shared and not array.copy().shared
    assert (type(array * 2), type(array.sum())) == (np.ndarray, F32)
    for other in (array[0].copy(), array.reshape(-1)[::2], array[0].astype(np.float64)):
        np.testing.assert_allclose((await graph.execute(other))["y"], other + 1, **CLOSE)
    assert registrations(conformance) == []


async def test_it_is_freed_after_the_last_view_and_the_last_call(conformance, npu, allocated):
    graph, array = (await adder(npu)).graph(), await npu.shared_array((2, 4), F32)
    view = np.asarray(array)[1]
    conformance.hold()
    task = asyncio.create_task(graph.execute(array[0]))
    [running] = await conformance.held()
    task.cancel()
    await asyncio.wait([task])
    del task, array
    gc.collect()
    view[:] = 1
    del view
    gc.collect()
    spare = await npu.shared_array(4, F32)
    del spare  # a wrong free would be under way before this one
    await collected(lambda: allocated.value < 2)
    assert (allocated.value, conformance.live()["memory"]) == (1, 1)
    running.release()
    await collected(lambda: allocated.value == 0)
    assert "memory" not in conformance.live()


async def test_it_outlives_its_context_and_backend(conformance, npu, allocated):
    context, array = await adder(npu), await npu.shared_array(4, F32)
    await context.graph().execute([1, 2, 3, 4], out=array)
    await context.aclose()
    assert [one.function for one in conformance.journal()[-2:]] == ["memDeRegister", "contextFree"]
    await npu.aclose()
    async with aioqnn.Backend() as other:
        outputs = await (await adder(other)).graph().execute(array)
    np.testing.assert_allclose(outputs["y"], [3, 4, 5, 6], **CLOSE)
    del array
    await collected(lambda: allocated.value == 0)


async def test_it_is_registered_again_after_a_restart(conformance, npu):
    graph, array = (await adder(npu)).graph(), await npu.shared_array(4, F32)
    await graph.execute([0, 0, 0, 0], out=array)
    conformance.restart()
    await graph.execute([5, 5, 5, 5], out=array)
    np.testing.assert_allclose(array, 6, **CLOSE)
    assert len(registrations(conformance)) == 2


async def test_memory_registered_before_a_restart_is_noticed_is_deregistered(conformance, npu):
    old = (await adder(npu)).graph()
    conformance.restart()
    new, array = (await adder(npu)).graph(), await npu.shared_array(4, F32)
    await new.execute([0, 0, 0, 0], out=array)  # alive, though older than our recovery
    await old.execute([0, 0, 0, 0])
    assert npu.statistics().restarts == 1
    assert conformance.breaches() == []


async def test_refusals_to_register(conformance, npu):
    graph, array = (await adder(npu)).graph(), await npu.shared_array(4, F32)
    conformance.fail("memRegister", 8003)
    with pytest.raises(ExecutionError, match="cannot map the memory"):
        await graph.execute(array)
    conformance.fail("memRegister", 8002)  # it has that memory under another shape
    np.testing.assert_allclose((await graph.execute(array))["y"], 1, **CLOSE)


async def test_a_claim_of_shared_memory_is_tried(conformance, allocated):
    conformance.set(memory=False)
    conformance.claim(502, 1101, 1102, 1103)
    async with aioqnn.Backend(conformance.path) as backend:
        array = await backend.shared_array(4, F32)
        assert (array.shared, backend.capabilities.shared_memory, allocated.value) == (
            False,
            False,
            0,
        )


async def test_bad_requests(htp, descriptor):
    fd, before = descriptor.fileno(), len(os.listdir("/proc/self/fd"))
    for message, (shape, dtype, more) in {
        "no tensor is object": (4, object, {}),
        r"shape \(0, 4\)": ((0, 4), F32, {}),
        "takes a shape": ((None, 4), F32, {}),
        "a place in fd=": (4, F32, {"offset": 4}),
        "multiple of 4 bytes": (4, F32, {"fd": fd, "offset": 2}),
        "cannot be mapped for 68 bytes": (16, F32, {"fd": fd, "offset": 4}),
        "descriptor -1 cannot be mapped": (4, F32, {"fd": -1}),
    }.items():
        with pytest.raises(InputError, match=message):
            await htp.shared_array(shape, dtype, **more)
    await htp.shared_array(4, F32, fd=fd)
    await collected(lambda: len(os.listdir("/proc/self/fd")) <= before)


@pytest.mark.parametrize("dma_buf, kind", [(True, 3), (False, 1)])
async def test_other_backends_take_the_plain_forms(conformance, htp, descriptor, dma_buf, kind):
    conformance.set(memory=True)
    conformance.claim(1104, value=dma_buf)
    binary = await graphs.binary(htp, graphs.add)
    async with aioqnn.Backend(conformance.path) as backend:
        graph = (await backend.load(binary)).graph()
        backend._engine.driver.library.name = "gpu"
        rows = await backend.shared_array((4, 4), F32, fd=descriptor.fileno())
        await graph.execute(rows[0], out=rows[1])  # these forms have no offset for the second
        np.testing.assert_allclose(rows[1], [1, 2, 3, 4], **CLOSE)
    assert [entry.arguments["type"] for entry in registrations(conformance)] == [kind]
