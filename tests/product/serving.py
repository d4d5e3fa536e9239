"""examples/server.py in a process of its own, on loopback."""

import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from aioqnn.cli import demo_models
from tests.conformance.controller import block_until
from tests.product.processes import environment
from tests.support.needs import ROOT


@contextmanager
def _demo_files():
    with tempfile.TemporaryDirectory() as folder:
        models = demo_models.edge_detector(0), demo_models.spectrogram(0)
        files = {Path(folder, f"{model.name}.onnx"): model.onnx for model in models}
        for path, content in files.items():
            path.write_bytes(content)
        yield list(files)


@contextmanager
def running_server(*arguments, **variables):
    """Serves the demo's models, and gives the URL and the process. Leaving sends SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, ROOT / "examples/server.py", "--port", port, *arguments]

    def is_up():
        assert process.poll() is None, "the server has ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with (
        _demo_files() as files,
        subprocess.Popen(list(map(str, command + files)), env=environment(**variables)) as process,
    ):
        try:
            block_until(is_up, "the server")
            yield url, process
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def client_for(url):
    return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False)
