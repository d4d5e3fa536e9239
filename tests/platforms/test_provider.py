"""ONNX Runtime's provider on each platform: where it comes from, and what it prints."""

import platform

import numpy as np
import pytest

import aioqnn
from aioqnn._compiler.provider.plugin import provider_folder
from aioqnn._qnn import discovery
from aioqnn._subprocess.log import telling_lines
from tests.support import models, needs


@pytest.mark.emulated("windows")
@pytest.mark.parametrize(
    ("host", "folder"),
    [("win-amd64", "libs/amd64"), ("win-arm64ec", "libs/arm64ec"), ("win-arm64", ".")],
)
def test_the_provider_is_beside_the_backend(host, folder, tmp_path, monkeypatch):
    wheel = tmp_path / "onnxruntime_qnn"
    for name in ["."] if folder == "." else ["libs/amd64", "libs/arm64ec"]:
        (wheel / name).mkdir(parents=True)
        (wheel / name / "QnnHtp.dll").touch()
    (wheel / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(discovery, "host", lambda: host)
    for variable in ("AIOQNN_LIBRARY_PATH", "QNN_SDK_ROOT", "QAIRT_SDK_ROOT"):
        monkeypatch.delenv(variable, raising=False)
    assert provider_folder() == wheel / folder
    assert discovery.find_library("htp") == str(wheel / folder / "QnnHtp.dll")


def test_a_log_may_mix_utf_16_with_bytes(tmp_path):
    lines = ["<E> narrow", "José's 模型 failed", "à nouveau", "cut short"]
    encodings = ["utf-8", "utf-16-le", "utf-8", "utf-16-le"]
    log = b"".join(f"{line}\n".encode(code) for line, code in zip(lines, encodings, strict=True))
    (tmp_path / "log").write_bytes(log[:-2])
    assert list(telling_lines(tmp_path / "log")) == lines


@pytest.mark.emulated("aarch64")
@pytest.mark.skipif(platform.machine() != "aarch64", reason="needs Linux on aarch64")
async def test_onnx_compiles_for_the_cpu_backend_with_no_npu_device(tmp_path, monkeypatch):
    monkeypatch.delenv("AIOQNN_LIBRARY_PATH", raising=False)
    model = models.mlp(tmp_path / "model.onnx", layers=1, n=8)
    async with aioqnn.open_graph(model, backend=needs.cpu_backend()) as graph:
        outputs = await graph.execute(x := model.sample()["x"])
    np.testing.assert_allclose(outputs["y"], np.maximum(x @ model.weights["w0"], 0), atol=1e-5)
