"""Split models give the very bits that ONNX Runtime's QNN provider gives."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support import models, needs
from tests.support.models import node


def floats(path):
    """The provider leaves Det and Trilu to the CPU. "a" skips parts."""
    w = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    nodes = [
        node("MatMul", "x w", "a", "first"),
        node("Det", "a", "d", "det"),
        node("Mul", "a d", "b", "scale"),
        node("Tanh", "b", "c", "tanh"),
        node("Trilu", "c", "t", "upper"),
        node("Add", "t a", "y", "sum"),
    ]
    square = np.float32, (4, 4)
    return models.build(path, nodes, {"x": square}, {"y": square, "d": (np.float32, ())}, {"w": w})


def quantized(path):
    nodes, weights = [], {"scale": np.float32(1 / 8000), "zero": np.uint16(30000)}
    source = "x"
    for op in ("Tanh", "Trilu", "Sigmoid", None):
        result = f"{source}_real" if op else "y"
        nodes.append(node("QuantizeLinear", f"{source} scale zero", f"{source}_q", f"{source}/Q"))
        nodes.append(node("DequantizeLinear", f"{source}_q scale zero", result, f"{source}/DQ"))
        if op:
            nodes.append(node(op, result, source := op.lower(), op))
    square = np.float32, (4, 4)
    return models.build(path, nodes, {"x": square}, {"y": square}, weights)


def provider(*paths):
    """In a child: split each model that is not yet, run it, and save its arrays beside it."""
    import onnxruntime
    import onnxruntime_qnn

    name = onnxruntime_qnn.get_ep_name()
    onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]

    def session(path, **entries):
        options = onnxruntime.SessionOptions()
        for key, value in entries.items():
            options.add_session_config_entry(f"ep.context_{key}", value)
        backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "soc_model": "60"}
        options.add_provider_for_devices(devices, backend)
        return onnxruntime.InferenceSession(path, options)

    for index, path in enumerate(map(Path, paths)):
        if (plain := path.with_suffix(".plain")).exists():
            session(plain, enable="1", file_path=str(path), embed_mode=str(index % 2))
        loaded, rng = session(path), np.random.default_rng(0)
        given = {one.name: rng.random(one.shape, np.float32) for one in loaded.get_inputs()}
        names = [one.name for one in loaded.get_outputs()]
        np.savez(f"{path.stem}.in.npz", **given)
        np.savez(f"{path.stem}.out.npz", **dict(zip(names, loaded.run(names, given), strict=True)))


async def compare(backend, paths, folder):
    script = f"import os, {__name__} as t; os.chdir({str(folder)!r}); t.provider(*{paths!r})"
    ran = subprocess.run([sys.executable, "-c", script], cwd=needs.ROOT, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    for path in map(Path, paths):
        graph = (await backend.load(path, fallback="cpu")).graph()
        assert [part.backend for part in graph.parts].count("htp") > 1, graph.parts
        with np.load(folder / f"{path.stem}.in.npz") as given:
            outputs = await graph.execute(dict(given))
        with np.load(folder / f"{path.stem}.out.npz") as expected:
            assert list(outputs) == list(expected)
            for name, array in expected.items():
                np.testing.assert_array_equal(outputs[name], array, strict=True)


async def test_models_that_it_splits(htp, tmp_path):
    built = [build(tmp_path / f"{build.__name__}.plain") for build in (floats, quantized)]
    await compare(htp, [str(model.path.with_suffix(".onnx")) for model in built], tmp_path)


async def test_its_own_samples(htp, tmp_path):
    folder = needs.public_folder("AIOQNN_SAMPLES") / "onnxruntime"
    paths = [str(folder / f"qnn_multi_ctx_{kind}.onnx") for kind in ("embed", "external")]
    await compare(htp, paths, tmp_path)
