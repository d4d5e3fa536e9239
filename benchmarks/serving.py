"""What one image costs the server's loop, beside a bare Starlette endpoint that echoes it.

    python -m benchmarks.serving

On Linux. Each server is a process that starts with malloc's defaults. Its main thread's CPU time is
read around batches of requests, in turns. The model is a Relu, so all send back as many bytes as
they got. The emulator computes one answer, which is checked. The timed device computes nothing.

The plain echo runs on uvicorn as it comes. The tuned one runs on our `Server`, and so shows the
cost of the app alone.
"""

import asyncio
import http.client
import multiprocessing
import statistics
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from aioqnn._serve.limits import Limits
from aioqnn._serve.server import Server, listen
from benchmarks import harness
from tests.conformance import Conformance
from tests.conformance.build import install
from tests.serve import wire
from tests.serve.running import serving

IMAGE = np.random.default_rng(0).integers(-99, 99, (1, 224, 224, 3)).astype(np.float32)
REQUEST = wire.request({"x": IMAGE})
ROUNDS, BATCH = 101, 20
PATH = "/v2/models/relu/infer"


def send(url, count):
    """Send `count` requests, and return the last answer's body and the length of its JSON."""
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        for _ in range(count):
            connection.request("POST", PATH, REQUEST["content"], REQUEST["headers"])
            response = connection.getresponse()
            content = response.read()
            assert response.status == 200 and len(content) > IMAGE.nbytes
    return content, response.headers[wire.LENGTH]


def run_echo(listener, is_tuned):
    async def echo(request):
        return Response(await request.body())

    app = Starlette(routes=[Route(PATH, echo, methods=["POST"])])
    plain = uvicorn.Config(app, log_config=None, access_log=False, proxy_headers=False)
    server = Server(app, Limits(seconds=1)) if is_tuned else uvicorn.Server(plain)
    asyncio.run(server.serve([listener]))


@contextmanager
def echoing(is_tuned):
    with listen("127.0.0.1", 0) as listener:
        spawning = multiprocessing.get_context("spawn")
        process = spawning.Process(target=run_echo, args=(listener, is_tuned))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", process
        finally:
            process.terminate()
            process.join()


def on_a_stand_in(model, folder, seconds):
    folder.mkdir()
    device = Conformance(install(folder))
    settings = device.environment(f"conformance.hollow({seconds})")
    # The check of real calls would find that this device computes nothing, and use the CPU.
    return serving([model], "--backend", device.path, "--no-verify", **settings)


def cpu_ms(process):
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e6


def report_ratio(what, ours, theirs, target=""):
    low, median, high = statistics.quantiles(np.divide(ours, theirs))
    harness.report(what, {"median": median, "quartiles": low, "and": high}, target)


async def main(scratch):
    from tests.support import models  # which the echoes' processes do without

    tensor = (np.float32, IMAGE.shape)
    nodes = [models.node("Relu", "x", "y")]
    relu = models.build(scratch / "relu.onnx", nodes, {"x": tensor}, {"y": tensor}).path
    with serving([relu]) as (url, _):
        assert np.allclose(wire.arrays(*send(url, 1))["y"], np.maximum(IMAGE, 0), 0, 1e-3)
    with ExitStack() as stack:
        servers = {
            "echo": stack.enter_context(echoing(False)),
            "tuned echo": stack.enter_context(echoing(True)),
            "serve": stack.enter_context(on_a_stand_in(relu, scratch / "quick", 0)),
            "slow serve": stack.enter_context(on_a_stand_in(relu, scratch / "slow", 0.001)),
        }
        costs = {name: [] for name in servers}
        for _ in range(ROUNDS):
            for name, (url, process) in servers.items():
                start = cpu_ms(process)
                send(url, BATCH)
                costs[name].append((cpu_ms(process) - start) / BATCH)

    harness.report("loop's CPU a request, ms", {k: statistics.median(v) for k, v in costs.items()})
    report_ratio("serve ÷ echo", costs["serve"], costs["echo"], "≤ 1.3, aim 1.1")
    report_ratio("serve ÷ tuned echo", costs["serve"], costs["tuned echo"])
    report_ratio("with a device of 1 ms ÷ echo", costs["slow serve"], costs["echo"])


if __name__ == "__main__":
    harness.run(main, settle_malloc=False)
