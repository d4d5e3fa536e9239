"""What a new user does first. It runs everywhere, and matters most under Wine and qemu."""

import json
import sys

import numpy as np
import pytest

import aioqnn
from aioqnn.cli.app import invoke
from tests.support import models

pytestmark = pytest.mark.emulated("windows", "aarch64")


def test_doctor_finds_the_c_core_and_a_backend_that_works(capsys):
    status = invoke(["doctor", "--json", "--patience", "300"])
    report = json.loads(capsys.readouterr().out)
    assert status == 0, report
    assert report["backend"]["dispatcher"] == "c"
    assert [report["checks"][name]["result"] for name in ("execute", "profiling")] == ["ok", "ok"]


@pytest.mark.skipif(sys.platform != "win32", reason="tests/cli has it, and qemu has no HTP to show")
def test_the_demo(capsys):
    assert invoke(["demo"]) == 0
    assert capsys.readouterr().out.count("8 results match NumPy") == 2


async def test_a_model_is_compiled_cached_run_and_profiled(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOQNN_CACHE_DIR", str(cache := tmp_path / "cache"))
    model = models.matmul(tmp_path / "model.onnx")
    x = model.sample()["x"]
    async with aioqnn.Backend(profile="detailed") as backend:
        for _ in ("compiled", "from the cache"):
            context = await backend.load(model)
            outputs = await context.graph().execute(x)
            np.testing.assert_allclose(outputs["y"], x @ model.weights["w"], atol=0.01)
            assert "matmul" in [op.name for op in outputs.profile.ops]
            monkeypatch.setattr(sys, "executable", "")  # so that nothing can be compiled again
    assert sorted(path.suffix for path in cache.iterdir()) == [".calls", ".qnn"]  # and no lock
