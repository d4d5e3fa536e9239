"""The commands on chips other than the emulator's default, and on boards that are not set up."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from aioqnn._qnn import status
from aioqnn.cli import doctor, probes
from aioqnn.errors import BackendNotFoundError, QnnError
from tests.product.processes import python
from tests.support import needs


def test_the_demo_on_a_chip_without_floats(aioqnn):
    report = aioqnn("demo", "--soc", "QCS6490", "--json").json()
    assert [model["correct"] for model in report["models"].values()] == [True, True]


def test_doctors_checks_on_a_chip_without_floats():
    found = [probes.in_backend(check, "htp", "QCS6490").result for check in probes.CHECKS.values()]
    assert found.count("ok") == 2
    assert "failed" not in found


@pytest.mark.parametrize("code", [code for code, row in status.CODES.items() if "doctor" in row[2]])
def test_doctor_keeps_the_remedy_and_leaves_itself_out(code):
    told = doctor._error_text(status.error_for(code, who="it", doing="start", error=QnnError))
    assert "doctor" not in told
    assert told.endswith(status.CODES[code][2].rpartition(". ")[0] + ".")


def test_a_chip_that_the_sdk_does_not_know(conformance):
    conformance.fail("backendCreate", 4000)
    with pytest.raises(BackendNotFoundError, match=r"too new for it.*pip install -U") as caught:
        probes.in_backend(probes.describe, conformance.path, None)
    assert caught.value.code == 4000


@needs.linux("the loader's search")
def test_each_fault_of_a_board_has_its_own_remedy(conformance, tmp_path):
    """The board is mended step by step, and each step shows the next fault."""
    folder, library = tmp_path / "lib", tmp_path / "driver.so"
    folder.mkdir()
    gcc = needs.program("gcc", "install it to build a stand-in for the driver")
    subprocess.run([gcc, "-shared", "-xc", "/dev/null", "-o", library], check=True)
    script = "conformance.device(88, 81); conformance.fail('deviceCreate', 14001, count=99)"
    environment = conformance.environment(script) | {"LD_LIBRARY_PATH": str(folder)}

    def run(*words):
        return python("-m", "aioqnn", *words, "--backend", conformance.path, **environment)

    done = run("doctor", "--json")
    assert done.returncode == 4
    assert "driver is not installed" in json.loads(done.stdout)["error"]

    shutil.copy(library, folder / "libcdsprpc.so.1")
    remedy = run("compile", "any.onnx", "-o", str(tmp_path / "out.bin")).stderr
    assert "is there as libcdsprpc.so.1" in remedy
    subprocess.run(remedy.partition("run: ")[2].split()[:4], check=True)

    Path(conformance.path).with_name("libQnnHtpV79Stub.so").touch()
    assert "SC8480XP (SoC 88, Hexagon v81), is too new" in run("bench", "any.onnx").stderr

    Path(conformance.path).with_name("libQnnHtpV81Stub.so").touch()
    assert "Skel libraries" in run("bench", "any.onnx").stderr
