"""NVIDIA's own client drives every route. `triton_client.py` is its half."""

import asyncio
import subprocess
import sys
import venv
from pathlib import Path

from filelock import FileLock

from tests.product.processes import call
from tests.support.needs import DOWNLOADS, need

TRITON_CLIENT = "tritonclient[http]>=2.75"


def triton_python():
    """A Python with NVIDIA's client, set up on first use. Its pins would hold back our own."""
    folder = DOWNLOADS / "tritonclient"
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    with FileLock(DOWNLOADS / "tritonclient.lock"):
        if not (folder / "installed").exists():
            venv.create(folder, clear=True, symlinks=sys.platform != "win32")
            command = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
            pip = subprocess.run([*command, TRITON_CLIENT], capture_output=True, text=True)
            need(pip.returncode == 0, f"pip cannot install {TRITON_CLIENT}:\n{pip.stderr}")
            (folder / "installed").touch()
    return python


async def test_tritonclient_drives_every_route(serve):
    python = triton_python()
    served = await serve(token="sesame", names=("mixed",))
    script = Path(__file__).with_name("triton_client.py")
    address = served.url.removeprefix("http://")
    done = await asyncio.to_thread(call, python, script, address, PYTHONPATH=None)
    assert (done.returncode, done.stdout) == (0, "driven\n"), done.stderr
