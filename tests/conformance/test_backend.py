"""The conformance backend does what it says, and catches each breach that it counts."""

import ctypes
import mmap
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint32, c_uint64, c_void_p

import numpy as np
import pytest

from tests.support import needs

from . import RESTART, Conformance, Event, block_until
from .build import install
from .client import ABORT, TIMEOUT, Client, Request, address, configs


@pytest.fixture
def conformance(tmp_path):
    """Unlike the usual fixture, this one allows breaches."""
    controller = Conformance(install(tmp_path))
    controller.mode("async-signals")
    return controller


@pytest.fixture
def qnn(conformance):
    client = Client(conformance.path)
    yield client
    conformance.resume()
    block_until(lambda: not conformance.gauge("executions"))
    client.contextFree(client.context, None)
    client.backendFree(client.backend)


@pytest.fixture
def spawn(conformance, qnn):
    with ThreadPoolExecutor() as pool:
        yield pool.submit
        conformance.resume()


def held(conformance, point="execute", count=1):
    block_until(lambda: len(conformance.holding(point)) == count)
    return conformance.holding(point)


def status_of(request):
    block_until(lambda: request.statuses)
    [status] = request.statuses
    return status


def submit_held(conformance, qnn, **handles):
    conformance.hold("execute", 1)
    request = Request(qnn, 9)
    assert qnn.submit(request, **handles) == 0
    return request, held(conformance)[0]


def finish(request, call):
    call.release()
    return status_of(request)


def test_htp_computes_and_every_handle_is_counted(conformance, qnn):
    request = Request(qnn, 9)
    assert qnn.provider[0] & 0xFFFFFFFF == 6
    assert qnn.execute(request) == 0
    np.testing.assert_allclose(request.y, 3, rtol=1e-2)
    assert conformance.executed() == [9]
    assert conformance.live() == {"backend": 1, "context": 1}
    assert (qnn.contextFree(qnn.context, None), qnn.backendFree(qnn.backend)) == (0, 0)
    assert conformance.handles() == {"backend": (1, 1), "context": (1, 1)}
    assert (conformance.breaches(), conformance.gauge("most_calls")) == ([], 1)


def test_callbacks_come_out_of_order_or_early(conformance, qnn):
    first, call = submit_held(conformance, qnn)
    conformance.set(early=True)
    second = Request(qnn, 4)
    assert qnn.submit(second) == 0
    assert (first.statuses, second.statuses) == ([], [0])
    assert finish(first, call) == 0


def test_a_full_queue_blocks_and_a_failed_call_has_no_callback(conformance, qnn, spawn):
    conformance.set(depth=1)
    first, call = submit_held(conformance, qnn)
    conformance.fail("graphExecuteAsync", 1002)
    failed, second = Request(qnn, 1), Request(qnn, 4)
    assert qnn.submit(failed) == 1002
    blocked = spawn(qnn.submit, second)
    block_until(lambda: conformance.gauge("blocked"))
    assert (finish(first, call), blocked.result(), status_of(second)) == (0, 0, 0)
    assert failed.statuses == []


def test_a_trigger_is_idle_before_the_start_and_then_aborts(conformance, qnn, spawn):
    signal, request = qnn.signal(), Request(qnn, 9)
    conformance.hold("execute:start")
    conformance.hold("execute")
    running = spawn(qnn.execute, request, signal=signal)
    [call] = held(conformance, "execute:start")
    assert qnn.signalTrigger(signal) == 9001
    call.release()
    held(conformance)
    assert (qnn.signalTrigger(signal), running.result()) == (0, 6031)
    assert np.isnan(request.y).all()
    assert conformance.breaches() == []


def test_an_abort_can_hit_the_queue_and_miss_the_running_call(conformance, qnn, spawn):
    conformance.set(width=1)
    conformance.hang("execute")
    signal, running, queued = qnn.signal(), Request(qnn, 9), Request(qnn, 4)
    qnn.submit(running, signal=signal)
    [call] = held(conformance)
    qnn.submit(queued)
    trigger = spawn(qnn.signalTrigger, signal)
    assert status_of(queued) == 6031
    assert not trigger.done()
    assert (finish(running, call), trigger.result()) == (0, 0)


def test_a_timeout_signal_fires(conformance, qnn):
    conformance.hold("execute")
    assert qnn.execute(Request(qnn, 9), signal=qnn.signal(TIMEOUT, 1000)) == 6033


def test_a_late_trigger_hits_the_next_holder(conformance, qnn, spawn):
    signal = qnn.signal()
    first = submit_held(conformance, qnn, signal=signal)
    conformance.hold("signalTrigger")
    spawn(qnn.signalTrigger, signal)
    [trigger] = held(conformance, "signalTrigger")
    assert finish(*first) == 0
    second, _ = submit_held(conformance, qnn, signal=signal)
    assert finish(second, trigger) == 6031
    assert conformance.breaches() == ["signal-reused-under-trigger in execute"]


def test_a_restart_kills_contexts_and_spares_the_backend(conformance, qnn):
    request, _ = submit_held(conformance, qnn)
    conformance.restart()
    assert (status_of(request), qnn.execute(request)) == (RESTART, RESTART)
    assert qnn.contextFree(qnn.context, None) == 0
    qnn.context, qnn.graph = qnn.compose()
    assert qnn.execute(Request(qnn, 4)) == 0
    assert conformance.breaches() == []


def test_any_chosen_call_fails(conformance, qnn):
    conformance.fail("*", 1003, after=1)
    assert [qnn.propertyHasCapability(304) for _ in range(3)] == [0, 1003, 0]


