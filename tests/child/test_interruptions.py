"""What goes wrong with the machine is never held against a model, and never reaches the cache.

The emulator cannot be full or restart, so the conformance backend stands in for an NPU that does.
"""

import ctypes
import os
import pkgutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn import DeviceFullError, DeviceLostError, ModelError
from aioqnn._cache import folder as cache
from aioqnn._compiler.accuracy import device
from aioqnn._compiler.graph.cpu import CpuError, CpuModel
from aioqnn._compiler.partition import trials
from aioqnn._subprocess import run as child
from aioqnn._subprocess.interruptions import Interruption, StoppedError, interrupt_if_logged
from aioqnn._subprocess.journal import Failure, Journal
from tests.compiler.rewritten import model as from_text
from tests.support import models, needs

pytestmark = needs.linux("signals and memory limits")

LOAD = "contextCreateFromBinary"
ENDLESS = """(float[2] x) => (float[2] y) {
    always = Constant<value = bool {1}>()
    y = Loop("", always, x) <body = body (int64 i, bool go, float[2] a) => (bool on, float[2] b) {
        on = Identity(go)
        b = Neg(a)
    }>
}"""


def one_step(journal, mishap, times):
    """In a child: a step that meets the mishap the first `times` that it is tried."""

    def work(_):
        with (journal.folder / "tries").open("a") as tries:
            tries.write("x")
        if len((journal.folder / "tries").read_text()) <= times:
            mishap()
        return "done"

    return journal.step("only", work)


class Signal(int):
    def __call__(self):
        os.kill(os.getpid(), self)


def cap_memory(room=200 << 20):
    import resource

    import psutil

    limit = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def too_large_for_numpy():
    cap_memory()
    np.ones(1 << 30, np.uint8)


def too_large_for_onnx_runtime():
    text = "(int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }"
    cpu = CpuModel(from_text(text))
    cap_memory()
    with suppress(CpuError):  # as the check does with a sample that the model does not take
        cpu.run({"n": np.array([1 << 30])})


def uncaught_bad_alloc():
    os.write(2, b"terminate called after throwing an instance of 'std::bad_alloc'\n")
    os.abort()


def crash_under_a_cap(journal):
    cap_memory()
    return journal.step("only", lambda _: os.abort())


def journaled(*arguments):
    with child.scratch_folder() as scratch:
        return Journal(scratch).run("test", *arguments)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_a_signal_from_outside_is_no_crash(name):
    with pytest.raises(StoppedError, match="Nothing was held against the model"):
        journaled(one_step, Signal(getattr(signal, name)), 1)


@pytest.mark.parametrize(
    "work",
    [
        (one_step, too_large_for_numpy, 9),
        (one_step, too_large_for_onnx_runtime, 9),
        (one_step, uncaught_bad_alloc, 9),
        (crash_under_a_cap,),
    ],
)
def test_a_lack_of_memory_is_no_failure_of_a_step(work):
    with pytest.raises(StoppedError, match="ran out of memory"):
        journaled(*work)


def test_a_crash_is_believed_when_it_repeats():
    assert journaled(one_step, os.abort, 1) == "done"
    assert journaled(one_step, os.abort, 2)[:2] == Failure("crash", "crashed (Aborted)")[:2]


@pytest.mark.parametrize(
    ("printed", "kind"),
    [
        ("<E> Failed to find available PD for contextId 1", DeviceFullError),
        ("Failed to finalize QNN graph. Error code: 1007", DeviceLostError),
        ("std::bad_alloc", StoppedError),
    ],
)
def test_a_compile_that_the_machine_failed_is_told_by_its_log(printed, kind):
    with pytest.raises(Interruption) as caught:
        interrupt_if_logged(printed)
    assert type(caught.value.error) is kind
    interrupt_if_logged("Failed to finalize QNN graph. Error code: 1002")  # an op with no place


def terminated(module, name, function, *arguments):
    """In a child: the real work, until it calls that function and is sent SIGTERM."""
    owner = {"trials": trials, "bench": device.DeviceRunner}[module]
    setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    return pkgutil.resolve_name(function)(*arguments)


