"""Op packages, binary sections, and options on their way to the backend."""

import asyncio
import runpy
import struct

import numpy as np
import pytest

import aioqnn
from aioqnn import BackendNotFoundError, GraphError, InputError, ModelError, UnsupportedError
from aioqnn._tasks import threads
from aioqnn.options import CpuOptions, CustomConfig, HtpOptions, OpPackage, Options, SpillFillGroup
from tests.conformance import until
from tests.product.processes import python
from tests.support import graphs, models, needs

EXAMPLE = needs.ROOT / "examples" / "custom_op" / "run.py"
FOUR = [1, 2, 3, 4]


@pytest.fixture(scope="module")
def snake(tmp_path_factory):
    needs.program("cc", "install a C compiler")
    return runpy.run_path(EXAMPLE)["build_package"](tmp_path_factory.mktemp("snake"))


def test_the_example_builds_runs_saves_and_reloads(snake, cpu_library):
    done = python(EXAMPLE, cpu_library)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("Snake agrees with NumPy") == 2


async def test_a_package_judges_its_own_nodes(snake, cpu_library):
    async with aioqnn.Backend(cpu_library, op_packages=[snake, snake]) as backend:
        builder = (await backend.create_context()).builder("g")
        x, y = builder.input("x", 4, np.float32), builder.output("y", 5, np.float32)
        builder.node("Snake", x, y, package="example", params={"alpha": 1.0})
        with pytest.raises(GraphError, match=r"\(Snake\): the op is not valid"):
            await builder.finalize()


async def test_packages_that_cannot_be_registered(snake, cpu_library):
    for package, message in (
        (OpPackage("libmissing.so", "Provider"), r"libmissing\.so .* was not found"),
        (OpPackage(snake.path, "Provider"), '"Provider": .* no such provider function'),
    ):
        with pytest.raises(BackendNotFoundError, match=message):
            await aioqnn.Backend(cpu_library, op_packages=[package]).__aenter__()
    for given in (snake, [snake.path]):
        with pytest.raises(InputError, match="op_packages must be a"):
            aioqnn.Backend(op_packages=given)


@pytest.mark.parametrize("kept", [False, True])
async def test_packages_come_before_contexts_also_after_a_restart(conformance, htp, kept):
    conformance.set(op_packages=True)
    packages = [OpPackage("libops.so", "Ops", "CPU"), OpPackage("libops_skel.so", "Ops", "HTP")]
    async with aioqnn.Backend(conformance.path, op_packages=packages) as backend:
        graph = (await backend.load(await graphs.binary(htp, graphs.add))).graph()
        if kept:
            conformance.fail("backendRegisterOpPackage", 4007)
        conformance.restart()
        await graph.execute(FOUR)
    calls = conformance.journal("backendRegisterOpPackage", "contextCreateFromBinary")
    assert [call.function[:7] for call in calls] == ["backend", "backend", "context"] * 2
    assert calls[1].arguments == calls[4].arguments
    assert calls[1].arguments == {"path": b"libops_skel.so", "provider": b"Ops", "target": b"HTP"}


async def test_a_failed_registration_leaks_nothing(conformance):
    conformance.fail("backendRegisterOpPackage", 4005)
    with pytest.raises(BackendNotFoundError):
        await aioqnn.Backend(conformance.path, op_packages=[OpPackage("a.so", "A")]).__aenter__()
    assert conformance.live() == {}


