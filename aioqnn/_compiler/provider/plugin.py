"""Loading the QNN provider, which is a plug-in of ONNX Runtime, in the child process."""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..._qnn import discovery
from ..._qnn.paths import narrow, spellable
from ...errors import BackendNotFoundError, UnsupportedError

PROVIDER = "QNNExecutionProvider"


class Plugin(NamedTuple):
    """ONNX Runtime with its QNN provider registered, which is a plug-in.

    `runtime` is the `onnxruntime` module. `ir_library` is the path of the IR backend, a QNN library
    that comes with the provider and writes a model as a DLC file.
    """

    runtime: Any
    ir_library: Path


def load_provider(label: str) -> Plugin:
    """Import ONNX Runtime and register its QNN provider, once for each process.

    Returns the `onnxruntime` module, with the path of the QNN library that writes DLC files. If
    loading fails, the error says that the model named `label` needs the provider, and what to
    install.
    """
    try:
        return _registered(provider_folder())
    except UnsupportedError:
        raise
    except Exception as error:
        raise BackendNotFoundError(
            f"{label} has to be compiled, and ONNX Runtime's QNN provider, which does that, cannot "
            f"be loaded: {error}. Run `pip install -U onnxruntime-qnn` (aioqnn's qnn extra), or "
            "load a model that `aioqnn compile` wrote on another machine."
        ) from None


def provider_folder() -> Path:
    """The folder of the onnxruntime-qnn wheel that holds the libraries for this machine.

    The wheel for x64 Windows has two such folders. Importing it would choose the one for x64
    machines even on a Snapdragon, where that provider cannot reach the NPU, so the wheel is never
    imported. Raises `ModuleNotFoundError` if it is not installed.
    """
    spec = importlib.util.find_spec("onnxruntime_qnn")
    if not (spec and spec.submodule_search_locations):
        raise ModuleNotFoundError("No module named 'onnxruntime_qnn'")
    wheel = Path(next(iter(spec.submodule_search_locations))).absolute()
    for_host = wheel / "libs" / discovery.host().removeprefix("win-")
    return for_host if for_host.is_dir() else wheel


@functools.cache
def _registered(folder: Path) -> Plugin:
    if discovery.host() == "linux-aarch64":
        # Or the provider lists no device unless it finds the NPU's driver.
        os.environ.setdefault("ORT_QNN_ENABLE_CPU_BACKEND", "1")
    name = "lib{}.so"
    if sys.platform == "win32":
        name = "{}.dll"
        os.add_dll_directory(str(folder))
        os.environ["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(0)  # QNN's own errors come at this level
    provider = folder / name.format("onnxruntime_providers_qnn")
    narrow(provider, "the onnxruntime-qnn package")  # refuses a path that has no spelling
    onnxruntime.register_execution_provider_library(PROVIDER, spellable(provider))
    return Plugin(onnxruntime, folder / name.format("QnnIr"))
