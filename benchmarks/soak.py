"""Soak examples/server.py with traced requests, hang-ups and overload, and watch its memory.

    python -m benchmarks.soak [--seconds 600]

The exit status is 1 if an answer was wrong or unexpected, or if the server grew.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter

import numpy as np
import psutil

from aioqnn.cli import demo, demo_models
from benchmarks import harness
from tests.product.serving import client_for, running_server
from tests.support.jaeger import otlp_receiver

CLIENTS, MAX_REQUESTS = 10, 4  # more clients than the two models have places
HANG_UP_SHARE = 0.25
SAMPLES = 100
MOST_GROWTH = 1.05


def requests():
    """(path, body, expected answer) for 16 inputs of each model, whose answers all differ."""
    models = {"frame": demo_models.edge_detector(16), "audio": demo_models.spectrogram(16)}
    return [
        (f"/models/{model.name}", json.dumps({name: array.tolist()}), model.reference(array))
        for name, model in models.items()
        for array in model.inputs
    ]


async def outcome_of(client, request, rng):
    path, body, expected = request
    headers = {"traceparent": f"00-{rng.getrandbits(128):032x}-{rng.getrandbits(64):016x}-01"}
    patience = rng.uniform(0.005, 0.15) if rng.random() < HANG_UP_SHARE else None
    try:
        response = await asyncio.wait_for(
            client.post(path, content=body, headers=headers), patience
        )
    except TimeoutError:
        return "hung up"
    if response.status_code == 503:
        await asyncio.sleep(0.05)
        return "overloaded"
    if response.status_code != 200:
        return "unexpected"
    (answer,) = response.json().values()
    return "right" if np.allclose(answer, expected, 0, demo.TOLERANCE) else "wrong"


def held_by(server):
    """MB, threads, TCP connections that our clients hold open, and its other descriptors."""
    ours = {connection.laddr for connection in psutil.Process().net_connections("tcp")}
    clients = sum(connection.raddr in ours for connection in server.net_connections("tcp"))
    return server.memory_info().rss / 1e6, server.num_threads(), clients, server.num_fds() - clients


async def soak(url, server, receiver, seconds):
    outcomes = Counter(dict.fromkeys(["right", "wrong", "unexpected", "hung up", "overloaded"], 0))
    choices, samples, spans = requests(), [], 0
    end = time.monotonic() + seconds

    async def keep_asking(seed):
        rng = random.Random(seed)
        async with client_for(url) as client:
            while time.monotonic() < end:
                outcomes[await outcome_of(client, rng.choice(choices), rng)] += 1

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
        totals = (await client.get("/statistics")).json()
    return outcomes, totals | {"spans": spans}, samples


async def main(seconds):
    with otlp_receiver() as receiver:
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        with running_server("--max-requests", MAX_REQUESTS, **settings) as (url, process):
            server = psutil.Process(process.pid)
            outcomes, totals, samples = await soak(url, server, receiver, seconds)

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
    harness.run(lambda _: main(arguments.seconds))