async def test_a_section_goes_between_calls_and_comes_back_after_a_restart(conformance, tmp_path):
    conformance.set(sections=True)
    (tmp_path / "adapter.bin").write_bytes(b"second")
    async with aioqnn.Backend(conformance.path) as backend:
        context = await backend.load(await graphs.binary(backend, graphs.add, graphs.matmul))
        graph = context.graph("add")
        conformance.hold(count=1)
        running = asyncio.create_task(graph.execute(FOUR))
        [held] = await conformance.held()
        applying = asyncio.create_task(context.apply_section(b"first", graph="add"))
        assert not (await asyncio.wait([applying], timeout=0.05))[0]
        held.release()
        await asyncio.gather(running, applying)

        await context.apply_section(tmp_path / "adapter.bin", graph="add")
        conformance.fail("contextApplyBinarySection", 5000)
        with pytest.raises(ModelError, match='apply the section to graph "add"'):
            await context.apply_section(b"refused", graph="add")
        conformance.restart()
        await graph.execute(FOUR)

    calls = conformance.journal("execute", "contextApplyBinarySection")
    done = [call for call in calls if call.status == 0]
    assert [call.arguments.get("data") for call in done] == [None, b"first", *[b"second"] * 2, None]
    assert (done[1].arguments["type"], done[1].arguments["graph"]) == (1, done[0].handle)


async def test_a_section_that_is_cancelled_while_it_waits_is_never_applied(conformance):
    conformance.set(sections=True)
    async with aioqnn.Backend(conformance.path) as backend:
        context = await backend.load(await graphs.binary(backend, graphs.add))
        conformance.hold(count=1)
        running = asyncio.create_task(context.graph().execute(FOUR))
        [held] = await conformance.held()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(context.apply_section(b"cancelled"), 0.05)
        held.release()
        await asyncio.gather(running, context.apply_section(b"wanted"))
        await until(lambda: not threads.any_busy())
    applied = conformance.journal("contextApplyBinarySection")
    assert [call.arguments["data"] for call in applied] == [b"wanted"]


async def test_what_is_no_section_is_refused(htp):
    async def quantized(context, scale=0.5):
        builder, q = context.builder("g"), aioqnn.Quantization(scale, 0)
        x = builder.input("x", 4, np.uint8, quantization=q)
        builder.node("Relu", x, builder.output("y", 4, np.uint8, quantization=q))
        await builder.finalize()

    binary = await graphs.binary(htp, quantized)
    context = await htp.load(binary)
    for section, message in ((b"", "is empty"), (b"<html>" * 50, "apply"), (binary, "updatable")):
        with pytest.raises(ModelError, match=message):
            await context.apply_section(section)
    with pytest.raises(UnsupportedError, match='changes the quantization of "x"'):
        await context.apply_section(await graphs.binary(htp, lambda c: quantized(c, 0.25)))
    assert (await context.graph().execute(np.float32(FOUR)))["y"].tolist() == FOUR


async def test_the_cpu_has_no_sections(cpu):
    with pytest.raises(UnsupportedError, match="CPU backend has no binary sections"):
        await (await cpu.load(await graphs.binary(cpu))).apply_section(b"adapter")


def custom(entry):
    return [data.rstrip(b"\0").hex() for option, data in entry.configs if option == 0]


async def test_each_option_reaches_its_call(conformance):
    options = HtpOptions(soc=60, architecture=73, vtcm_mb=2, optimization=1)
    packing = CustomConfig("graph", struct.pack("<I4x?", 12, True))
    async with aioqnn.Backend(conformance.path, options=options) as backend:
        own = HtpOptions(vtcm_mb=4, weight_sharing=True, custom=[packing])
        await graphs.matmul(await backend.create_context(priority="high", options=own))
    device, context, graph = conformance.journal("deviceCreate", "contextCreate", "graphCreate")
    assert custom(device) == ["000000003c0000003c", "01000000000000000000000049"]
    assert custom(context) == ["010000000000000001"]
    assert context.configs[-1] == (1, (200).to_bytes(8, "little"))
    optimization, vtcm = "0100000000000000030000000000803f", "030000000000000004"
    assert custom(graph) == [optimization, vtcm, "0c0000000000000001"]


@pytest.mark.parametrize("mode", ["blocking", "async-signals"])
async def test_a_spill_fill_group_follows_its_first_context(conformance, htp, mode):
    conformance.mode(mode)
    binary = await graphs.binary(htp, graphs.add)
    async with aioqnn.Backend(conformance.path) as backend:
        contexts = [
            await backend.load(binary, options=HtpOptions(spill_fill=SpillFillGroup(name, 4096)))
            for name in ("llm", "llm", "other")
        ]
        conformance.delay("execute", 0.01)
        await asyncio.gather(*(context.graph().execute(FOUR) for context in contexts[:2]))
        assert conformance.gauge("most_executions") == 1
    loads = conformance.journal("contextCreateFromBinary")
    groups = [struct.unpack("<I4xQQ", load.configs[0][1]) for load in loads]
    assert groups == [(2, 0, 4096), (2, loads[0].created, 4096), (2, 0, 4096)]


