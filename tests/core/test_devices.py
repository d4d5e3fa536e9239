"""Real chips, played by a conformance backend that describes one."""

import os
import re

import numpy as np
import pytest

import aioqnn
from aioqnn._cache import folder as cache
from aioqnn._prepare.load import prepare
from aioqnn._prepare.target import make_target
from aioqnn._qnn import discovery, socs
from aioqnn.options import HtpOptions
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.support import graphs, models

DYNAMIC = 2**31 - 1
# From AI Hub's list of chipsets, but for the 8-core X Plus, which itself reports 120.
SPELLINGS = {
    93: ["QCS6490", "QCM6490", "qualcomm-dragonwing-qcs6490", "Dragonwing RB3 Gen 2 Vision Kit"],
    88: ["sc8480xp", "qualcomm-snapdragon-x2-elite", "Snapdragon X2 Elite CRD"],
    120: ["qualcomm-snapdragon-x-plus-8-core", "Snapdragon® X Plus 8-Core", "SoC 120"],
    77: ["IQ-9075", "QCS9075", "qualcomm-qcs9075", "Dragonwing IQ-9075 EVK"],
    82: ["QCS8275", "Qualcomm® Dragonwing™ IQ-8275", "QCS8300"],
    52: ["SA8775P", "SA8775P ADP", "qualcomm-sa8650p"],
    43: ["qualcomm-qcs8550-proxy", "qualcomm-snapdragon-8gen2"],
    66: ["QCS8550"],
    69: ["qualcomm-snapdragon-8-elite-for-galaxy", "sm8750-ac", "Snapdragon 8 Elite QRD"],
    60: ["Snapdragon X Plus", "x elite", "qualcomm-snapdragon-x-elite"],
    4321: [4321, " 4321 "],
}


@pytest.mark.parametrize("number", SPELLINGS)
def test_spellings(number):
    names = [*SPELLINGS[number], socs.soc_name(number)]
    assert {socs.soc_number(name) for name in names} == {number}


async def binary_for(soc):
    async with aioqnn.Backend(soc=soc) as backend:
        codes = {"quantization": aioqnn.Quantization(1.0, 0)}
        context = await backend.create_context()
        builder = context.builder("relu")
        x, y = builder.input("x", (4,), "u1", **codes), builder.output("y", (4,), "u1", **codes)
        builder.node("Relu", [x], y)
        await builder.finalize()
        return await context.to_bytes()


@pytest.mark.parametrize("name", ["QCS6490", "SC8480XP", "SC8340XP", "SM8975", "SM8950"])
async def test_a_binary_names_the_chip_that_was_asked_for(name):
    info = await aioqnn.inspect(await binary_for(name))
    assert (info.soc, info.architecture) == (name, socs.architecture_of(socs.PARTS[name]))


async def test_a_number_that_the_sdk_lacks():
    with pytest.raises(aioqnn.BackendNotFoundError, match=r"stand for SoC 4321.*too new"):
        await binary_for(4321)


@pytest.mark.parametrize(
    ("soc", "architecture", "name"),
    [
        (120, 73, "SC8340XP"),
        (66, 73, "QCS8550"),
        (88, 81, "SC8480XP"),
        (4321, 68, "SoC 4321"),
        (DYNAMIC, 68, None),
    ],
)
async def test_another_chips_binary_loads(conformance, soc, architecture, name):  # noqa: F811
    binary = await binary_for(60)
    conformance.device(soc, architecture)
    async with aioqnn.Backend(conformance.path) as backend:
        assert (backend.info.soc, backend.info.emulated) == (name, False)
        outputs = await (await backend.load(binary)).graph().execute(np.arange(4, dtype="f4"))
    assert outputs["y"].tolist() == [0, 1, 2, 3]


async def test_a_newer_hexagons_binary_never_reaches_the_device(conformance):  # noqa: F811
    binary = await binary_for(88)
    conformance.device(60, 73)
    sides = "SC8480XP (SoC 88, Hexagon v81), and this device is SC8380XP (SoC 60, Hexagon v73)"
    async with aioqnn.Backend(conformance.path) as backend:
        with pytest.raises(aioqnn.ModelError, match=re.escape(sides)):
            await backend.load(binary)
    assert not conformance.journal("contextCreateFromBinary")


@pytest.mark.parametrize(("soc", "ours"), [(120, "SC8340XP"), (DYNAMIC, "a SoC that does not")])
async def test_a_load_that_fails_gives_both_chips(conformance, soc, ours):  # noqa: F811
    binary = await binary_for(60)
    conformance.device(soc, 73)
    conformance.fail("contextCreateFromBinary", 5008)
    async with aioqnn.Backend(conformance.path) as backend:
        with pytest.raises(aioqnn.ModelError, match=f"SC8380XP .* device is {ours}") as caught:
            await backend.load(binary)
    assert caught.value.code == 5008


async def test_a_device_is_never_named_as_another_chip(conformance, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(tmp_path / "cache"))
    conformance.device(60, 73)
    model = models.matmul(tmp_path / "m.onnx")
    with pytest.warns(RuntimeWarning, match="asks for SM8650, and is ignored"):
        async with aioqnn.Backend(conformance.path, soc="SM8650") as backend:
            assert backend.info.soc == "SC8380XP"
            await backend.load(model, verify=False)
    assert [entry.soc for entry in cache.entries()] == ["SC8380XP"]
    assert (await prepare(model, await make_target(conformance.path))).cache == "hit"
    with pytest.raises(aioqnn.InputError, match="compiles only for itself"):
        await make_target(conformance.path, "SM8650")


async def test_open_graph_takes_any_soc_on_a_device(conformance):  # noqa: F811
    binary = await binary_for(60)
    conformance.device(DYNAMIC, 73)
    async with aioqnn.open_graph(binary, backend=conformance.path, soc=60) as graph:
        assert (await graph.execute(np.ones(4, "f4")))["y"].tolist() == [1] * 4


async def test_a_chip_that_hides_its_number_is_not_given_one(conformance):  # noqa: F811
    conformance.device(DYNAMIC, 73)
    assert (await make_target(conformance.path, "Snapdragon X Elite")).soc is None
    with pytest.raises(aioqnn.InputError, match="compiles only for itself"):
        await make_target(conformance.path, "Snapdragon X2 Elite")


async def test_shared_weights_are_refused_by_the_emulator():
    weights = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    async with aioqnn.Backend() as backend:
        context = await backend.create_context(options=HtpOptions(weight_sharing=True))
        await graphs.matmul(context, "prefill", weights, rows=8)
        await graphs.matmul(context, "decode", weights, rows=4)
        binary = await context.to_bytes()
        assert len((await aioqnn.inspect(binary)).graphs) == 2
        with pytest.raises(aioqnn.ModelError, match="graphs share, and Qualcomm's emulator"):
            await backend.load(binary)


@pytest.mark.parametrize("before", [None, "", "/dsp"])
def test_skels_go_on_the_variable_that_the_driver_reads(before, tmp_path, monkeypatch):
    (tmp_path / "libQnnHtpV73Skel.so").touch()
    monkeypatch.setattr(os, "environ", {} if before is None else {"DSP_LIBRARY_PATH": before})
    discovery.expose_skels(str(tmp_path / "libQnnHtp.so"))
    after = {None: None, "": str(tmp_path), "/dsp": f"{tmp_path};/dsp"}[before]
    assert os.environ.get("DSP_LIBRARY_PATH") == after
    assert os.environ["ADSP_LIBRARY_PATH"] == str(tmp_path)
