"""examples/server.py, driven over loopback by a real client."""

import asyncio
import os
import runpy
import socket

import numpy as np
import pytest
import uvicorn

from aioqnn.cli import demo_models
from tests.conformance.controller import until
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.product.serving import client_for, running_server
from tests.support import models
from tests.support.jaeger import attributes, otlp_receiver
from tests.support.needs import ROOT

TRACE, CLIENT_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.skipif(os.name == "nt", reason="stops the server with a POSIX signal")
async def test_one_trace_runs_from_the_client_to_the_ops():
    edges = demo_models.edge_detector(1)
    with otlp_receiver() as receiver:
        with running_server(OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url) as (url, _):
            async with client_for(url) as client:
                assert list((await client.get("/models")).json()) == ["edges", "spectrogram"]
                response = await client.post(
                    "/models/edges",
                    json={"frame": edges.inputs[0].tolist()},
                    headers={"traceparent": f"00-{TRACE}-{CLIENT_SPAN}-01"},
                )
        spans = {span.span_id: span for span in receiver.spans if span.trace_id.hex() == TRACE}
    expected = edges.reference(edges.inputs[0])
    np.testing.assert_allclose(response.json()["edges"], expected, atol=0.01)

    (span,) = [each for each in spans.values() if attributes(each).get("qnn.op.name") == "sobel"]
    path = []
    while span.parent_span_id in spans:
        span = spans[span.parent_span_id]
        path.append(span.name)
    assert path == ["accelerator", "device", "qnn.execute edges", "POST /models/edges"]
    assert span.parent_span_id.hex() == CLIENT_SPAN


@pytest.fixture
async def served(conformance, tmp_path):  # noqa: F811
    """A client of the app on this loop, whose calls the conformance backend can hold."""
    conformance.mode("blocking-signals")
    model = models.matmul(tmp_path / "model.onnx")
    create_app = runpy.run_path(str(ROOT / "examples/server.py"))["create_app"]
    app = create_app({"urgent": model, "bulk": model}, library=conformance.path, max_requests=2)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        async with client_for(url) as client:
            client.statistics, client.weights = app.state.backend.statistics, model.weights["w"]
            yield client
        conformance.resume()
        server.should_exit = True
        await serving


def post(client, model, tag):
    return asyncio.create_task(client.post(f"/models/{model}", json={"x": [[tag] * 8] * 8}))


async def test_a_disconnect_cancels_its_call_and_no_other(served, conformance):  # noqa: F811
    conformance.hold("execute")
    running = post(served, "bulk", 1)
    await conformance.held("execute")
    waiting = post(served, "bulk", 2)
    await until(lambda: served.statistics().waiting == 1)
    other = post(served, "urgent", 3)
    await conformance.held("execute", 2)

    waiting.cancel()
    await until(lambda: served.statistics().cancelled == 1)
    running.cancel()
    await until(lambda: [call.tag for call in conformance.holding()] == [3])
    conformance.resume()
    np.testing.assert_allclose((await other).json()["y"], np.full((8, 8), 3) @ served.weights, 1e-3)
    assert conformance.executed() == [1, 3]
    totals = (await served.get("/statistics")).json()
    assert (totals["cancelled"], totals["completed"], totals["failed"]) == (2, 1, 0)


async def test_overload_is_503_for_that_model_alone(served, conformance):  # noqa: F811
    conformance.hold("execute", count=1)
    admitted = [post(served, "bulk", tag) for tag in (1, 2)]
    await until(lambda: served.statistics().waiting == 1 and conformance.holding())
    refused = await post(served, "bulk", 3)
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert (await post(served, "urgent", 4)).status_code == 200

    conformance.resume()
    assert [response.status_code for response in await asyncio.gather(*admitted)] == [200, 200]
    assert (await post(served, "bulk", 5)).status_code == 200
    assert sorted(conformance.executed()) == [1, 2, 4, 5]


async def test_a_web_page_is_refused(served):
    for path in "/models", "/docs":
        for headers in {"Origin": "https://site.example"}, {"Host": "localhost.site.example"}:
            assert (await served.get(path, headers=headers)).status_code == 403
        own = {"Origin": str(served.base_url).rstrip("/")}
        assert (await served.get(path, headers=own)).status_code == 200


async def test_a_bad_request_is_explained(served):
    assert "urgent, bulk" in (await served.post("/models/other")).json()["detail"]
    for body, message in {
        '{"x": [[1, 2]]}': "needs shape (8, 8)",
        '{"x": [[1], [1, 2]]}': '"x"',
        '{"x": "cat"}': '"x"',
        '{"image": []}': '"image"',
        r'{"\ud800": 1}': "has no input",
        "null": '"x"',
        "{x": "not JSON",
    }.items():
        response = await served.post("/models/urgent", content=body)
        assert response.status_code == 422, body
        assert message in response.json()["detail"]
