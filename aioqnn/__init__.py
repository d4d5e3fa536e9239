"""The asyncio runtime for Qualcomm's NPU.

async with aioqnn.open_graph("model.onnx") as graph:
    outputs = await graph.execute({"image": image})
"""

import importlib
from typing import TYPE_CHECKING

from ._qnn.power import PerformanceMode
from ._runtime.choices import Priority, ProfileLevel
from ._runtime.info import BackendInfo, Capabilities, Statistics
from ._shortcut import open_graph
from ._version import __version__ as __version__
from .accuracy import AccuracyReport, check
from .backend import Backend
from .context import Context
from .device import Device, DeviceInfo
from .errors import (
    AbortedError,
    AccuracyWarning,
    BackendNotFoundError,
    ClosedError,
    DeviceLostError,
    ExecutionError,
    GraphError,
    InputError,
    ModelError,
    QnnError,
    TimedOutError,
    UnsupportedError,
)
from .formats import GraphInfo, ModelInfo, ModelSource, Part, inspect
from .graph import Graph, Outputs
from .memory import SharedArray
from .signal import CancelToken
from .tensor import Quantization, TensorInfo

if TYPE_CHECKING:
    from .builder import GraphBuilder
    from .generate import Generator, Sampler, Session, open_generator
else:
    # Most programs only load models, so composing and generating are imported on first use.
    _LATER = {"GraphBuilder": ".builder"} | dict.fromkeys(
        ("Generator", "Sampler", "Session", "open_generator"), ".generate"
    )

    def __getattr__(name):
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LATER[name], __name__), name)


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
    "DeviceInfo",
    "DeviceLostError",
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
    "Outputs",
    "Part",
    "PerformanceMode",
    "Priority",
    "ProfileLevel",
    "QnnError",
    "Quantization",
    "Sampler",
    "Session",
    "SharedArray",
    "Statistics",
    "TensorInfo",
    "TimedOutError",
    "UnsupportedError",
    "check",
    "inspect",
    "open_generator",
    "open_graph",
]
