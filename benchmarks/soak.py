"""Soak `aioqnn serve` with hang-ups, overload and malformed requests, and watch its memory.

    python -m benchmarks.soak [--seconds 600]

The emulator computes each answer, behind the conformance backend, which makes calls slow and lets
them be aborted. The exit status is 1 if an answer was wrong or unexpected, or if the server grew.
"""

import argparse
import asyncio
import gzip
import random
import sys
import time
from collections import Counter

import numpy as np
import psutil

from benchmarks import harness
from tests.conformance import Conformance
from tests.conformance.build import install
from tests.product.serving import client_for
from tests.serve import wire
from tests.serve.running import serving
from tests.support import models
from tests.support.jaeger import otlp_receiver

CLIENTS, MAX_REQUESTS = 8, 2  # more clients than the two models have places
SHAPES = {"urgent": (8, 8), "bulk": (256, 64)}
HANG_UP_SHARE, MALFORMED_SHARE = 0.25, 0.15
DEVICE = """
conformance.mode("blocking-signals")
conformance.set(journaling=False)
conformance.delay("execute", 0.02, 0.1)
"""
SAMPLES = 100
MOST_GROWTH = 1.05


def requests(name, model):
    """(path, request, expected answer) in binary, JSON and gzip. All their answers differ."""
    rng = np.random.default_rng(0)
    for index in range(16):
        x = rng.integers(-2, 3, SHAPES[name]).astype(np.float32)  # exact in float16
        request = wire.request({"x": x}, binary=index > (4 if x.size < 100 else 0))
        if index % 8 == 7:
            request["content"] = gzip.compress(request["content"])
            request["headers"] |= {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
        yield f"/v2/models/{name}/infer", request, x @ model.weights["w"]


def malformed(content, rng):
    cut = rng.randrange(len(content))
    return rng.choice([content[:cut], content + b"?", rng.randbytes(cut)])


async def outcome_of(client, choice, rng):
    path, request, expected = choice
    parent = f"00-{rng.getrandbits(128):032x}-{rng.getrandbits(64):016x}-01"
    is_malformed = rng.random() < MALFORMED_SHARE
    content = malformed(request["content"], rng) if is_malformed else request["content"]
    patience = rng.uniform(0.005, 0.15) if rng.random() < HANG_UP_SHARE else None
    headers = request["headers"] | {"traceparent": parent}
    try:
        response = await asyncio.wait_for(
            client.post(path, content=content, headers=headers), patience
        )
    except TimeoutError:
        return "hung up"
    if response.status_code == 503:
        return "overloaded"
    if response.status_code != (400 if is_malformed else 200):
        return "unexpected"
    if is_malformed:
        return "refused"
    return "right" if np.allclose(wire.outputs(response)["y"], expected, 0, 1e-3) else "wrong"


def held_by(server):
    """The server's resident MB, threads, connections from our clients, and other descriptors."""
    ours = {connection.laddr for connection in psutil.Process().net_connections("tcp")}
    clients = sum(connection.raddr in ours for connection in server.net_connections("tcp"))
    return server.memory_info().rss / 1e6, server.num_threads(), clients, server.num_fds() - clients


async def soak(url, server, receiver, choices, seconds):
    kinds = "right", "wrong", "unexpected", "refused", "hung up", "overloaded"
    outcomes, samples, spans = Counter(dict.fromkeys(kinds, 0)), [], 0
    end = time.monotonic() + seconds

    async def keep_asking(seed):
        rng = random.Random(seed)
        async with client_for(url) as client:
            while time.monotonic() < end:
                outcome = await outcome_of(client, rng.choice(choices), rng)
                outcomes[outcome] += 1
                await asyncio.sleep(rng.uniform(0, 0.4))

    async with asyncio.TaskGroup() as clients:
        for seed in range(CLIENTS):
            clients.create_task(keep_asking(seed))
        for _ in range(SAMPLES):
            await asyncio.sleep(seconds / SAMPLES)
            samples.append(held_by(server))
            count = len(receiver.spans)
            spans += count
            del receiver.spans[:count]
    async with client_for(url) as client:
        totals = (await client.get("/v2/models/stats")).json()["backend"]
    return outcomes, totals | {"spans": spans}, samples


async def main(scratch, seconds):
    files = {name: scratch / f"{name}.onnx" for name in SHAPES}
    choices = [
        choice
        for name, (rows, n) in SHAPES.items()
        for choice in requests(name, models.matmul(files[name], n, rows=rows))
    ]
    device = Conformance(install(scratch))
    options = "--backend", device.path, "--max-requests", MAX_REQUESTS, "--priority", "urgent:high"
    with otlp_receiver() as receiver:
        settings = device.environment(DEVICE) | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        with serving(files.values(), *options, **settings) as (url, process):
            server = psutil.Process(process.pid)
            outcomes, totals, samples = await soak(url, server, receiver, choices, seconds)

    harness.report(f"requests in {seconds:g} s", outcomes, "none wrong or unexpected", 0)
    counts = {name: totals[name] for name in ("completed", "cancelled", "failed", "spans")}
    harness.report("in the server", counts, digits=0)
    # The first fifth is left for the allocator's pools and the exporter's queue to fill.
    fifths = np.median(np.split(np.array(samples), 5), axis=1)
    kinds = "resident MB", "threads", "clients' open connections", "other descriptors"
    for what, values in zip(kinds, fifths.T, strict=True):
        harness.report(f"{what}, by fifth", dict(zip("12345", values, strict=True)), digits=1)
    growth = fifths[-1, 0] / fifths[1, 0]
    harness.report("memory, last fifth ÷ second", {"ratio": growth}, f"≤ {MOST_GROWTH}", 3)
    if outcomes["wrong"] or outcomes["unexpected"] or totals["failed"] or growth > MOST_GROWTH:
        sys.exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    harness.run(lambda scratch: main(scratch, arguments.seconds), settle_malloc=False)
