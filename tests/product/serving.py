"""examples/server.py in a process of its own, on loopback."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from tests.conformance.controller import block_until
from tests.product.processes import environment
from tests.support.needs import ROOT


@contextmanager
def running_server(*arguments, **variables):
    """Gives the server's URL and its process. Leaving stops it as Ctrl-C would."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, ROOT / "examples/server.py", "--port", port, *arguments]

    def is_up():
        assert process.poll() is None, "the server has ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(list(map(str, command)), env=environment(**variables)) as process:
        try:
            block_until(is_up, "the server")
            yield url, process
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def client_for(url):
    return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False)