def test_the_journal_has_config_bytes(conformance, qnn):
    qnn.contextSetConfig(qnn.context, configs((1, 200)))
    [entry] = conformance.journal("contextSetConfig")
    assert (entry.handle, entry.configs) == (qnn.context.value, [(1, struct.pack("Q", 200))])


def test_scripted_events_are_served(conformance, qnn):
    conformance.script_profile([Event("op", type=404, unit=1, value=7, timestamp=99)])
    ids, count, data = ctypes.POINTER(c_uint64)(), c_uint32(), (c_uint64 * 7)()
    qnn.profileGetEvents(qnn.make("profileCreate", qnn.backend, 2), byref(ids), byref(count))
    qnn.profileGetExtendedEventData(c_uint64(ids[0]), data)
    assert (count.value, data[3], data[5], ctypes.string_at(data[6])) == (1, 7, 99, b"op")


def register(conformance, qnn, context, request):
    """Make the request's output registered memory, and give a view of that and its handle."""
    if not hasattr(os, "memfd_create"):
        pytest.skip("needs Linux, for memfd_create")
    conformance.set(memory=True)
    with open(os.memfd_create("shared"), "r+b") as file:
        file.truncate(16)
        view = np.frombuffer(mmap.mmap(file.fileno(), 16), np.float32)
        shape = np.array([4], np.uint32)
        descriptor = struct.pack("IPPIIiP", 1, address(shape), 0, 0x232, 1, file.fileno(), 0)
        memory = qnn.make("memRegister", context, descriptor, 1)
    struct.pack_into("IP", request.output, 96, 1, memory.value)
    return view, memory


def test_registered_memory_is_written_and_dies_in_a_restart(conformance, qnn):
    request = Request(qnn, 9)
    view, memory = register(conformance, qnn, qnn.context, request)
    assert qnn.execute(request) == 0
    np.testing.assert_allclose(view, 3, rtol=1e-2)
    conformance.restart()
    assert "memory" not in conformance.live()
    assert qnn.memDeRegister(byref(memory), 1) == 8001


def test_breaches_of_handles(conformance, qnn):
    qnn.backendFree(qnn.backend)
    qnn.contextFree(qnn.backend, None)
    request, call = submit_held(conformance, qnn)
    qnn.contextFree(qnn.context, None)
    qnn.contextApplyBinarySection(qnn.context, qnn.graph, 1, bytes(32), None, None)
    assert finish(request, call) == 0
    qnn.contextFree(qnn.context, None)
    qnn.context, _ = qnn.compose()
    assert qnn.execute(request) == 6001
    assert conformance.breaches() == [
        "freed-before-children in backendFree",
        "unknown-handle in contextFree",
        "freed-in-use in contextFree",
        "section-under-execution in contextApplyBinarySection",
        "freed-handle in graphExecute",
    ]


def test_two_calls_on_one_context_are_a_breach(conformance, qnn, spawn):
    conformance.hold("execute", 1)
    spawn(qnn.execute, Request(qnn, 9))
    held(conformance)
    qnn.execute(Request(qnn, 4))
    assert conformance.breaches() == ["overlap in graphExecute"]
    assert conformance.gauge("most_calls") == 2


def test_breaches_of_sharing(conformance, qnn):
    signal, profile = qnn.signal(), qnn.make("profileCreate", qnn.backend, 1)
    request, call = submit_held(conformance, qnn, signal=signal, profile=profile)
    assert qnn.submit(request) == 6004
    assert qnn.submit(Request(qnn, 4), signal=signal) == 6030
    assert qnn.submit(Request(qnn, 4), profile=profile) == 6032
    qnn.profileGetEvents(profile, byref(c_void_p()), byref(c_uint32()))
    qnn.signalSetConfig(signal, configs((ABORT, 0)))
    qnn.signalFree(signal)
    assert finish(request, call) == 0
    assert conformance.breaches() == [
        "tensors-in-use in execute",
        "signal-in-use in execute",
        "profile-in-use in execute",
        "profile-in-use in profileGetEvents",
        "signal-in-use in signalSetConfig",
        "freed-in-use in signalFree",
    ]


def test_breaches_of_signals_and_capabilities(conformance, qnn):
    qnn.signalCreate(qnn.backend, configs((ABORT, 0), (TIMEOUT, 1)), byref(c_void_p()))
    qnn.signalTrigger(qnn.signal(TIMEOUT, 1))
    conformance.claim(304, 308, value=False)
    conformance.set(execute_async=2)
    assert qnn.execute(Request(qnn, 4), signal=qnn.signal()) == 1000
    assert qnn.submit(Request(qnn, 4)) == 0
    assert conformance.breaches() == [
        "signal-of-both-types in signalCreate",
        "trigger-of-timeout-signal in signalTrigger",
        "signal-not-offered in execute",
        "async-not-offered in graphExecuteAsync",
    ]


def test_breaches_of_tensors(conformance, qnn):
    request, call = submit_held(conformance, qnn)
    request.x[0] = 1
    finish(request, call)
    request, call = submit_held(conformance, qnn)
    struct.pack_into("I", request.input, 112, 15)
    finish(request, call)
    qnn.execute(request)
    other, request = qnn.make("contextCreate", qnn.backend, None, None), Request(qnn, 4)
    _, memory = register(conformance, qnn, other, request)
    qnn.execute(request)
    qnn.memDeRegister(byref(memory), 1)
    qnn.contextFree(other, None)
    assert conformance.breaches() == [
        "input-changed in execute",
        "tensors-changed in execute",
        "short-buffer in execute",
        "memory-of-another-context in execute",
    ]


@needs.linux("fork")
def test_a_call_in_a_forked_child_ends_it(qnn):
    child = os.fork()
    if not child:
        qnn.contextFree(qnn.context, None)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 70
