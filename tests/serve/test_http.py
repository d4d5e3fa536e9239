"""Limits, odd senders and the token."""

import asyncio
import gzip
import json
import threading

import numpy as np

from aioqnn._serve import bodies
from aioqnn._serve.oip import answers, parsing
from tests.conformance import until
from tests.serve import wire

INFER = "/v2/models/bulk/infer"
X = np.eye(8, dtype=np.float32)


async def answer_to_half(client, headers, start=b""):
    """The status that a request gets whose body never ends."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.port)
    writer.write(f"POST {INFER} HTTP/1.1\r\nHost: here\r\n{headers}\r\n\r\n".encode() + start)
    line = await reader.readline()
    writer.close()
    await writer.wait_closed()
    return int(line.split()[1])


async def test_too_much_is_refused_before_it_is_read(serve):
    client = await serve(body=4000, json=1000)
    for headers, start in (
        (f"Content-Length: 4001\r\n{wire.LENGTH}: 10", b""),
        (f"Content-Length: 2000\r\n{wire.LENGTH}: 1001", b""),
        ("Content-Length: 1001", b""),
        ("Transfer-Encoding: chunked", b"3e9\r\n" + bytes(1001) + b"\r\n"),
        (f"Transfer-Encoding: chunked\r\n{wire.LENGTH}: 0", b"fa1\r\n" + bytes(4001) + b"\r\n"),
    ):
        assert await answer_to_half(client, headers, start) == 413, headers


async def test_bad_encodings_and_lengths(serve):
    client = await serve(body=4000, json=1000)
    zipped, whole = {"Content-Encoding": "gzip"}, gzip.compress(b"{}")
    for content, headers, status, message in (
        (gzip.compress(bytes(1001)), zipped, 413, "JSON is over"),
        (gzip.compress(bytes(1 << 20)), zipped | {wire.LENGTH: "0"}, 413, "--max-body"),
        (whole[:-1], zipped, 400, "whole stream"),
        (whole + whole, zipped, 400, "whole stream"),
        (b"{}", zipped, 400, "not valid gzip"),
        (b"{}", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        (b"{}", {wire.LENGTH: "-1"}, 400, "number of bytes"),
        (b"{}", {wire.LENGTH: "3"}, 400, "JSON alone"),
        (rb'{"inputs": [{"name": "\ud800"}]}', {}, 400, "no input"),
    ):
        response = await client.post(INFER, content=content, headers=headers)
        assert (response.status_code, message in response.json()["error"]) == (status, True), (
            message
        )
    assert "error" in (await client.get(INFER)).json()


async def test_no_long_string_is_written_back(serve):
    client, long = await serve(), "é" * 100_000
    for request, message in ({"id": long}, "1024"), ({"inputs": [{"name": long}]}, "no input"):
        response = await client.post(INFER, json=request)
        assert message in response.json()["error"] and len(response.content) < 10_000


async def test_a_slow_sender_and_one_that_leaves_lose_their_places(serve):
    client = await serve(seconds=0.05)
    assert await answer_to_half(client, "Content-Length: 100", b"{") == 408
    _, writer = await asyncio.open_connection("127.0.0.1", client.port)
    writer.write(f"POST {INFER} HTTP/1.1\r\nHost: here\r\nContent-Length: 9\r\n\r\n".encode())
    writer.close()
    _, model = client.catalog
    await until(lambda: model.counts.total() == 2)
    assert model.in_flight == 0


async def test_a_body_in_chunks_and_one_with_no_json(serve, matmul):
    client = await serve()
    request = wire.request({"x": X})

    async def chunks():
        for start in range(0, len(request["content"]), 50):
            yield request["content"][start : start + 50]

    for content, headers in ((chunks(), request["headers"]), (X.tobytes(), {wire.LENGTH: "0"})):
        response = await client.post(INFER, content=content, headers=headers)
        assert "Content-Encoding" not in response.headers  # though httpx offers several
        np.testing.assert_allclose(wire.outputs(response)["y"], matmul.weights["w"], atol=1e-3)


async def test_large_bodies_are_worked_on_off_the_loop(serve, matmul, monkeypatch):
    client, on_loop = await serve(), []

    def watch(module, name):
        def watched(*arguments, real=getattr(module, name)):  # noqa: B008
            on_loop.append(threading.current_thread() is threading.main_thread())
            return real(*arguments)

        monkeypatch.setattr(module, name, watched)

    watch(parsing, "parse")
    watch(answers, "answer_to")
    text = wire.request({"x": X}, binary=False)["content"]
    await client.post(INFER, content=text)
    monkeypatch.setattr("aioqnn._serve.oip.inference._QUICK_VALUES", 63)
    monkeypatch.setattr(bodies, "SLICE", 7)
    response = await client.post(INFER, content=text + b" " * 100_000)
    assert on_loop == [True, True, False, False]
    np.testing.assert_allclose(wire.outputs(response)["y"], matmul.weights["w"], atol=1e-3)


async def test_all_but_health_needs_the_token(serve):
    client = await serve(token="sésame", names=())
    for given, status in {
        "Bearer sésame": 200,
        "bearer  sésame": 200,
        "Bearer sésam": 401,
        "Basic sésame": 401,
        "Bearer": 401,
    }.items():
        response = await client.get("/v2", headers={"Authorization": given.encode()})
        assert response.status_code == status, given
    assert (await client.post(INFER, content=json.dumps({}))).status_code == 401
    assert (await client.get("/v2/health/ready")).json() == {"ready": True}
