"""The asyncio runtime for Qualcomm's NPU.

async with aioqnn.open_graph("model.onnx") as graph:
    outputs = await graph.execute({"image": image})
"""

import importlib
from typing import TYPE_CHECKING

# Imported now, because two threads can safely import a package's modules only once the package
# itself is imported.
from . import profile as profile
from ._qnn.power import PerformanceMode
from ._runtime.choices import Priority, ProfileLevel
from ._runtime.info import BackendInfo, Capabilities, ModelStatistics, Statistics
from ._shortcut import open_graph
from ._version import __version__ as __version__
from .backend import Backend
from .errors import (
    AbortedError,
    AccuracyWarning,
    BackendNotFoundError,
    ClosedError,
    DeviceFullError,
    DeviceLostError,
    ExecutionError,
    GraphError,
    InputError,
    ModelError,
    QnnError,
    TimedOutError,
    UnsupportedError,
)
from .signal import CancelToken
from .tensor import Quantization, TensorInfo

if TYPE_CHECKING:
    from . import options as options
    from ._model.parts import Part
    from ._model.source import ModelSource
    from ._ort import patch_onnxruntime
    from ._ort.session import InferenceSession as InferenceSession
    from ._prepare.inspect import GraphInfo, ModelInfo, inspect
    from ._runtime.timeline import Timeline, TimelineCall
    from .accuracy import AccuracyReport, check
    from .builder import GraphBuilder
    from .context import Context
    from .device import Device, DeviceInfo
    from .embed import Embedder, open_embedder
    from .generate import Generator, Reply, Sampler, Session, open_generator
    from .graph import Graph, Outputs
    from .memory import SharedArray
    from .transcribe import Segment, Transcriber, Transcript, open_transcriber
else:
    # Imported on first use: all that a program does not need before it opens a Backend.
    _LATER = {
        "_model.parts": ["Part"],
        "_model.source": ["ModelSource"],
        "_ort": ["patch_onnxruntime"],
        "_ort.session": ["InferenceSession"],  # not in __all__, since it needs ONNX Runtime
        "_prepare.inspect": ["GraphInfo", "ModelInfo", "inspect"],
        "_runtime.timeline": ["Timeline", "TimelineCall"],
        "accuracy": ["AccuracyReport", "check"],
        "builder": ["GraphBuilder"],
        "context": ["Context"],
        "device": ["Device", "DeviceInfo"],
        "embed": ["Embedder", "open_embedder"],
        "generate": ["Generator", "Reply", "Sampler", "Session", "open_generator"],
        "graph": ["Graph", "Outputs"],
        "memory": ["SharedArray"],
        "options": [],
        "transcribe": ["Segment", "Transcriber", "Transcript", "open_transcriber"],
    }

    def __getattr__(name):
        for home, names in _LATER.items():
            if name == home or name in names:
                module = importlib.import_module(f".{home}", __name__)
                return globals().setdefault(name, module if name == home else getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__, *(home for home in _LATER if "." not in home)})


__all__ = [
    "AbortedError",
    "AccuracyReport",
    "AccuracyWarning",
    "Backend",
    "BackendInfo",
    "BackendNotFoundError",
    "CancelToken",
    "Capabilities",
    "ClosedError",
    "Context",
    "Device",
    "DeviceFullError",
    "DeviceInfo",
    "DeviceLostError",
    "Embedder",
    "ExecutionError",
    "Generator",
    "Graph",
    "GraphBuilder",
    "GraphError",
    "GraphInfo",
    "InputError",
    "ModelError",
    "ModelInfo",
    "ModelSource",
    "ModelStatistics",
    "Outputs",
    "Part",
    "PerformanceMode",
    "Priority",
    "ProfileLevel",
    "QnnError",
    "Quantization",
    "Reply",
    "Sampler",
    "Segment",
    "Session",
    "SharedArray",
    "Statistics",
    "TensorInfo",
    "TimedOutError",
    "Timeline",
    "TimelineCall",
    "Transcriber",
    "Transcript",
    "UnsupportedError",
    "check",
    "inspect",
    "open_embedder",
    "open_generator",
    "open_graph",
    "open_transcriber",
    "patch_onnxruntime",
]
