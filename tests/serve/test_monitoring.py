"""Watching a server: /metrics, ``aioqnn top``, and what Triton's tools read."""

import ast
import asyncio
import json
import re
import shlex
import socket
import subprocess
import sys

import httpx
import numpy as np
import onnx
import pytest

from aioqnn._serve.endpoint import Endpoint, Site
from tests.cli.conftest import aioqnn  # noqa: F401
from tests.conformance.controller import block_until
from tests.product.processes import environment
from tests.profile.conftest import Telemetry
from tests.serve import wire
from tests.serve.running import serving
from tests.support import needs

X = np.ones((8, 8), np.float32)
NOTED = {"names": "{0: 'person', 1: \"l'été\"}", "stride": "32"}
TOKEN = "open sesame"


@pytest.fixture(scope="module")
def server(matmul, tmp_path_factory):
    """The real command, with a token, after five calls and one that timed out."""
    model, path = onnx.load(matmul), tmp_path_factory.mktemp("noted") / "camera.onnx"
    onnx.helper.set_model_props(model, NOTED)
    onnx.save(model, path)
    with (
        serving([path], "--no-verify", "--performance", "balanced", AIOQNN_SERVE_TOKEN=TOKEN) as (
            url,
            _,
        ),
        httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False
        ) as client,
    ):
        for _ in range(5):
            client.post("/v2/models/camera/infer", **wire.request({"x": X})).raise_for_status()
        late = {"name": "x", "datatype": "FP32", "shape": [8, 8], "data": X.tolist()}
        body = {"inputs": [late], "parameters": {"timeout": 1}}
        assert client.post("/v2/models/camera/infer", json=body).status_code == 504
        client.url = url
        yield client


def test_promtool_accepts_the_metrics(server):
    text = server.get("/metrics").text
    assert re.search(r'^qnn_calls_total\{.*qnn_model="camera".*"ok".*\} 5\.0$', text, re.MULTILINE)
    assert server.get("/metrics", headers={"Authorization": ""}).status_code == 401
    promtool = needs.program("promtool", "install Debian's prometheus")
    done = subprocess.run(
        [promtool, "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (done.returncode, done.stderr.strip()) == (0, "")


def test_tritons_tools_find_what_they_read(server):
    [model] = server.get("/v2/models/camera/stats").json()["model_stats"]
    stats = model["inference_stats"]
    stages = "queue", "compute_input", "compute_infer", "compute_output"
    for name in ("success", *stages):
        assert stats[name]["count"] == 5
    assert stats["cache_hit"] == stats["cache_miss"] == {"count": 0, "ns": 0}
    times = [stats[name]["ns"] for name in stages]
    assert min(times) > 0 and sum(times) < stats["success"]["ns"]
    config = server.get("/v2/models/camera/config").json()
    assert ast.literal_eval(config["parameters"]["metadata"]["string_value"]) == NOTED


def test_top_for_scripts(server, aioqnn, monkeypatch):  # noqa: F811
    monkeypatch.delenv("AIOQNN_SERVE_TOKEN", raising=False)
    done = aioqnn("top", server.url, "--once")
    assert done.status == 2 and "AIOQNN_SERVE_TOKEN" in done.err
    monkeypatch.setenv("AIOQNN_SERVE_TOKEN", TOKEN)
    server.post("/v2/models/camera/infer", **wire.request({"x": X})).raise_for_status()
    activity = json.loads(aioqnn("top", server.url, "--json").out)
    camera = activity["models"]["camera"]
    assert activity["performance"] == "balanced"
    assert (camera["timeouts"], camera["waiting"], camera["host_time"]) == (1, 0, 0)
    assert 0 < camera["p50"] <= camera["p99"] and 0 < camera["device_share"] < 1
    assert "calls/s" in aioqnn("top", server.url.removeprefix("http://"), "--once").out
    assert "not as this version" in aioqnn("top", f"{server.url}/v2").err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = aioqnn("top", f"127.0.0.1:{closed.getsockname()[1]}")
    assert done.status == 5 and "does not answer" in done.err


@needs.linux("tmux")
def test_top_follows_the_server_in_a_terminal(server, tmp_path_factory):
    program, path = needs.program("tmux", "install tmux"), tmp_path_factory.mktemp("t") / "s"

    def tmux(*words):
        command = [program, "-f", "/dev/null", "-S", path, *words]
        variables = environment(AIOQNN_SERVE_TOKEN=TOKEN)
        return subprocess.run(command, env=variables, text=True, capture_output=True).stdout

    def shows(pattern):
        block_until(lambda: re.search(pattern, tmux("capture-pane", "-p")), pattern)

    top = shlex.join([sys.executable, "-m", "aioqnn", "top", server.url, "--interval", "0.1"])
    tmux("new-session", "-d", "-x", "80", "-y", "12", f"trap : INT; {top}; echo status $?; cat")
    try:
        shows(r"(?s)model +calls/s .* timeouts\ncamera .* of 1\nCtrl-C")
        late = {"name": "x", "datatype": "FP32", "shape": [8, 8], "data": X.tolist()}
        server.post(
            "/v2/models/camera/infer", json={"inputs": [late], "parameters": {"timeout": 1}}
        )
        shows(r"camera .* of 2\n")
        tmux("send-keys", "C-c")
        shows(r"\A\s*(\^C)?status 0\s*\Z")  # the screen is as it was
    finally:
        tmux("kill-server")


async def test_a_client_whose_call_timed_out_learns_who_held_the_device(serve, conformance):
    client = await serve()
    conformance.hold("execute", 1)
    holder = asyncio.create_task(client.post("/v2/models/bulk/infer", **wire.request({"x": X})))
    [held] = await conformance.held()
    late = {"name": "x", "datatype": "FP32", "shape": [8, 8], "data": X.tolist()}
    answer = await client.post(
        "/v2/models/bulk/infer", json={"inputs": [late], "parameters": {"timeout": 5000}}
    )
    assert answer.status_code == 504 and "held by other calls to bulk" in answer.json()["error"]
    models = (await client.get("/activity")).json()["models"]
    assert (models["bulk"]["running"], models["urgent"]["device_share"]) == (1, 0)
    assert models["bulk"]["device_share"] > 0
    held.release()
    await holder


async def test_the_http_span_has_the_requests_path_and_scheme():
    class Answering(Endpoint):
        async def _respond(self, *_):
            return 200

    telemetry = Telemetry()
    scope = {"type": "http", "path": "/v1/embeddings", "scheme": "http", "headers": []}
    await Answering(Site(None, None, None, telemetry.tracer))(scope, None, None)
    attributes = telemetry.one("POST /v1/embeddings").attributes
    assert (attributes["url.path"], attributes["url.scheme"]) == ("/v1/embeddings", "http")
