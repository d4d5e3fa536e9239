"""Cells of a real IPython kernel."""

import os

import pytest
from jupyter_client import KernelManager

from tests.support import models, needs

# Its sockets are files, so that it listens on no port.
pytestmark = needs.linux("a kernel over Unix sockets")


@pytest.fixture
def run_cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(
        transport="ipc", ip=str(folder / "socket"), connection_file=str(folder / "kernel.json")
    )
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": str(folder)})
    client = manager.client()
    client.start_channels()

    def run_cell(code):
        """The error's name, or None."""
        reply = client.execute_interactive(code, timeout=120, output_hook=lambda message: None)
        return reply["content"].get("ename")

    try:
        client.wait_for_ready(timeout=120)
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_a_graph_and_a_session_live_across_cells(run_cell, tmp_path):
    model = models.matmul(tmp_path / "model.onnx")
    path = str(model.path)
    cells = [
        f"import aioqnn, numpy as np; graph = await aioqnn.open_graph({path!r}, fallback=None)",
        "x = np.eye(8, dtype='f4'); outputs = await graph.execute(x)",
        "await graph.aclose()",
        "assert [part.backend for part in outputs.parts] == ['htp']",
        f"session = aioqnn.InferenceSession({path!r}, fallback=None)",
        f"weights = np.array({model.weights['w'].tolist()})",
        "assert np.allclose(outputs['y'], weights, atol=0.01)",
        "assert np.allclose(session.run(None, {'x': x})[0], weights, atol=0.01)",
    ]
    assert [run_cell(cell) for cell in cells] == [None] * len(cells)
    assert run_cell("await graph.execute(x)") == "ClosedError"