def scripted(path, point, status, count, function, *arguments):
    """In a child: the real work, on a conformance backend that fails at a point."""
    from tests.conformance import Conformance

    # The link beside the backend cannot find its C++ library, unless a compile has loaded that.
    ctypes.CDLL(str(Path(path).with_name("libQnnSystem.so").resolve()))
    if count:
        Conformance(path).fail(point, status, count=count)
    return pkgutil.resolve_name(function)(*arguments)


@pytest.fixture
def first_children(monkeypatch):
    """Has the next `count` children do their work through ``wrapper(*settings, ...)``."""
    run, wrappers = child.run, []

    def wrapped(scratch, doing, *work, **options):
        return run(scratch, doing, *(wrappers.pop(0) if wrappers else ()), *work, **options)

    monkeypatch.setattr(child, "run", wrapped)
    return lambda count, *wrapper: wrappers.extend([wrapper] * count)


async def assert_sound(context, model):
    """It was checked, and runs wholly on the NPU."""
    graph = context.graph()
    assert context.accuracy.outputs and context.accuracy.ok and not context.accuracy.moved
    assert [part.backend for part in graph.parts] == ["htp"]
    found = (await graph.execute(np.eye(8)))["y"]
    np.testing.assert_allclose(found, model.weights["w"], atol=0.01)


@pytest.mark.parametrize("where", [("trials", "compile_graph"), ("bench", "run")])
async def test_one_sigterm_leaves_nothing_behind(where, first_children, tmp_path):
    model = models.matmul(tmp_path / "m.onnx")
    first_children(1, terminated, *where)
    async with aioqnn.Backend() as backend:
        with pytest.raises(ModelError, match=r"stopped from outside \(Terminated\)"):
            await backend.load(model)
        assert not cache.entries()
        await assert_sound(await backend.load(model), model)


@pytest.mark.parametrize("point", ["graphFinalize", "graphExecute"])
async def test_after_a_restart_the_work_is_done_again(point, conformance, first_children, tmp_path):
    model = models.matmul(tmp_path / "m.onnx")
    async with aioqnn.Backend(conformance.path) as backend:
        first_children(2, scripted, conformance.path, point, 1007, 1)
        with pytest.raises(DeviceLostError, match="restarted"):
            await backend.load(model)
        assert not cache.entries()
        first_children(1, scripted, conformance.path, point, 1007, 1)
        first_children(1, scripted, conformance.path, point, 1007, 0)
        await assert_sound(await backend.load(model), model)


async def test_a_full_npu_has_its_own_error_and_costs_no_compile(
    conformance, first_children, tmp_path, monkeypatch
):
    model = models.matmul(tmp_path / "m.onnx")
    async with aioqnn.Backend(conformance.path, profile="basic") as backend:
        first_children(1, scripted, conformance.path, LOAD, 1002, -1)
        with pytest.raises(DeviceFullError, match=r"the NPU is full.*Close other models"):
            await backend.load(model, verify=True)
        first_children(1, scripted, conformance.path, LOAD, 1002, 0)
        context = await backend.load(model, verify=True)
        assert context.profile.cache == "hit"  # and checked only now
        await assert_sound(context, model)

        monkeypatch.setattr(child, "run", None)  # no child is needed from here on
        conformance.fail(LOAD, 1002)
        with pytest.raises(DeviceFullError):
            await backend.load(model, verify=True)
        await assert_sound(await backend.load(model, verify=True), model)


def impatient(function, *arguments):
    from aioqnn._compiler.graph import loops

    loops.SECONDS = 0.1
    return pkgutil.resolve_name(function)(*arguments)


@pytest.mark.parametrize("dims", [None, {"n": [2, 4]}])
@pytest.mark.uses_host
async def test_a_loop_that_never_ends_on_samples_is_stopped(dims, first_children):
    source = from_text(ENDLESS.replace("[2]", "[n]") if dims else ENDLESS).SerializeToString()
    first_children(9, impatient)
    async with aioqnn.Backend() as backend:
        report = (await backend.load(source, dims=dims)).accuracy
    assert report.host_only
    assert any("the check stopped a Loop" in note for note in report.notes)
