import asyncio
from contextlib import AsyncExitStack

import numpy as np
import pytest

import aioqnn
from aioqnn._serve.access import Access
from aioqnn._serve.app import create_app
from aioqnn._serve.limits import Limits
from aioqnn._serve.models import Catalog
from aioqnn._serve.oip.models import ServedGraph
from aioqnn._serve.server import Server, listen
from tests.conformance.fixtures import conformance  # noqa: F401
from tests.product.serving import client_for
from tests.support import models


@pytest.fixture(scope="package")
def matmul(tmp_path_factory):
    return models.matmul(tmp_path_factory.mktemp("models") / "matmul.onnx")


@pytest.fixture(scope="package")
def mixed(tmp_path_factory):
    x, n = (np.float32, (2, 4)), (np.int32, (3,))
    nodes = [models.node("Relu", "x", "y"), models.node("Add", "n n", "twice")]
    path = tmp_path_factory.mktemp("models") / "mixed.onnx"
    return models.build(path, nodes, {"x": x, "n": n}, {"y": x, "twice": n})


@pytest.fixture
async def serve(conformance, matmul, mixed):  # noqa: F811
    """Starts a server on this loop, on the conformance backend, and gives a client."""
    conformance.mode("blocking-signals")

    async def start(names=("urgent", "bulk"), token="", loads=True, origins=(), hosts=(), **limits):
        backend = await stack.enter_async_context(aioqnn.Backend(conformance.path))
        catalog = Catalog(map(ServedGraph, names))

        async def load():
            for name in names:
                source = mixed if name == "mixed" else matmul
                priority = "high" if name == "urgent" else "normal"
                context = await backend.load(source, name=name, priority=priority, verify=False)
                catalog.find(name, ServedGraph).loaded(context.graph())

        async def stop():
            conformance.resume()
            server.should_exit = True
            await serving

        if loads:
            await load()
        app = create_app(backend, catalog, Limits(**limits), Access(token, origins, hosts))
        server = Server(app, Limits(**limits))
        listener = listen("127.0.0.1", 0)
        serving = asyncio.create_task(server.serve([listener]))
        stack.push_async_callback(stop)
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        client = await stack.enter_async_context(client_for(url))
        vars(client).update(url=url, port=port, load=load, server=server, catalog=catalog)
        client.statistics, client.listener = backend.statistics, listener
        return client

    async with AsyncExitStack() as stack:
        yield start
