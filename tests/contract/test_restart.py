"""Recovery from an NPU restart."""

import shutil

import anyio
import numpy as np
import psutil
import pytest

import aioqnn
from aioqnn._cache import folder as cache
from tests.conformance import FOREVER, RESTART, RESTART_FAILED, until
from tests.support import models

from .marks import every_loop, modes
from .resources import held_now, resources_return
from .rig import Model, at_line, settle

LOAD = "contextCreateFromBinary"


@every_loop
async def test_running_and_queued_calls_come_through(rig):
    async with rig.open(3) as backend:
        calls = [await rig.running(1, 0), await rig.running(2, 1, profile="detailed")]
        calls += [await rig.start(tag, tag % 2) for tag in range(3, 9)]
        rig.qnn.restart()
        for call in calls:
            await call.succeeds()
        await rig.models[2].works()  # idle at the time, and just as dead
        assert (backend.statistics().restarts, backend.statistics().completed) == (1, 9)
    assert rig.statuses(1) == [RESTART, 0]
    steps = [entry.function for entry in rig.qnn.journal(LOAD, "contextFree")]
    assert steps == ([LOAD] * 3 + ["contextFree"] * 3) * 2


async def test_the_queue_keeps_its_order(rig):
    async with rig.open(2, lanes=1):
        calls = [await rig.running(1), await rig.start(2, 1, priority="low")]
        calls += [await rig.start(tag, tag % 2) for tag in (3, 4, 5)]
        rig.qnn.hold("execute", 1)
        rig.qnn.restart()
        await until(lambda: rig.statuses(1) == [RESTART, None])
        await until(lambda: rig.backend.statistics().waiting == 4)
        rig.qnn.resume()
        for call in calls:
            await call.succeeds()
    assert rig.qnn.executed() == [1, 1, 3, 4, 5, 2]


async def test_each_of_many_restarts_while_idle_is_found_by_the_next_call(rig):
    async with rig.open(2) as backend:
        for count in range(1, 4):
            rig.qnn.restart()
            await rig.models[count % 2].works()
            assert backend.statistics().restarts == count


async def test_a_call_is_tried_only_once_more(rig):
    async with rig.open(lanes=1):
        first = await rig.running(1)
        rig.qnn.fail("execute", RESTART, count=2)
        second = await rig.start(2)
        first.release()
        assert (await first.raises(aioqnn.DeviceLostError)).code == RESTART
        await second.succeeds()
    assert rig.statuses(1) == [RESTART, RESTART]


async def test_a_reload_keeps_the_contexts_configs(rig):
    async with rig.open(0):
        model = await rig.load(priority="high")
        rig.qnn.restart()
        await model.works()
    first, again = rig.qnn.journal(LOAD)
    assert first.configs == again.configs != []


async def test_power_settings_come_back_before_the_call_is_retried(rig):
    async with rig.open() as backend, backend.device.performance("burst"):
        before = rig.qnn.journal("setPowerConfig")[-1]
        rig.qnn.restart()
        await rig.model.works()
        *_, after, retry = rig.qnn.journal("setPowerConfig", "execute")
    assert (after.function, after.status, retry.status) == ("setPowerConfig", 0, 0)
    assert after.handle != before.handle
    assert [(option, body[8:]) for option, body in after.configs] == [
        (option, body[8:]) for option, body in before.configs
    ]  # the first bytes hold the id


@pytest.mark.parametrize("change", ["removed", "replaced"])
async def test_a_file_that_changed_since_the_load_never_gives_another_models_result(
    rig, tmp_path, change
):
    path, other = tmp_path / "model.bin", tmp_path / "other.bin"
    path.write_bytes(rig.sources[0].binary)
    other.write_bytes(rig.sources[1].binary)
    async with rig.open() as backend:
        model = Model(await backend.load(path), rig.sources[0])
        path.unlink() if change == "removed" else shutil.copy(other, path)
        rig.qnn.restart()
        call = await rig.start(1, model)
        await until(lambda: call.done)
        await (
            call.succeeds()
            if isinstance(call.outcome, aioqnn.Outputs)
            else call.raises(aioqnn.DeviceLostError)
        )
        await rig.model.works()


async def test_a_context_with_no_source_is_lost_and_the_backend_is_not(rig):
    async with rig.open() as backend:
        builder = (await backend.create_context()).builder("composed")
        x, y = builder.input("x", (4,), np.float32), builder.output("y", (4,), np.float32)
        builder.node("Relu", [x], [y])
        graph = await builder.finalize()
        rig.qnn.restart()
        for _ in range(2):
            with pytest.raises(aioqnn.DeviceLostError):
                await graph.execute(np.ones(4, np.float32))
        await rig.model.works()
        await (await rig.load()).works()


async def test_a_failed_reload_loses_that_context_only(rig):
    async with rig.open(2):
        calls = [await rig.running(1, 0), await rig.running(2, 1)]
        rig.qnn.fail(LOAD, 1002)
        rig.qnn.restart()
        await until(lambda: all(call.done for call in calls))
        [lost] = [call for call in calls if not isinstance(call.outcome, aioqnn.Outputs)]
        await lost.raises(aioqnn.DeviceLostError)
        calls.remove(lost)
        await calls[0].succeeds()


async def test_a_second_restart_during_the_reload(rig):
    async with rig.open(2):
        rig.qnn.restart()
        rig.qnn.fail(LOAD, RESTART, after=1)
        call = await rig.start(1)
        await until(lambda: call.done)
        for model in rig.models:
            await model.works()


