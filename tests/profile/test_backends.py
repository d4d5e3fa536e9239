"""Profiles and spans of real calls: HTP's cycles and CPU's microseconds."""

import asyncio
import json

import numpy as np
import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode

import aioqnn
from aioqnn.cli.app import invoke
from aioqnn.profile import Profile
from tests.conformance.controller import Event
from tests.profile.conftest import Telemetry
from tests.support import models, needs

QNN_TYPES = ["Tanh", "Softmax", "Sigmoid", "ElementWiseExp"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.chain(tmp_path_factory.mktemp("model") / "net.onnx", ops=4)


async def test_htp_ops_have_onnx_names_and_cycles_that_add_up(telemetry, model):
    async with aioqnn.Backend(profile="detailed", tracing=telemetry.tracing()) as backend:
        graph = (await backend.load(model)).graph()
        with telemetry.tracer.start_as_current_span("request"):
            profile = (await graph.execute(model.sample(), priority="high")).profile
    assert [op.name for op in profile.ops] == ["Input", *model.nodes, "Output"]
    assert [op.type for op in profile.ops] == [None, *QNN_TYPES, None]
    assert sum(op.cycles for op in profile.ops) == profile.cycles > 0
    [accelerator_time] = (event.value for event in profile.events if event.type == 3004)
    assert sum(op.duration for op in profile.ops) == pytest.approx(accelerator_time / 1e6)

    [call] = telemetry.children(telemetry.one("request"))
    assert call.name == "qnn.execute net"
    assert dict(call.attributes) == {
        "qnn.backend": "htp",
        "qnn.model": "net",
        "qnn.graph": graph.name,
        "qnn.soc": profile.soc,
        "qnn.emulated": True,
        "qnn.priority": "high",
        "qnn.outcome": "ok",
    }
    queue, device = telemetry.children(call)
    assert (queue.name, device.name, queue.end_time) == ("queue", "device", device.start_time)
    [accelerator] = telemetry.children(device)
    assert accelerator.end_time - accelerator.start_time == accelerator_time * 1000
    assert [
        (span.name, span.attributes.get("qnn.op.type"), span.attributes["qnn.op.cycles"])
        for span in telemetry.op_spans()
    ] == [(op.name, op.type, op.cycles) for op in profile.ops]
    telemetry.assert_nested()


async def test_cpu_ops_of_a_composed_graph_have_types_and_measured_times(telemetry):
    library = needs.old_sdk() / "libQnnCpu.so"
    async with aioqnn.Backend(library, profile="detailed", tracing=telemetry.tracing()) as backend:
        builder = (await backend.create_context(name="net")).builder("main")
        shape = (256, 256), np.float32
        x, product, y = (
            builder.input("x", *shape),
            builder.tensor("p", *shape),
            builder.output("y", *shape),
        )
        builder.node("MatMul", [x, x], [product], name="square")
        builder.node("Tanh", [product], [y], name="_squash")
        graph = await builder.finalize()
        profile = (await graph.execute(np.ones(*shape))).profile
    assert [(op.name, op.type, op.cycles, op.estimated) for op in profile.ops] == [
        ("square", "MatMul", None, False),
        ("_squash", "Tanh", None, False),
    ]
    square = telemetry.one("square")
    assert square.attributes["qnn.timing"] == "measured"
    assert square.end_time - square.start_time == pytest.approx(profile.ops[0].duration * 1e9)
    assert telemetry.one("qnn.finalize net").attributes["qnn.outcome"] == "ok"
    telemetry.assert_nested()


async def test_concurrent_requests_never_mix(telemetry, model):
    async def request(graph, number):
        with telemetry.tracer.start_as_current_span(f"request {number}"):
            return (await graph.execute(model.sample())).profile

    async with aioqnn.Backend(profile="detailed", tracing=telemetry.tracing()) as backend:
        graph = (await backend.load(model)).graph()
        profiles = await asyncio.gather(*(request(graph, number) for number in range(64)))
    assert len({profile.cycles for profile in profiles}) > 32
    for number, profile in enumerate(profiles):
        trace_id = telemetry.one(f"request {number}").context.trace_id
        ops = [span for span in telemetry.op_spans() if span.context.trace_id == trace_id]
        assert [op.attributes["qnn.op.cycles"] for op in ops] == [op.cycles for op in profile.ops]
    telemetry.assert_nested()


@pytest.mark.parametrize(
    ("level", "records", "ops", "spans"),
    [
        ("off", True, None, {"queue", "device"}),
        ("basic", True, 0, {"queue", "device", "accelerator"}),
        ("sampled", True, 6, {"queue", "device", "accelerator", "Input"}),
        ("sampled", False, None, set()),
        ("detailed", False, 6, set()),
    ],
)
async def test_levels(model, level, records, ops, spans):
    telemetry = Telemetry() if records else Telemetry(sampler=ALWAYS_OFF)
    async with aioqnn.Backend(profile=level, tracing=telemetry.tracing()) as backend:
        profile = (await (await backend.load(model)).graph().execute(model.sample())).profile
    assert (profile and len(profile.ops)) == ops
    names = {span.name for span in telemetry.spans}
    assert names & {"queue", "device", "accelerator", "Input"} == spans


async def test_a_load_shows_its_stages_and_whether_the_cache_had_it(telemetry, tmp_path):
    model = models.matmul(tmp_path / "net.onnx", seed=8128)
    async with aioqnn.Backend(profile="detailed", tracing=telemetry.tracing()) as backend:
        profiles = [(await backend.load(model)).profile for _ in range(2)]
        with pytest.raises(aioqnn.ModelError):
            await backend.load(b"not a model", name="broken")
    assert [profile.cache for profile in profiles] == ["miss", "hit"]
    assert ["compile" in [e.name for e in profile.events] for profile in profiles] == [True, False]
    miss, hit = telemetry.named("qnn.load net")
    assert (miss.attributes["qnn.cache"], hit.attributes["qnn.cache"]) == ("miss", "hit")
    assert {"compile", "device"} <= {span.name for span in telemetry.children(miss)}
    assert telemetry.one("qnn.load broken").attributes["error.type"] == "ModelError"
    telemetry.assert_nested()


async def test_metrics_of_real_calls(telemetry, model):
    async with aioqnn.Backend(tracing=telemetry.tracing()) as backend:
        graph = (await backend.load(model)).graph()
        await asyncio.gather(*(graph.execute(model.sample()) for _ in range(10)))
    metrics = telemetry.metrics()
    assert {name: metric.unit for name, metric in metrics.items()} == {
        "qnn.execute.duration": "s",
        "qnn.queue.duration": "s",
        "qnn.operation.duration": "s",
        "qnn.device.busy_time": "s",
        "qnn.calls": "{call}",
        "qnn.calls.waiting": "{call}",
        "qnn.calls.running": "{call}",
    }
    point = {name: metric.data.data_points[0] for name, metric in metrics.items()}

    def seconds(spans):
        return pytest.approx(sum(s.end_time - s.start_time for s in spans) / 1e9, abs=1e-4)

    calls = telemetry.named("qnn.execute net")
    queues, devices = zip(*map(telemetry.children, calls), strict=True)
    assert (point["qnn.calls"].value, point["qnn.execute.duration"].count) == (10, 10)
    assert point["qnn.execute.duration"].sum == seconds(calls)
    assert point["qnn.execute.duration"].explicit_bounds[:3] == (1e-5, 2.5e-5, 5e-5)
    assert point["qnn.queue.duration"].sum == seconds(queues)
    assert point["qnn.device.busy_time"].value == seconds(devices)


async def test_held_calls_show_in_gauges_and_their_ends_in_spans(telemetry, model, conformance):
    async with aioqnn.Backend(conformance.path, tracing=telemetry.tracing()) as backend:
        graph = (await backend.load(model)).graph()
        conformance.hold("execute")
        running, waiting = (asyncio.create_task(graph.execute(model.sample())) for _ in range(2))
        [held] = await conformance.held("execute")
        metrics = telemetry.metrics()
        gauges = [metrics[f"qnn.calls.{name}"] for name in ("waiting", "running")]
        assert [gauge.data.data_points[0].value for gauge in gauges] == [1, 1]

        waiting.cancel()
        with pytest.raises(aioqnn.TimedOutError):
            await graph.execute(model.sample(), timeout=0.01)
        held.release(status=1100)
        with pytest.raises(aioqnn.ExecutionError):
            await running
        with pytest.raises(aioqnn.InputError):
            await graph.execute({})
    assert [
        (span.attributes["qnn.outcome"], span.attributes.get("error.type"), span.status.status_code)
        for span in telemetry.named("qnn.execute net")
    ] == [
        ("cancelled", None, StatusCode.UNSET),
        ("timeout", "TimedOutError", StatusCode.ERROR),
        ("error", "ExecutionError", StatusCode.ERROR),
        ("error", "InputError", StatusCode.ERROR),
    ]


async def test_timestamps_and_objects_come_through(telemetry, model, conformance, tmp_path):
    """No library on x86 gives either, so the conformance backend does."""
    ops = [Event(name, 404, 1, 5, timestamp=at) for name, at in (("a", 1010), ("b", 1040))]
    conformance.delay("execute", 0.001)
    conformance.script_profile(
        [
            Event("all", 400, 1, 60, timestamp=1000, children=ops),
            Event("trace", 600, 5, data=b"\x00optrace", file_name="trace.bin"),
        ]
    )
    async with aioqnn.Backend(conformance.path, tracing=telemetry.tracing()) as backend:
        graph = (await backend.load(model)).graph()
        profile = (await graph.execute(model.sample(), profile="detailed")).profile
    assert telemetry.one("b").start_time - telemetry.one("a").start_time == 30_000
    assert [path.read_bytes() for path in profile.save_objects(tmp_path)] == [b"\x00optrace"]


def test_the_command_profiles_a_model_and_compare_reads_its_output(model, tmp_path, capsys):
    assert invoke(["profile", str(model.path), "--runs", "5", "--json"]) == 0
    saved = tmp_path / "saved.json"
    saved.write_text(capsys.readouterr().out)
    summary = json.loads(saved.read_text())["summary"]
    assert (summary["runs"], summary["emulated"]) == (5, True)
    assert {row["type"] for row in summary["types"]} == {*QNN_TYPES, None}
    assert [part.operation for part in Profile.load(saved).setup] == ["load"]
    assert invoke(["compare", str(saved), str(saved)]) == 0
    assert "Nothing got slower.\nEmulator timings" in capsys.readouterr().out


@pytest.mark.parametrize("dispatcher", ["c", "python"])
async def test_a_call_past_the_op_budget_keeps_its_stages_and_counts_its_ops(
    telemetry, model, dispatcher, monkeypatch
):
    monkeypatch.setenv("AIOQNN_DISPATCH", dispatcher)
    tracing = telemetry.tracing(op_spans_per_second=0)
    async with aioqnn.Backend(profile="detailed", tracing=tracing) as backend:
        graph = (await backend.load(model)).graph()
        for index, level in enumerate(["detailed", "detailed", "basic"]):
            with telemetry.tracer.start_as_current_span(f"request {index}"):
                await graph.execute(model.sample(), profile=level)
    found = []
    for index in range(3):
        [call] = telemetry.children(telemetry.one(f"request {index}"))
        _, device = telemetry.children(call)
        [accelerator] = telemetry.children(device)
        assert telemetry.children(accelerator) == []
        found.append((set(device.attributes), accelerator.attributes.get("qnn.ops.omitted")))
    assert found[0] == found[1]
    assert [omitted for _, omitted in found] == [6, 6, None]
