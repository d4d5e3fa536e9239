"""``aioqnn serve`` in a process of its own, on loopback."""

import subprocess
import sys
from contextlib import contextmanager

from tests.product.processes import environment


@contextmanager
def serving(models, *options, before=(), **variables):
    """Gives the URL and the process, once all is loaded. Leaving sends SIGTERM, and expects 0."""
    command = [*before, sys.executable, "-m", "aioqnn", "serve", "--port", 0, *models, *options]
    with subprocess.Popen(
        list(map(str, command)), env=environment(**variables), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().removeprefix("Listening on ").strip()
            for _ in models:
                assert process.stdout.readline().startswith("Ready"), "the server has ended"
            yield url, process
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
