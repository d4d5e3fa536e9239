"""Clients that connect and then keep the server waiting."""

import asyncio
import socket
from contextlib import ExitStack, suppress

import anyio
import httpx
import psutil

from tests.conformance import until
from tests.serve.running import serving
from tests.serve.test_calls import post
from tests.support import needs

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: here\r\n\r\n"


async def closed_by_the_server(reader, writer):
    with anyio.fail_after(20), suppress(ConnectionError):
        await reader.read()
    writer.close()


@needs.linux("ulimit")
def test_silent_connections_do_not_stop_the_health_route(matmul, capfd):
    limited = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "-"]
    with serving([matmul.path], "--no-verify", before=limited) as (url, process):
        capfd.readouterr()
        with ExitStack() as stack, httpx.Client(trust_env=False, timeout=5) as client:
            for _ in range(2):
                for _ in range(300):
                    stack.enter_context(
                        socket.create_connection(("127.0.0.1", httpx.URL(url).port))
                    )
                response = client.get(f"{url}/v2/health/ready", headers={"Connection": "close"})
                assert response.status_code == 200
            assert psutil.Process(process.pid).num_fds() < 200
    assert capfd.readouterr().err == ""


async def test_headers_have_a_time_limit_that_dripping_does_not_extend(serve):
    client = await serve(names=(), header_seconds=0.2)
    silent, dripping, kept = [
        await asyncio.open_connection("127.0.0.1", client.port) for _ in range(3)
    ]
    for reader, writer in dripping, kept:
        writer.write(LIVE)
        await reader.readuntil(b"}")

    async def drip(writer):
        writer.write(b"GET / HTTP/1.1\r\nX: ")
        while not writer.is_closing():
            writer.write(b"x")
            await asyncio.sleep(0.02)

    await asyncio.gather(
        drip(dripping[1]), closed_by_the_server(*dripping), closed_by_the_server(*silent)
    )
    kept[1].write(LIVE)  # the time between two requests does not count
    assert b" 200 " in await kept[0].readline()
    kept[1].close()


async def test_a_request_at_work_keeps_its_connection(serve, conformance):
    client = await serve(connections=2, header_seconds=0.3)
    conformance.hold("execute")
    call = post(client, "bulk", 1)
    await conformance.held("execute")
    for silent in [await asyncio.open_connection("127.0.0.1", client.port) for _ in range(3)]:
        await closed_by_the_server(*silent)
    assert (await client.get("/v2/health/live")).status_code == 200
    conformance.resume()
    assert (await call).status_code == 200


async def test_a_client_that_reads_nothing_loses_its_connection(serve):
    client = await serve(names=["x" * 100_000], loads=False, seconds=0.2, header_seconds=1)
    connections = client.server.server_state.connections
    with socket.create_connection(("127.0.0.1", client.port)) as deaf:
        deaf.sendall(b"GET /v2/models/stats HTTP/1.1\r\nHost: here\r\n\r\n" * 300)
        await until(lambda: connections)
        await until(lambda: not connections)
