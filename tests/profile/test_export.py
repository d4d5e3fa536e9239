"""Spans that leave the process: to a real Jaeger, and by OTLP."""

import os
import subprocess
import sys

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import aioqnn
from aioqnn.profile import Profile
from tests.profile.test_csv import FINALIZE, HEADER, RUN
from tests.support import models
from tests.support.jaeger import attributes, otlp_receiver, running_jaeger


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with running_jaeger(tmp_path_factory.mktemp("jaeger")) as jaeger:
        yield jaeger


def read_back(jaeger, telemetry, root):
    """Each span as Jaeger has it, with the names of its ancestors, once it is known to nest."""
    telemetry.provider.force_flush()
    trace_id = root.context.trace_id
    sent = [span for span in telemetry.spans if span.context.trace_id == trace_id]
    trace = jaeger.trace(trace_id, len(sent))
    assert not trace["warnings"]
    by_id = {span["spanID"]: span for span in trace["spans"]}

    def path(span):
        assert not span["warnings"]
        if not span["references"]:
            return [span["operationName"]]
        parent = by_id[span["references"][0]["spanID"]]
        assert parent["startTime"] <= span["startTime"]
        assert span["startTime"] + span["duration"] <= parent["startTime"] + parent["duration"]
        return [*path(parent), span["operationName"]]

    return [(path(s), {tag["key"]: tag["value"] for tag in s["tags"]}) for s in by_id.values()]


async def traced_call(telemetry, model):
    async with aioqnn.Backend(profile="detailed", tracing=telemetry.tracing()) as backend:
        graph = (await backend.load(model, name="cnn")).graph()
        with telemetry.tracer.start_as_current_span("request"):
            return (await graph.execute(model.sample())).profile


async def test_jaeger_has_a_trace_from_the_callers_span_to_the_ops(jaeger, telemetry, tmp_path):
    telemetry.provider.add_span_processor(BatchSpanProcessor(jaeger.exporter()))
    profile = await traced_call(telemetry, models.qdq_cnn(tmp_path / "m.onnx"))
    spans = read_back(jaeger, telemetry, telemetry.one("request"))
    [conv] = (tags for path, tags in spans if path[-1] == "conv1")
    assert (conv["qnn.op.type"], conv["qnn.timing"]) == ("Conv2d", "estimated")
    ops = [(path, tags) for path, tags in spans if "qnn.op.name" in tags]
    assert {tuple(path[:-1]) for path, _ in ops} == {
        ("request", "qnn.execute cnn", "device", "accelerator")
    }
    assert sum(int(tags["qnn.op.cycles"]) for _, tags in ops) == profile.cycles


def test_jaeger_shows_a_public_capture_without_a_warning(jaeger, telemetry, resnet_csv):
    telemetry.provider.add_span_processor(BatchSpanProcessor(jaeger.exporter()))
    Profile.load(resnet_csv).emit_spans(telemetry.tracing())
    finalize, *runs = (read_back(jaeger, telemetry, s) for s in telemetry.spans if not s.parent)
    assert [sum("qnn.op.name" in tags for _, tags in run) for run in runs] == [79] * 5
    assert ["QNN (finalize) time", "Graph Optimizations"] in [path[1:] for path, _ in finalize]


async def test_otlp_carries_typed_attributes(telemetry, tmp_path):
    with otlp_receiver() as receiver:
        exporter = OTLPSpanExporter(f"{receiver.url}/v1/traces")
        telemetry.provider.add_span_processor(BatchSpanProcessor(exporter))
        profile = await traced_call(telemetry, models.qdq_cnn(tmp_path / "m.onnx"))
        telemetry.provider.shutdown()
    by_name = {span.name: span for span in receiver.spans}
    assert by_name["qnn.execute cnn"].parent_span_id == by_name["request"].span_id
    assert attributes(by_name["qnn.execute cnn"])["qnn.emulated"] is True
    ops = [
        attributes(s) for s in receiver.spans if s.parent_span_id == by_name["accelerator"].span_id
    ]
    assert [(op["qnn.op.name"], op["qnn.op.cycles"]) for op in ops] == [
        (op.name, op.cycles) for op in profile.ops
    ]


def test_the_command_exports_a_long_capture_whole(tmp_path):
    (tmp_path / "long.csv").write_text(f"{HEADER}\n{FINALIZE}{RUN * 600}", "utf-8")
    with otlp_receiver() as receiver:
        subprocess.run(
            [sys.executable, "-m", "aioqnn", "profile", tmp_path / "long.csv"],
            env=os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url},
            capture_output=True,
            check=True,
        )
    assert sum(span.name == "Input" for span in receiver.spans) == 600
    assert len({span.trace_id for span in receiver.spans}) == 601
