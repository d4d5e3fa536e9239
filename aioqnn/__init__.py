"""The asyncio runtime for Qualcomm's NPU.

async with aioqnn.open_graph("model.onnx") as graph:
    outputs = await graph.execute({"image": image})
"""

from typing import TYPE_CHECKING

from ._qnn.power import PerformanceMode
from ._runtime.choices import Priority, ProfileLevel
from ._runtime.info import BackendInfo, Capabilities, Statistics
from ._shortcut import open_graph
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
else:

    def __getattr__(name):
        # Most programs only load models, so composing is imported on first use.
        if name != "GraphBuilder":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .builder import GraphBuilder

        return GraphBuilder


__version__ = "0.1.0"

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
    "SharedArray",
    "Statistics",
    "TensorInfo",
    "TimedOutError",
    "UnsupportedError",
    "check",
    "inspect",
    "open_graph",
]
