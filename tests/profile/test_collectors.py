"""What a collector is told of us, and what one that does not answer costs."""

import os
import socket
import subprocess
import sys

import aioqnn
from aioqnn._telemetry.recorder import Recorder
from tests.profile.captures import runs_of
from tests.profile.test_csv import HEADER, RUN


async def test_the_scope_has_our_version(telemetry):
    runs_of({"a": 1}).emit_spans(telemetry.tracing())
    recorder = Recorder(
        telemetry.tracing(), backend="htp", soc=None, emulated=True, gauges=lambda: (0, 0, 0.0)
    )
    with recorder.operation("load", "model"):
        pass
    recorder.close()
    [resource] = telemetry._reader.get_metrics_data().resource_metrics
    scopes = [one.scope for one in resource.scope_metrics]
    scopes += [span.instrumentation_scope for span in telemetry.spans]
    assert {(scope.name, scope.version) for scope in scopes} == {("aioqnn", aioqnn.__version__)}


def test_a_silent_collector_is_given_up_on_and_delays_no_report(tmp_path):
    (tmp_path / "long.csv").write_text(f"{HEADER}\n{RUN * 600}", "utf-8")
    with socket.create_server(("127.0.0.1", 0)) as collector:
        endpoint = f"http://127.0.0.1:{collector.getsockname()[1]}"
        with subprocess.Popen(
            [sys.executable, "-m", "aioqnn", "profile", "long.csv", "--html", "page.html"],
            cwd=tmp_path,
            env=os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as command:
            collector.settimeout(200)
            with collector.accept()[0]:
                assert (tmp_path / "page.html").exists()
                assert "3,000 spans were not exported" in command.communicate()[1]
    assert command.returncode == 0