async def test_a_composed_context_does_not_lead_the_backends_spill_fill_group(conformance):
    options = HtpOptions(spill_fill=SpillFillGroup("llm", 4096))
    async with aioqnn.Backend(conformance.path, options=options) as backend:
        composed = await backend.create_context(options=options)
        await graphs.add(composed)
        await backend.load(await composed.to_bytes())
    [load] = conformance.journal("contextCreateFromBinary")
    assert struct.unpack("<I4xQQ", load.configs[0][1]) == (2, 0, 4096)


@pytest.mark.parametrize("field", [{"graphs": ["a"]}, {"spill_fill": SpillFillGroup("llm", 1)}])
async def test_a_new_context_refuses_the_options_of_loading(htp, field):
    with pytest.raises(InputError, match=rf"HtpOptions\.{next(iter(field))} .* load\("):
        await htp.create_context(options=HtpOptions(**field))


@pytest.mark.parametrize(
    "field", [{"vtcm_mb": 2}, {"weight_sharing": True}, {"custom": [CustomConfig("graph", b"1")]}]
)
async def test_a_binary_refuses_the_options_of_compiling_unless_they_are_defaults(htp, field):
    binary, options = await graphs.binary(htp, graphs.add), HtpOptions(**field)
    with pytest.raises(InputError, match=rf"already compiled, so HtpOptions\.{next(iter(field))}"):
        await htp.load(binary, options=options)
    async with aioqnn.Backend(options=options) as backend:
        for given in (None, options):
            assert list((await backend.load(binary, options=given)).graphs) == ["add"]


async def test_chosen_graphs_are_named_to_the_backend(conformance, htp):
    binary = await graphs.binary(htp, graphs.add, graphs.matmul)
    async with aioqnn.Backend(conformance.path) as backend:
        await backend.load(binary, options=Options(graphs=["matmul"]))
    [load] = conformance.journal("contextCreateFromBinary")
    assert load.configs == [(5, b"matmul")]


async def test_the_real_libraries_take_their_options(htp, cpu):
    tuned = HtpOptions(vtcm_mb=2, optimization=3, precision="float16", hvx_threads=2)
    for backend, options in ((htp, tuned), (cpu, CpuOptions(use_qmx=False))):
        graph = await graphs.add(await backend.create_context(options=options))
        np.testing.assert_allclose((await graph.execute(FOUR))["y"], [2, 3, 4, 5], atol=1e-2)


async def test_options_reach_the_onnx_compiler(htp, tmp_path):
    models.matmul(path := tmp_path / "model.onnx")
    x, binaries = np.ones((8, 8), np.float32), set()
    for options in (HtpOptions(vtcm_mb=2), HtpOptions(vtcm_mb=4, optimization=3)):
        context = await htp.load(path, options=options)
        assert (await context.graph().execute(x))["y"].shape == (8, 8)
        binaries.add(await context.to_bytes())
    assert len(binaries) == 2
    with pytest.raises(UnsupportedError, match="hvx_threads"):
        await htp.load(path, options=HtpOptions(hvx_threads=2))


@pytest.mark.parametrize("optrace", [True, False])
async def test_optrace_is_turned_on_for_detailed_profiles(conformance, optrace):
    async with aioqnn.Backend(conformance.path, options=HtpOptions(optrace=optrace)) as backend:
        graph = await graphs.add(await backend.create_context())
        await graph.execute(FOUR, profile="detailed")
    sent = {tuple(entry.configs) for entry in conformance.journal("profileSetConfig")}
    assert sent == ({((2, (1).to_bytes(8, "little")),)} if optrace else set())
