"""What the commands export, and ``OTEL_*`` settings that they cannot follow."""

import os

import numpy as np
import pytest

from aioqnn.cli import otel_settings
from tests.product.processes import python
from tests.product.serving import client_for
from tests.serve import wire
from tests.serve.running import serving
from tests.support import models, needs
from tests.support.jaeger import otlp_receiver

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
WRONG = {
    "OTEL_PROPAGATORS": "TraceContext,b3,",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
    "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "10s",
    "OTEL_TRACES_EXPORTER": "jager",
    "OTEL_TRACES_SAMPLER_ARG": "2",
    "OTEL_BSP_SCHEDULE_DELAY": "-1",
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "9999",
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
    "OTEL_METRIC_EXPORT_INTERVAL": "0",
    "OTEL_METRICS_EXEMPLAR_FILTER": "some",
    "OTEL_PYTHON_TRACER_PROVIDER": "mine",
}


@needs.linux("SIGTERM")
async def test_serve_warns_of_wrong_settings_and_exports_no_value_or_path(tmp_path, capfd):
    (folder := tmp_path / "private-folder").mkdir()
    ids = (np.int64, (2,))
    nodes = [models.node("Add", "n n", "twice")]
    model = models.build(folder / "m.onnx", nodes, {"n": ids}, {"twice": ids})
    with otlp_receiver() as receiver:
        settings = WRONG | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_METRICS_EXPORTER": "otlp, console",
            "OTEL_TRACES_SAMPLER": "traceidratio",
            "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "process",
            "OTEL_PYTHON_METER_PROVIDER": "",
        }
        with serving([model.path], "--no-verify", **settings) as (url, _):
            request = wire.request({"n": np.array([4111111111111111, 1])})
            request["headers"]["traceparent"] = f"00-{TRACE}-00f067aa0ba902b7-01"
            async with client_for(url) as client:
                assert (await client.post("/v2/models/m/infer", **request)).status_code == 400
    said = capfd.readouterr().err
    assert [name for name in WRONG if name not in said] == []
    assert "Traceback" not in said and receiver.metrics
    traced = {span.name: span for span in receiver.spans if span.trace_id.hex() == TRACE}
    assert traced["qnn.execute m"].status.message == "InputError"
    assert "process.pid" in said  # the console has the resource
    for private in "4111111111111111", "private-folder", "process.command", "executable.path":
        assert private not in f"{receiver.spans} {receiver.metrics} {said}"


def test_a_failed_demo_exports_no_text_of_its_error(tmp_path):
    library = str(tmp_path / "private-folder" / "libQnnHtp.so")
    with otlp_receiver() as receiver:
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        done = python("-m", "aioqnn", "demo", "--backend", library, **settings)
    assert "private-folder" in done.stderr
    (span,) = receiver.spans
    assert (span.status.message, list(span.events)) == ("BackendNotFoundError", [])
    assert "private-folder" not in str(span)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"OTEL_TRACES_EXPORTER": "jager"}, "The choices are: console"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "pip install"),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
    ],
)
def test_an_exporter_that_is_missing_stops_no_command(
    aioqnn, matmul, monkeypatch, settings, message
):
    monkeypatch.setattr("aioqnn.cli.telemetry._OTLP_EXPORTERS", {"grpc": "absent"})
    monkeypatch.setattr("aioqnn.cli.telemetry._PACKAGES", {"absent": "a-package"})
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    done = aioqnn("bench", matmul.path, "--seconds", 0)
    assert done.status == 0
    assert message in done.err and "trace_id" not in done.err


def test_a_small_queue_needs_no_batch_size(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OTEL_BSP_MAX_QUEUE_SIZE": "100"})
    otel_settings.drop_invalid()
    assert os.environ["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] == "100"


def test_an_unknown_provider_stops_no_backend():
    program = """if True:
        import asyncio, aioqnn
        async def main():
            async with aioqnn.Backend() as backend:
                print(backend.info.name)
        asyncio.run(main())"""
    unknown = dict.fromkeys(("OTEL_PYTHON_TRACER_PROVIDER", "OTEL_PYTHON_METER_PROVIDER"), "mine")
    assert python("-c", program, **unknown).stdout.splitlines()[-1] == "htp"
