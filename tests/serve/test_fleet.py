"""examples/fleet as it is: nginx before two servers, with a Jaeger."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anyio
import httpx
import numpy as np
import psutil
from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from tests.conformance import Conformance
from tests.conformance.build import install
from tests.product.processes import environment
from tests.product.serving import client_for
from tests.serve import wire
from tests.support import needs
from tests.support.jaeger import running_jaeger

pytestmark = needs.linux("nginx and bash")

INFER = "/v2/models/matmul/infer"
# Each device keeps its first call until that is aborted.
DEVICE = 'conformance.mode("blocking-signals"); conformance.hold("execute", count=1)'


@contextmanager
def fleet(*arguments, **variables):
    """Gives the ports of the gateway and the two servers, and the script's process."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [probe.getsockname()[1] for probe in probes]
    variables["PORTS"] = " ".join(map(str, ports))
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["bash", needs.ROOT / "examples/fleet/start.sh", *arguments]
    with psutil.Popen(command, env=environment(**variables), stdout=subprocess.DEVNULL) as script:
        try:
            yield ports, script
        except BaseException:
            for process in [*script.children(recursive=True), script]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
        script.terminate()
        assert script.wait(60) == 0


async def eventually(condition):
    with anyio.fail_after(120):
        while True:
            with suppress(httpx.ConnectError):
                if await condition():
                    return
            await asyncio.sleep(0.05)


async def test_the_gateway_runs_a_slow_call_on_one_device(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    nginx = needs.program("nginx", "install Debian's nginx-light")
    asked = []

    async def never_answer(reader, writer):
        asked.append(await reader.readline())
        await reader.read()
        writer.close()

    async def is_listening():
        return (await client.get("/no-device")).status_code == 404

    text = (needs.ROOT / "examples/fleet/nginx.conf").read_text()
    assert int(re.search(r"proxy_read_timeout (\d+)m;", text)[1]) >= 60
    text = re.sub(r"(timeout \d+)m;", r"\g<1>0ms;", text)  # each minute lasts 10 ms
    async with (
        await asyncio.start_server(never_answer, "127.0.0.1", 0) as first,
        await asyncio.start_server(never_answer, "127.0.0.1", 0) as second,
    ):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            ports = [each.getsockname()[1] for each in (probe, *first.sockets, *second.sockets)]
        text = re.sub(r":800(\d)\b", lambda found: f":{ports[int(found[1])]}", text)
        (tmp_path / "nginx.conf").write_text(text)
        with psutil.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as gateway:
            try:
                async with client_for(f"http://127.0.0.1:{ports[0]}") as client:
                    await eventually(is_listening)
                    answer = await client.post(INFER, content=b"{}")
            finally:
                gateway.terminate()
    assert answer.json() == {"error": "no device answered."} and len(asked) == 1


async def test_a_fleet(matmul, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    needs.program("nginx", "install Debian's nginx-light")
    device = Conformance(install(tmp_path))

    async def ask(tag, **headers):
        x = np.full((8, 8), tag, np.float32)
        request = wire.request({"x": x})
        request["headers"] |= headers
        y = wire.outputs(await client.post(INFER, **request))["y"]
        np.testing.assert_allclose(y, x @ matmul.weights["w"], atol=1e-2)

    async def ready():
        paths = (f"http://127.0.0.1:{port}/v2/health/ready" for port in ports)
        return all([(await client.get(path)).is_success for path in paths])

    async def busy():
        """The ports of the servers that have a call on the device."""
        paths = {port: f"http://127.0.0.1:{port}/v2/models/stats" for port in ports[1:]}
        totals = {port: (await client.get(path)).json() for port, path in paths.items()}
        return [port for port in totals if totals[port]["backend"]["running"]]

    async def idle():
        return not await busy()

    async def keep_asking(first):
        for tag in range(first, first + 10):
            await ask(tag)

    with running_jaeger(tmp_path) as jaeger:
        settings = device.environment(DEVICE) | {
            "OTEL_TRACES_EXPORTER": "zipkin",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": jaeger.zipkin_url,
            "OTEL_BSP_SCHEDULE_DELAY": "600000",  # so only the export after SIGTERM sends them
            "AIOQNN_PROFILE": None,
        }
        tracers = TracerProvider()
        tracers.add_span_processor(SimpleSpanProcessor(jaeger.exporter()))
        options = "--backend", device.path, "--no-verify"
        with fleet(os.fspath(matmul), *options, **settings) as (ports, script):
            async with client_for(f"http://127.0.0.1:{ports[0]}") as client:
                await eventually(ready)

                for foreign in {"Host": "site.example"}, {"Origin": "https://site.example"}:
                    assert (await client.get("/v2", headers=foreign)).status_code == 403

                # A hang-up reaches the device, where nothing else would end the call.
                call = asyncio.create_task(ask(1))
                await eventually(busy)
                (survivor,) = await busy()
                call.cancel()
                await eventually(idle)

                # The other server dies with at least its first call unanswered.
                (doomed,) = set(ports[1:]) - {survivor}

                async def is_holding():
                    return doomed in await busy()

                with tracers.get_tracer("test").start_as_current_span("client") as span:
                    propagate.inject(parent := {})
                    # Only a model's first calls are sure to be profiled in detail.
                    traced = asyncio.create_task(ask(2, **parent))
                    load = asyncio.gather(traced, *map(keep_asking, range(0, 40, 10)))
                    await eventually(is_holding)
                    (process,) = (one for one in script.children() if str(doomed) in one.cmdline())
                    process.kill()
                    await load

                # Past nginx's own limit and its buffer, the refusal is still the server's.
                large = await client.post(INFER, content=bytes(5 << 20), headers={wire.LENGTH: "0"})
                assert "5242880 bytes" in large.json()["error"]
        trace = jaeger.trace(span.get_span_context().trace_id, 6)

    spans = {each["spanID"]: each for each in trace["spans"]}
    (span,) = (each for each in spans.values() if each["operationName"] == "matmul")
    path = []
    while span["references"]:
        span = spans[span["references"][0]["spanID"]]
        path.append(span["operationName"])
    assert path == ["accelerator", "device", "qnn.execute matmul", f"POST {INFER}", "client"]
