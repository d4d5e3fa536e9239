"""``aioqnn serve`` as it is typed."""

import socket

import numpy as np
import pytest

from aioqnn._serve import server
from aioqnn.cli.parameters import Loading
from aioqnn.cli.served import wanted_models
from tests.cli.conftest import aioqnn  # noqa: F401
from tests.product.serving import client_for
from tests.serve import wire
from tests.serve.running import serving
from tests.support import models, needs


def test_an_option_is_for_all_models_or_for_one():
    options = {
        "priority": ["b:high", "low"],
        "dim": ["batch=1,n:0=2", "a:length=16,64", "b:batch=4"],
        "pad": ["a:ids=1"],
        "fallback": ["b:none"],
        "graph": ["b:main"],
    }
    a, b = wanted_models(["x/a.onnx", "b=y/model.onnx"], Loading(), options)
    assert (a.name, a.graph, b.name, b.path.name, b.graph) == ("a", None, "b", "model.onnx", "main")
    assert [
        [one.arguments[key] for key in ("priority", "dims", "pad", "fallback")] for one in (a, b)
    ] == [
        ["low", {"batch": 1, "n:0": 2, "length": [16, 64]}, {"ids": 1}, "cpu"],
        ["high", {"batch": 4, "n:0": 2}, None, None],
    ]


def test_optimums_export_of_a_sentence_transformer_is_an_embedding_model(tmp_path):
    (tmp_path / "config.json").write_text('{"export_model_type": "transformer"}')
    assert [one.task for one in wanted_models([str(tmp_path)], Loading(), {})] == ["embed"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a/m.onnx", "b/m.onnx"], 'two models are named "m"'),
        (["stats.onnx"], "model=stats.onnx"),
        (["m.onnx", "--priority", "n:high"], 'The models are "m"'),
    ],
)
def test_a_mistake_is_explained(aioqnn, words, message):  # noqa: F811
    done = aioqnn("serve", "--port", 0, *words)
    assert done.status == 2 and message in done.err


def test_a_port_that_is_taken(aioqnn):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = aioqnn("serve", "m.onnx", "--port", taken.getsockname()[1])
    assert done.status == 2 and "--port" in done.err


@pytest.mark.parametrize(
    ("words", "token", "starts"),
    [
        ([], "", True),
        (["--host", "::1"], "", True),
        (["--host", "0.0.0.0"], "", False),
        (["--host", ""], " ", False),
        (["--host", "npu.example.com"], "", False),
        (["--host", "0.0.0.0"], "sesame", True),
        (["--host", "::", "--no-token"], "", True),
    ],
)
def test_another_address_needs_a_token(aioqnn, monkeypatch, words, token, starts):  # noqa: F811
    asked, listen = [], server.listen
    monkeypatch.setattr(
        server, "listen", lambda host, _: asked.append(host) or listen("127.0.0.1", 0)
    )
    monkeypatch.setenv("AIOQNN_SERVE_TOKEN", token)
    done = aioqnn("serve", "missing.onnx", *words)
    if starts:
        assert asked == (words[1:2] or ["127.0.0.1"])
        assert done.status == 3 and "missing.onnx" in done.err  # a failed load ends the server
    else:
        assert (asked, done.status) == ([], 2)
        assert "AIOQNN_SERVE_TOKEN" in done.err and "--no-token" in done.err


@needs.linux("SIGTERM")
async def test_a_model_of_several_sizes_behind_a_token(tmp_path):
    model = models.matmul(tmp_path / "model.onnx", rows="rows")
    options = "--dim", "m:rows=[4]", "--allow-host", "a.example"
    options += "--allow-origin", "https://b.example"
    with serving([f"m={tmp_path / 'model.onnx'}"], *options, AIOQNN_SERVE_TOKEN="a") as (url, _):
        async with client_for(url) as client:
            client.headers.update({"Host": "a.example", "Origin": "https://b.example"})
            assert (await client.get("/v2/models/m")).status_code == 401
            client.headers["Authorization"] = "Bearer a"
            metadata = (await client.get("/v2/models/m")).json()
            request = wire.request({"x": np.eye(3, 8, dtype=np.float32)})
            response = await client.post("/v2/models/m/infer", **request)
    assert [metadata[kind][0]["shape"] for kind in ("inputs", "outputs")] == [[-1, 8], [-1, 8]]
    np.testing.assert_allclose(wire.outputs(response)["y"], model.weights["w"][:3], atol=1e-3)
