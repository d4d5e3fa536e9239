"""What is published must keep working, so it changes only on purpose."""

import importlib
import inspect
import re

import pytest

import aioqnn
from tests.product.processes import python
from tests.support.needs import ROOT

MODULES = {
    "aioqnn": """
        AbortedError AccuracyReport AccuracyWarning Backend BackendInfo BackendNotFoundError
        CancelToken Capabilities ClosedError Context Device DeviceFullError DeviceInfo
        DeviceLostError Embedder ExecutionError Generator Graph GraphBuilder GraphError
        GraphInfo InputError ModelError ModelInfo ModelSource ModelStatistics Outputs Part
        PerformanceMode Priority ProfileLevel QnnError Quantization Reply Sampler Segment
        Session SharedArray Statistics TensorInfo TimedOutError Timeline TimelineCall
        Transcriber Transcript UnsupportedError check inspect open_embedder open_generator
        open_graph open_transcriber patch_onnxruntime""",
    "aioqnn.accuracy": "AccuracyReport Culprit LayerAccuracy OutputAccuracy check",
    "aioqnn.options": """
        CpuOptions CustomConfig DspOptions GpuOptions HtaOptions HtpOptions OpPackage Options
        SpillFillGroup""",
    "aioqnn.profile": "Event Op OpStatistics Profile Tracing",
    "aioqnn.signal": "CancelToken",
}
MEMBERS = {
    "Backend": """
        aclose capabilities create_context device info load operations shared_array statistics
        timeline""",
    "CancelToken": "cancel cancelled child reason wait",
    "Context": """
        accuracy aclose apply_section builder constant graph graphs name profile save tensor
        to_bytes""",
    "Device": "performance performance_mode platform set_performance",
    "Embedder": "embed graph max_tokens",
    "Generator": "context_length session session_bytes stop_tokens vocab_size",
    "Graph": "aclose execute inputs name outputs parts ready stream",
    "GraphBuilder": "constant finalize input node output tensor",
    "Outputs": "parts profile",
    "Session": "chat feed generate rewind tokens",
    "SharedArray": "shared",
    "Transcriber": "languages transcribe",
}
PARAMETERS = {
    aioqnn.Backend: "library * soc profile lanes max_pending options op_packages tracing",
    aioqnn.Backend.load: """
        self source * name priority dims fallback pad verify rewrite sha256 options progress
        timeout cancel""",
    aioqnn.Backend.create_context: "self * name priority options",
    aioqnn.Graph.execute: "self inputs * timeout cancel priority profile raw out",
    aioqnn.Graph.stream: "self inputs depth * timeout cancel priority profile raw latest",
    aioqnn.GraphBuilder.node: "self op_type inputs outputs * name package params",
    aioqnn.open_graph: """
        source * backend graph profile soc name priority dims fallback pad verify rewrite sha256
        options progress timeout cancel""",
    aioqnn.check: """
        source inputs * backend soc dims fallback pad rewrite options reference layers progress""",
    aioqnn.CancelToken: "timeout",
    aioqnn.Quantization: "scale zero_point axis",
    aioqnn.TensorInfo: "name shape dtype storage_dtype quantization",
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_these_names(name):
    module = importlib.import_module(name)
    assert module.__all__ == MODULES[name].split()
    assert all(getattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("name", MEMBERS)
def test_a_class_has_these_members(name):
    members = [each for each in vars(getattr(aioqnn, name)) if not each.startswith("_")]
    assert sorted(members) == MEMBERS[name].split()


@pytest.mark.parametrize("function", PARAMETERS, ids=lambda function: function.__qualname__)
def test_a_function_has_these_parameters(function):
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        names.append(parameter.name)
    assert names == PARAMETERS[function].split()


def test_the_reference_has_every_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    assert set(" ".join([*MODULES.values(), *MEMBERS.values()]).split()) - words == set()


@pytest.mark.parametrize("name", ["context", "graph", "options", "profile"])
def test_a_module_is_there_after_the_plain_import(name):
    code = f"import aioqnn; print({name!r} in dir(aioqnn), aioqnn.{name}.__name__)"
    assert python("-c", code).stdout.split() == ["True", f"aioqnn.{name}"]


def test_importing_loads_no_extra():
    loaded = python("-c", "import aioqnn, sys; print(*sys.modules)").stdout.split()
    assert "aioqnn.backend" in loaded
    extras = ("onnx", "google", "opentelemetry.sdk", "typer", "rich", "trio", "aioqnn.cli")
    assert "aioqnn._runtime.engine" not in loaded
    assert [name for name in loaded if name.startswith(extras)] == []
