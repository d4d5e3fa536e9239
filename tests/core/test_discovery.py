import os
import re
import subprocess
import sys
import types

import pytest

import aioqnn
from aioqnn._qnn import discovery
from tests.support import needs
from tests.support.needs import old_sdk


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with no QNN on it, but for the empty files that a test lays out."""
    for name in ("AIOQNN_LIBRARY_PATH", "QNN_SDK_ROOT", "QAIRT_SDK_ROOT"):
        monkeypatch.delenv(name, raising=False)
    wheel = types.SimpleNamespace(submodule_search_locations=[str(tmp_path / "wheel")])
    monkeypatch.setattr(discovery.importlib.util, "find_spec", lambda name: wheel)
    monkeypatch.setattr(discovery, "system_search", lambda file: None)

    def lay_out(host, *files):
        monkeypatch.setattr(discovery, "host", lambda: host)
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        return [str(tmp_path / file) for file in files]

    return lay_out


@pytest.mark.parametrize(
    ("host", "in_sdk", "in_wheel"),
    [
        ("linux-x86_64", "x86_64-linux-clang/libQnnHtp.so", "libQnnHtp.so"),
        ("linux-aarch64", "aarch64-oe-linux-gcc11.2/libQnnHtp.so", "libQnnHtp.so"),
        ("linux-aarch64", "aarch64-oe-linux-gcc9.3/libQnnHtp.so", "libQnnHtp.so"),
        ("linux-aarch64", "aarch64-ubuntu-gcc9.4/libQnnHtp.so", "libQnnHtp.so"),
        ("win-arm64", "aarch64-windows-msvc/QnnHtp.dll", "QnnHtp.dll"),
        ("win-arm64ec", "arm64x-windows-msvc/QnnHtp.dll", "libs/arm64ec/QnnHtp.dll"),
        ("win-amd64", "x86_64-windows-msvc/QnnHtp.dll", "libs/amd64/QnnHtp.dll"),
    ],
)
def test_the_order_of_places(machine, monkeypatch, tmp_path, host, in_sdk, in_wheel):
    file = os.path.basename(in_sdk)
    places = f"own/{file}", f"qnn/lib/{in_sdk}", f"qairt/lib/{in_sdk}", f"wheel/{in_wheel}"
    monkeypatch.setenv("AIOQNN_LIBRARY_PATH", f"{tmp_path / 'none'}{os.pathsep}{tmp_path / 'own'}")
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "qnn"))
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(tmp_path / "qairt"))
    for expected in machine(host, *places):
        assert discovery.find_library("HTP") == expected
        os.remove(expected)


@pytest.mark.parametrize(
    ("python", "processor", "host"),
    [
        ("win-arm64", "ARMv8 (64-bit) Family 8", "win-arm64"),
        ("win-amd64", "ARMv8 (64-bit) Family 8", "win-arm64ec"),
        ("win-amd64", "Intel64 Family 6", "win-amd64"),
    ],
)
def test_an_x64_python_on_a_snapdragon_is_told_apart(monkeypatch, python, processor, host):
    monkeypatch.setattr(discovery.sysconfig, "get_platform", lambda: python)
    monkeypatch.setattr(discovery.platform, "machine", lambda: "AMD64")
    monkeypatch.setenv("PROCESSOR_IDENTIFIER", processor)
    assert discovery.host() == host


def test_the_system_library_beside_the_backend_comes_first(machine):
    backend, beside, other = machine(
        "linux-x86_64", "old/libQnnCpu.so", "old/libQnnSystem.so", "wheel/libQnnSystem.so"
    )
    assert discovery.find_system_library(backend) == beside
    assert discovery.find_system_library() == other


def test_skel_folders_go_first_and_are_joined_with_semicolons(machine, monkeypatch):
    library, *skels = machine(
        "linux-aarch64",
        "lib/aarch64-oe-linux-gcc11.2/libQnnHtp.so",
        "lib/hexagon-v68/unsigned/libQnnHtpV68Skel.so",
        "lib/hexagon-v73/unsigned/libQnnHtpV73Skel.so",
    )
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "/dsp")
    for _ in range(2):
        discovery.expose_skels(library)
        assert os.environ["ADSP_LIBRARY_PATH"].split(";") == [*map(os.path.dirname, skels), "/dsp"]


async def test_without_libraries_it_says_where_it_looked_and_what_to_install(machine, tmp_path):
    machine("linux-x86_64")
    with pytest.raises(aioqnn.BackendNotFoundError) as caught:
        await aioqnn.Backend().__aenter__()
    for part in ("libQnnHtp.so", str(tmp_path / "wheel"), "pip install onnxruntime-qnn"):
        assert part in str(caught.value)


async def test_what_is_not_a_backend(tmp_path):
    (tmp_path / "libQnnHtp.so").write_text("<html>")
    for library, cause in [
        ("npu", "neither a backend's name"),
        (tmp_path, "neither a backend's name"),
        (tmp_path / "libQnnHtp.so", "cannot be loaded"),
        (discovery.find_system_library(), "not the QNN library that was expected"),
    ]:
        with pytest.raises(aioqnn.BackendNotFoundError, match=cause):
            await aioqnn.Backend(library).__aenter__()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_systems_search_gives_a_full_path():
    found = discovery.system_search("libm.so.6")
    assert os.path.isabs(found)
    assert os.path.basename(found) == "libm.so.6"
    assert discovery.system_search("libQnnNothing.so") is None


@pytest.mark.parametrize(
    ("steps", "printed"),
    [
        ("import aioqnn; load()", r"would crash beside.*\nopened"),
        ("load(); import aioqnn", r"would crash beside.*\nopened"),
        ("import _cffi_backend; load(); import aioqnn", r"would crash beside.*\nopened"),
        ("load(); import _cffi_backend, aioqnn", r"(Import aioqnn first.*){2}"),
    ],
)
@needs.linux("RTLD_GLOBAL")
def test_beside_a_backend_that_was_loaded_globally_as_onnx_runtime_does(steps, printed):
    script = f"""
import asyncio, ctypes

def load():
    ctypes.CDLL({discovery.find_library("htp")!r}, ctypes.RTLD_GLOBAL)

async def main():
    for library in ({str(old_sdk() / "libQnnHtp.so")!r}, "htp"):
        try:
            async with aioqnn.Backend(library):
                print("opened")
        except aioqnn.BackendNotFoundError as error:
            print(error)

{steps}
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(printed, done.stdout, re.DOTALL)
