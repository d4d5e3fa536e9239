"""Platform information, and power modes as the device gets them."""

import asyncio
import os
import struct

import anyio
import pytest

import aioqnn
from aioqnn import InputError, QnnError, UnsupportedError
from aioqnn.options import HtpOptions
from tests.conformance.controller import PATIENCE, until
from tests.support import graphs, needs

# ONNX Runtime's modes: voltage corner, sleep latency, DCVS, and DCVS's policy.
MODES = {
    "burst": (0xA0, 40, 0, 0x10),
    "sustained_high_performance": (0xA0, 40, 0, 0x10),
    "high_performance": (0x80, 100, 0, 0x10),
    "balanced": (0x70, 1000, 1, 0x10),
    "low_balanced": (0x60, 1000, 1, 0x10),
    "high_power_saver": (0x50, 1000, 1, 0x10),
    "power_saver": (0x40, 1000, 1, 0x10),
    "low_power_saver": (0x30, 1000, 1, 0x10),
    "extreme_power_saver": (0x10, 1000, 1, 0x04),
}


def votes(conformance):
    """What the device was told: a voltage corner, "poll <microseconds>", "create" or "destroy"."""
    told = []
    for entry in conformance.journal():
        if entry.function == "setPowerConfig":
            [(option, data)] = entry.configs
            words = struct.unpack("<17I", data)
            told.append(words[10] if option == 1 else f"poll {words[1]}")
        elif entry.function.endswith("PowerConfigId"):
            told.append(entry.function.removesuffix("PowerConfigId"))
    return told


