"""No value and no path reaches a span or a metric, whatever an error says."""

import numpy as np
import pytest

import aioqnn
from aioqnn._telemetry import parts
from aioqnn._telemetry.recorder import Recorder
from tests.support import models


def exported(telemetry):
    metrics = telemetry._reader.get_metrics_data().to_json()
    return "".join(span.to_json() for span in telemetry.spans) + metrics


@pytest.mark.uses_host
async def test_errors_of_loads_calls_and_host_parts(telemetry, tmp_path):
    (folder := tmp_path / "private-folder").mkdir()
    nodes = [models.node("NonZero", "x", "found"), models.node("Gather", "found at", "y")]
    inputs = {"x": (np.float32, (2,)), "at": (np.int64, (1,))}
    model = models.build(folder / "m.onnx", nodes, inputs, {"y": (np.int64, (1, "n"))})
    async with aioqnn.Backend(tracing=telemetry.tracing()) as backend:
        with pytest.raises(aioqnn.ModelError, match="private-folder"):
            await backend.load(folder / "missing.onnx")
        graph = (await backend.load(model.path, fallback="cpu", verify=False)).graph()
        with pytest.raises(aioqnn.QnnError, match="41114111"):
            await graph.execute({"x": np.ones(2, np.float32), "at": np.array([41114111])})
    failed = [span for span in telemetry.spans if not span.status.is_ok]
    assert [span.name for span in failed] == ["qnn.load missing", "qnn.execute m"]
    assert all(span.status.description == span.attributes["error.type"] for span in failed)
    assert "41114111" not in exported(telemetry) and "private-folder" not in exported(telemetry)


async def test_the_code_stays_and_the_backends_log_does_not(telemetry):
    recorder = Recorder(
        telemetry.tracing(), backend="htp", soc=None, emulated=True, gauges=lambda: (0, 0, 0.0)
    )
    error = aioqnn.ExecutionError("secret", code=1003, log=["secret"])
    recorder.graph("m", "g").start("normal").finish(error, None, None)
    generation = recorder.generation("m", 1, None)
    generation.failed(error)
    generation.finish()
    recorder.close()
    described = [span.status.description for span in telemetry.spans]
    assert described == ["ExecutionError (QNN code 1003)"] * 2
    assert "secret" not in exported(telemetry)


def test_a_parts_reason_loses_what_it_quotes():
    reason = 'Conv "a" fails to compile (cannot open /private-folder/weights.bin)'
    part = aioqnn.Part("onnxruntime", ("a",), reason)
    assert parts._attributes(0, part)["qnn.part.reason"] == "fails to compile"
