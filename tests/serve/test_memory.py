"""However a request ends, its tensors go at once, with no wait for the garbage collector."""

import gc
import mmap
import platform
import weakref
from pathlib import Path

import numpy as np
import pytest

import aioqnn
from aioqnn._serve.oip import parsing
from tests.conformance import until
from tests.product.serving import client_for
from tests.serve import wire
from tests.serve.running import serving
from tests.serve.test_calls import post
from tests.support import models


@pytest.mark.parametrize("end", ["answer", "hang-up", "timeout", "failure", "malformed"])
async def test_a_body_is_freed_when_its_request_ends(serve, conformance, monkeypatch, end):
    client, bodies = await serve(), []

    def parse(body, *rest, real=parsing.parse):
        body = np.frombuffer(body, np.uint8).copy()
        bodies.append(weakref.ref(body))
        return real(body.data, *rest)

    monkeypatch.setattr(parsing, "parse", parse)
    monkeypatch.setattr("aioqnn._serve.bodies._QUICK_JSON", 0 if end == "malformed" else 1000)
    monkeypatch.setattr("aioqnn._serve.models.log.disabled", True)  # pytest keeps its records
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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
async def test_an_image_reuses_the_memory_of_the_last(conformance, tmp_path):
    def page_faults():
        return int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[7])

    async def send(count):
        for _ in range(count):
            assert (await client.post("/v2/models/relu/infer", **request)).status_code == 200

    image = np.ones((1, 224, 224, 3), np.float32)
    tensor, request = (image.dtype, image.shape), wire.request({"x": image})
    relu = [models.node("Relu", "x", "y")]
    source = models.build(tmp_path / "relu.onnx", relu, {"x": tensor}, {"y": tensor}).path
    async with aioqnn.Backend() as backend:  # a compile in the server would free large blocks too
        await (await backend.load(source, verify=False)).save(model := tmp_path / "relu.bin")
    settings = conformance.environment("conformance.hollow()")
    with serving([model], "--backend", conformance.path, **settings) as (url, process):
        async with client_for(url) as client:
            await send(5)
            before = page_faults()
            await send(40)
            assert (page_faults() - before) / 40 < image.nbytes / mmap.PAGESIZE / 2