@pytest.fixture
async def device(conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        yield backend.device


async def test_the_platform_and_a_choice_from_it():
    async with aioqnn.Backend(options=HtpOptions(device_id=0, core_id=0)) as backend:
        [found] = await backend.device.platform()
        assert (found.device_id, found.core_ids) == (0, (0,))
        assert found.architecture >= 68 and found.vtcm_mb >= 1
        await (await graphs.add(await backend.create_context())).execute([1, 2, 3, 4])


@pytest.mark.parametrize("choice", [{"device_id": 3}, {"core_id": 1}])
async def test_a_device_or_core_that_is_not_there(choice):
    with pytest.raises(InputError, match=r"has no device .*It has device 0 with cores \[0\]"):
        await aioqnn.Backend(options=HtpOptions(**choice)).__aenter__()


async def test_the_real_library_accepts_every_mode(htp):
    for mode in (*MODES, "default"):
        await htp.device.set_performance(mode)
        assert htp.device.performance_mode == mode


async def test_the_cpu_has_neither(cpu):
    with pytest.raises(UnsupportedError, match="CPU backend could not list its devices"):
        await cpu.device.platform()
    with pytest.raises(UnsupportedError, match="CPU backend has no performance modes"):
        async with cpu.device.performance("burst"):
            pytest.fail("the block ran")


async def test_exact_bytes_of_each_mode(conformance, device):
    for mode, (corner, latency, scaling, policy) in MODES.items():
        await device.set_performance(mode)
        [created] = conformance.journal("createPowerConfigId")
        configs = [
            config for one in conformance.journal("setPowerConfig") for config in one.configs
        ]
        dcvs = [data for option, data in configs if option == 1][-1]
        clocks = (1, corner, corner, corner) * 2
        expected = (1, created.created, 1, scaling, policy, 1, latency, 0, 0, *clocks)
        assert struct.unpack("<17I", dcvs) == expected, mode


async def test_scopes_nest(conformance, device):
    async with device.performance("burst"):
        async with device.performance("power_saver"), device.performance("power_saver"):
            assert device.performance_mode == "power_saver"
        assert device.performance_mode == "burst"
    assert device.performance_mode == "default"
    burst = [0xA0, "poll 9999"]
    assert votes(conformance) == ["create", *burst, 0x40, "poll 0", *burst, "poll 0", "destroy"]


async def test_among_tasks_the_fastest_wins_whichever_ends_first(device):
    async def hold(mode):
        entered, leave = asyncio.Event(), asyncio.Event()

        async def holder():
            async with device.performance(mode):
                entered.set()
                await leave.wait()

        task = asyncio.create_task(holder())
        await entered.wait()
        return lambda: (leave.set(), task)[1]

    await device.set_performance("low_balanced")
    seen, ends = [], []
    for mode in ("high_performance", "power_saver", "burst"):
        ends.append(await hold(mode))
        seen.append(device.performance_mode)
    for index in (0, 2, 1):
        await ends[index]()
        seen.append(device.performance_mode)
    assert seen == [*["high_performance"] * 2, *["burst"] * 2, "power_saver", "low_balanced"]


async def test_many_tasks_at_once_end_with_no_vote(conformance, device):
    async def request(mode):
        async with device.performance(mode):
            assert list(MODES).index(device.performance_mode) <= list(MODES).index(mode)
            await asyncio.sleep(0)

    await asyncio.gather(*map(request, list(MODES)[::-1] * 5))
    assert (device.performance_mode, conformance.live().get("power")) == ("default", None)


async def test_a_cancelled_scope_gives_its_mode_back(conformance, device):
    with anyio.CancelScope() as scope:
        async with device.performance("burst"):
            scope.cancel()
            await anyio.sleep_forever()
    await until(lambda: device.performance_mode == "default")

    async def enter():
        async with device.performance("balanced"):
            pytest.fail("the block ran")

    conformance.hold("setPowerConfig", 1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(enter)
        [held] = await conformance.held("setPowerConfig")
        tasks.cancel_scope.cancel()
    held.release()
    await until(lambda: votes(conformance)[-3:] == ["create", 0x70, "destroy"])


async def test_a_scope_does_not_hold_up_a_timeout_on_a_hung_backend(conformance):
    async with aioqnn.Backend(conformance.path, lanes=1) as backend:
        graph = await graphs.add(await backend.create_context())
        conformance.hang()
        with anyio.fail_after(PATIENCE), pytest.raises(aioqnn.TimedOutError):
            async with backend.device.performance("burst"):
                await graph.execute([1, 2, 3, 4], timeout=0.1)
        conformance.resume()
        await until(lambda: backend.device.performance_mode == "default")


async def test_a_change_of_mode_does_not_wait_for_a_load(conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        binary = await graphs.binary(backend)
        conformance.hang("contextCreateFromBinary")
        load = asyncio.create_task(backend.load(binary))
        await conformance.held("contextCreateFromBinary")
        with anyio.fail_after(PATIENCE):
            async with backend.device.performance("burst"):
                assert backend.device.performance_mode == "burst"
        assert backend.device.performance_mode == "default"
        conformance.resume()
        await load


@needs.linux("/proc")
async def test_scopes_that_wait_for_a_change_share_its_thread(conformance, device):
    async def request():
        async with device.performance("burst"):
            return device.performance_mode

    conformance.hang("setPowerConfig")
    before = len(os.listdir("/proc/self/task"))
    requests = [asyncio.create_task(request())]
    await conformance.held("setPowerConfig")
    requests += [asyncio.create_task(request()) for _ in range(100)]
    await asyncio.sleep(0)
    assert len(os.listdir("/proc/self/task")) <= before + 2
    conformance.resume()
    assert set(await asyncio.gather(*requests)) == {"burst"}


async def test_a_refused_mode_changes_nothing(conformance, device):
    await device.set_performance("balanced")
    with pytest.raises(InputError, match=r"'turbo' is not a performance mode.*'burst'"):
        await device.set_performance("turbo")
    conformance.fail("setPowerConfig", 13001, count=2)
    with pytest.raises(QnnError, match='set performance mode "burst"'):
        await device.set_performance("burst")
    async with device.performance("power_saver"):
        pass
    assert device.performance_mode == "balanced"


async def test_the_option_is_set_on_opening_and_after_a_restart(conformance):
    options = HtpOptions(performance="high_performance")
    async with aioqnn.Backend(conformance.path, options=options) as backend:
        graph = (await backend.load(await graphs.binary(backend, graphs.add))).graph()
        async with backend.device.performance("balanced"):
            conformance.restart()
            await graph.execute([1, 2, 3, 4])
    assert votes(conformance) == ["create", 0x80, 0x70, "destroy", "create", 0x70, 0x80, "destroy"]


async def test_a_scope_that_outlives_its_backend(conformance):
    backend = await aioqnn.Backend(conformance.path).__aenter__()
    async with backend.device.performance("balanced"):
        await backend.aclose()
    assert votes(conformance) == ["create", 0x70, "destroy"]


async def test_a_restart_that_no_call_has_met(conformance):
    async with aioqnn.Backend(conformance.path) as backend:
        await backend.device.set_performance("balanced")
        conformance.restart()
        await backend.device.set_performance("power_saver")
        assert votes(conformance)[-3:] == ["create", 0x40, "destroy"]
        conformance.restart()
