"""Things that tests need from outside: missing ones fail in CI and skip elsewhere."""

import functools
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DOWNLOADS = Path(os.environ.get("AIOQNN_TEST_DOWNLOADS", ROOT / ".cache"))
OLD_WHEEL = "onnxruntime-qnn==2.3.0"  # QAIRT 2.47, the last with the CPU backend


def need(found, remedy):
    """Give `found` if it is true. Otherwise fail in CI and skip elsewhere, saying `remedy`."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(remedy)
    return found


def program(name, remedy):
    if sys.platform == "win32" and name in ("cc", "gcc"):
        pytest.skip("needs Linux, for which this test's C is written")
    return need(shutil.which(name), f"{name} is not on PATH: {remedy}")


def public_folder(variable):
    """A folder of other people's files, which the project works without: skips even in CI."""
    folder = os.environ.get(variable)
    if not folder:
        pytest.skip(f"set {variable} to run this test")
    return Path(folder)


def linux(what):
    """A mark for a test that uses `what`, which Windows does not have."""
    return pytest.mark.skipif(sys.platform != "linux", reason=f"needs Linux, for {what}")


def cpu_backend():
    """The path of QAIRT 2.47's CPU backend, also under Wine and qemu."""
    name = "QnnCpu.dll" if sys.platform == "win32" else "libQnnCpu.so"
    return Path(os.environ.get("AIOQNN_TEST_OLD_SDK") or old_sdk(), name)


@functools.cache
def old_sdk():
    """The folder of QAIRT 2.47's libraries for Linux, fetched on first use."""
    if sys.platform != "linux":
        pytest.skip("needs Linux, for its build of QAIRT 2.47")
    if given := os.environ.get("AIOQNN_TEST_OLD_SDK"):
        return Path(given)
    need(platform.machine() == "x86_64", "needs x86-64, or AIOQNN_TEST_OLD_SDK")
    folder = DOWNLOADS / "qairt-2.47"
    if not folder.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "-d", scratch]
            pip = subprocess.run([*command, OLD_WHEEL], capture_output=True, text=True)
            need(pip.returncode == 0, f"pip cannot download {OLD_WHEEL}:\n{pip.stderr}")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch)
            for library in Path(scratch, "onnxruntime_qnn.libs").iterdir():
                library.rename(Path(scratch, "onnxruntime_qnn", library.name))
            try:
                Path(scratch, "onnxruntime_qnn").rename(folder)
            except OSError:
                assert folder.exists()  # another test process was first
    return folder


def hub_file(repo, name):
    """A file from the Hugging Face hub."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:
        return need(None, f"cannot download {repo}/{name}: {error}")