async def test_a_restart_that_a_load_meets_first(rig):
    async with rig.open():
        rig.qnn.fail(LOAD, RESTART)
        loaded = await rig.load(1)
        await loaded.works()
        await rig.model.works()


async def test_restarts_without_end_give_an_error(rig):
    async with rig.open():
        rig.qnn.restart()
        rig.qnn.fail(LOAD, RESTART, count=FOREVER)
        await (await rig.start(1)).raises(aioqnn.DeviceLostError)


async def test_a_fatal_restart_fails_every_call(rig):
    async with rig.open(lanes=1):
        calls = [await rig.running(1), await rig.start(2)]
        rig.qnn.restart(fatal=True)
        assert (await calls[0].raises(aioqnn.DeviceLostError)).code == RESTART_FAILED
        for call in (calls[1], await rig.start(3)):
            await call.raises(aioqnn.DeviceLostError)


async def recovering(rig, **options):
    """Give a call that a restart has interrupted, with the reload held."""
    call = await rig.running(1, **options)
    rig.qnn.hang(LOAD)
    rig.qnn.restart()
    await rig.qnn.held(LOAD)
    return call


async def test_calls_can_come_time_out_and_be_cancelled_during_recovery(rig):
    async with rig.open(2):
        interrupted = await recovering(rig, how="token")
        patient = await rig.start(2, 1)
        await (await rig.start(3, timeout=0.002)).raises(aioqnn.TimedOutError)
        interrupted.cancel()
        await interrupted.is_cancelled()
        rig.qnn.resume()
        await patient.succeeds()
    assert rig.qnn.executed() == [1, 2]


@modes("blocking")
async def test_calls_sleep_through_a_reload_whose_first_waiter_has_gone(rig):
    async with rig.open():
        first = await recovering(rig)
        first.cancel()
        await first.is_cancelled()
        second, spinning = await rig.start(2), anyio.Event()
        with at_line(1000, spinning.set):
            await settle(400)
        assert not spinning.is_set()
        rig.qnn.resume()
        await second.succeeds()


async def test_a_call_that_comes_during_a_reload_that_then_fails_uses_no_freed_handle(rig):
    rig.qnn.set(sections=True)
    async with rig.open():
        await rig.model.context.apply_section(b"adapter")
        first = await rig.running(1)
        rig.qnn.hang("contextApplyBinarySection")
        rig.qnn.restart()
        [section] = await rig.qnn.held("contextApplyBinarySection")
        second = await rig.start(2)
        section.release(1002)
        await first.raises(aioqnn.DeviceLostError)
        await second.raises(aioqnn.DeviceLostError)


@pytest.mark.parametrize("what", ["context", "backend"])
async def test_closing_during_recovery(rig, what):
    async with rig.open(2) as backend:
        call = await recovering(rig)
        rig.tasks.start_soon(backend.aclose if what == "backend" else rig.model.context.aclose)
        await call.raises(aioqnn.ClosedError)
        rig.qnn.resume()
        if what == "context":
            await rig.models[1].works()
            await until(lambda: rig.qnn.live()["context"] == 1)


@modes("blocking", "async")
async def test_recovery_frees_nothing_under_a_call_that_has_not_come_back(rig):
    async with rig.open(2):
        slow, quick = await rig.running(1, 0, hang=True), await rig.running(2, 1)
        rig.qnn.restart()
        await until(lambda: rig.statuses(2) == [RESTART])
        await settle()
        slow.release(RESTART)
        await slow.succeeds()
        await quick.succeeds()


@modes("blocking")
async def test_calls_that_give_up_on_a_hung_reload_leave_no_threads(rig):
    async with rig.open():
        rig.qnn.hang("contextCreateFromBinary")
        rig.qnn.restart()
        before = held_now()["task"]
        for _ in range(20):
            with pytest.raises(aioqnn.TimedOutError):
                await rig.model.works(timeout=0.003)
        await until(lambda: held_now()["task"] <= before + 1)


@modes("blocking")
async def test_calls_that_wait_for_a_reload_count_as_waiting(rig):
    async with rig.open() as backend:
        rig.qnn.restart()
        rig.qnn.hang(LOAD)
        calls = [await rig.start(tag) for tag in range(5)]
        await rig.qnn.held(LOAD)
        await until(lambda: backend.statistics().waiting == 5)
        rig.qnn.resume()
        for call in calls:
            await call.succeeds()
        assert backend.statistics().waiting == 0


@modes("blocking")
async def test_a_model_comes_back_though_the_cache_has_evicted_it(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(tmp_path / "cache"))
    model, x = models.matmul(tmp_path / "model.onnx"), np.eye(8, dtype=np.float32)
    async with aioqnn.Backend() as compiler:
        await compiler.load(model)
    async with rig.open(0) as backend:
        context = await backend.load(model)
        assert cache.clear()
        rig.qnn.restart()
        found = await context.graph().execute(x)
        np.testing.assert_allclose(found["y"], model.weights["w"], atol=1e-2)
        assert (await aioqnn.inspect(await context.to_bytes())).backend == "htp"
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


@modes("blocking")
async def test_a_failed_load_or_reload_lets_go_of_the_file(rig, tmp_path):
    (path := tmp_path / "model.bin").write_bytes(rig.sources[0].binary)
    async with resources_return(), rig.open(0) as backend:
        context = await backend.load(path)
        rig.qnn.fail(LOAD, 5005, count=2)
        with pytest.raises(aioqnn.ModelError):
            await backend.load(path)
        rig.qnn.restart()
        with pytest.raises(aioqnn.DeviceLostError):
            await context.graph().execute(np.eye(8, dtype=np.float32))
