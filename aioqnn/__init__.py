"""The asyncio runtime for Qualcomm's NPU.

async with aioqnn.open_graph("model.onnx") as graph:
    outputs = await graph.execute({"image": image})
"""

from ._runtime.records import BackendInfo, Capabilities, Statistics
from ._shortcut import open_graph
from .backend import Backend
from .context import Context
from .errors import (
    AbortedError,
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
from .formats import inspect
from .graph import Graph, Outputs
from .signal import CancelToken
from .tensor import Quantization, TensorInfo

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "Backend",
    "BackendInfo",
    "BackendNotFoundError",
    "CancelToken",
    "Capabilities",
    "ClosedError",
    "Context",
    "DeviceLostError",
    "ExecutionError",
    "Graph",
    "GraphError",
    "InputError",
    "ModelError",
    "Outputs",
    "QnnError",
    "Quantization",
    "Statistics",
    "TensorInfo",
    "TimedOutError",
    "UnsupportedError",
    "inspect",
    "open_graph",
]
