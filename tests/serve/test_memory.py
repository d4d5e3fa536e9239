"""However a request ends, its tensors go at once, with no wait for the garbage collector."""

import gc
import weakref

import numpy as np
import pytest

from aioqnn._serve import repeats
from tests.conformance import until
from tests.serve import wire
from tests.serve.test_calls import post


@pytest.mark.parametrize("end", ["answer", "hang-up", "timeout", "failure", "malformed"])
async def test_a_body_is_freed_when_its_request_ends(serve, conformance, monkeypatch, end):
    client, bodies = await serve(), []

    def parse(body, *rest, real=repeats.parse):
        body = np.frombuffer(body, np.uint8).copy()
        bodies.append(weakref.ref(body))
        return real(body.data, *rest)

    monkeypatch.setattr(repeats, "parse", parse)
    monkeypatch.setattr("aioqnn._serve.bodies._QUICK_JSON", 0 if end == "malformed" else 1000)
    monkeypatch.setattr("aioqnn._serve.inference.log.disabled", True)  # pytest keeps its records
    gc.disable()
    try:
        if end in ("hang-up", "timeout"):
            conformance.hold("execute")
        if end == "failure":
            conformance.fail("execute", 1003)
        if end == "malformed":
            await client.post("/v2/models/bulk/infer", content=b"{", headers={wire.LENGTH: "1"})
        elif end == "hang-up":
            call = post(client, "bulk", 1)
            await conformance.held("execute")
            call.cancel()
        else:
            await post(client, "bulk", 1, timeout=20_000 if end == "timeout" else 0)
        await until(lambda: bodies and bodies[0]() is None)
    finally:
        gc.enable()
