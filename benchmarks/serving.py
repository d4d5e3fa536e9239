"""What one image costs the server's loop, beside a bare Starlette endpoint that echoes it.

    python -m benchmarks.serving

Both servers share one loop, whose thread's CPU time is read around batches of requests, in turns.
The client is another process. The model is a Relu, so both send back as many bytes as they got.
The emulator computes one answer, which is checked. After that the device computes nothing.

The echo has our server's settings, except that it reads its socket as uvicorn does by default. A
second echo has our larger reads too, and so shows the cost of the app alone.

A thread that has slept needs more CPU for the same work. So a device that takes a millisecond is
also set beside an echo that sleeps as long.
"""

import asyncio
import http.client
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import aioqnn
from aioqnn._serve.app import create_app
from aioqnn._serve.models import Catalog, Served
from aioqnn._serve.protocol import Limits
from aioqnn._serve.server import Server, listen
from benchmarks import harness
from tests.conformance import Conformance
from tests.conformance.build import install
from tests.serve import wire

SHAPE = (1, 224, 224, 3)
ROUNDS, BATCH = 101, 20
WAIT = 0.001  # seconds
PATH = "/v2/models/relu/infer"


def send_batch(port, count=BATCH):
    image = np.random.default_rng(0).integers(-99, 99, SHAPE).astype(np.float32)
    request = wire.request({"x": image})
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for _ in range(count):
        connection.request("POST", PATH, request["content"], request["headers"])
        response = connection.getresponse()
        content = response.read()
        assert response.status == 200 and len(content) > image.nbytes
    connection.close()
    if count == 1:
        y = wire.arrays(content, response.headers[wire.LENGTH])["y"]
        assert np.allclose(y, np.maximum(image, 0), 0, 1e-3)


async def echo(request):
    return Response(await request.body())


async def slow_echo(request):
    body = await request.body()
    await asyncio.sleep(WAIT)
    return Response(body)


def report_ratio(what, ours, theirs, target=""):
    low, median, high = statistics.quantiles(np.divide(ours, theirs))
    harness.report(what, {"median": median, "quartiles": low, "and": high}, target)


async def main(scratch):
    from tests.support import models  # which the client's process does without

    tensor = (np.float32, SHAPE)
    nodes = [models.node("Relu", "x", "y")]
    relu = models.build(scratch / "relu.onnx", nodes, {"x": tensor}, {"y": tensor})
    loop, model = asyncio.get_running_loop(), Served("relu")
    device = Conformance(install(scratch))
    async with aioqnn.Backend(device.path) as backend, asyncio.TaskGroup() as tasks:
        model.loaded((await backend.load(relu, verify=False)).graph())
        apps = {
            "echo": Starlette(routes=[Route(PATH, echo, methods=["POST"])]),
            "tuned echo": Starlette(routes=[Route(PATH, echo, methods=["POST"])]),
            "serve": create_app(backend, Catalog([model]), Limits()),
            "slow echo": Starlette(routes=[Route(PATH, slow_echo, methods=["POST"])]),
            "slow serve": create_app(backend, Catalog([model]), Limits()),
        }
        servers = {name: (Server(app, 1), listen("127.0.0.1", 0)) for name, app in apps.items()}
        for name in ("echo", "slow echo"):
            servers[name][0].config.http = "auto"
        for server, listener in servers.values():
            tasks.create_task(server.serve([listener]))
        costs = {name: [] for name in apps}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            await loop.run_in_executor(client, send_batch, servers["serve"][1].getsockname()[1], 1)
            for _ in range(ROUNDS):
                for name, (_, listener) in servers.items():
                    device.hollow(WAIT if name == "slow serve" else 0)
                    start = time.thread_time()
                    await loop.run_in_executor(client, send_batch, listener.getsockname()[1])
                    costs[name].append((time.thread_time() - start) / BATCH * 1e3)
        for server, _ in servers.values():
            server.should_exit = True

    harness.report("loop's CPU a request, ms", {k: statistics.median(v) for k, v in costs.items()})
    report_ratio("serve ÷ echo", costs["serve"], costs["echo"], "≤ 1.3, aim 1.1")
    report_ratio("serve ÷ an echo with our larger reads", costs["serve"], costs["tuned echo"])
    report_ratio("with a device of 1 ms ÷ echo", costs["slow serve"], costs["echo"])
    report_ratio("the same ÷ an echo that sleeps 1 ms", costs["slow serve"], costs["slow echo"])


if __name__ == "__main__":
    harness.run(main)
