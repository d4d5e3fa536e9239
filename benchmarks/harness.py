"""What the benchmarks share. Every figure is a ratio between things measured in one run."""

import asyncio
import os
import re
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import aioqnn

DISPATCHERS = ("c", "python")

# Without these the emulator spends two thirds of its time getting memory from the kernel.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "268435456"}
_WHOLE = {"session.disable_cpu_ep_fallback": "1"}


def run(main: Callable[[Path], Coroutine[Any, Any, None]], *, settle_malloc: bool = True) -> None:
    """Run the coroutine `main`, which gets a temporary folder, with an empty compile cache.

    With `settle_malloc`, the process first restarts with settings that make glibc's malloc keep
    freed memory.
    """
    if settle_malloc and any(os.environ.get(name) != value for name, value in _MALLOC.items()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _MALLOC)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AIOQNN_CACHE_DIR"] = str(Path(scratch, "cache"))
        asyncio.run(main(Path(scratch)))


@asynccontextmanager
async def backend_on(
    dispatcher: str, *args: Any, **options: Any
) -> AsyncIterator["aioqnn.Backend"]:
    import aioqnn  # only here, since a process that times `ort_session` must not pay for it

    os.environ["AIOQNN_DISPATCH"] = dispatcher
    async with aioqnn.Backend(*args, **options) as backend:
        yield backend


def ort_session(
    model: Path,
    library: str | None = None,
    settings: Mapping[str, str] = _WHOLE,
    dims: Mapping[str, int] | None = None,
) -> Any:
    """The model on ONNX Runtime's QNN provider, with the same library and SoC as ours."""
    import onnxruntime
    import onnxruntime_qnn

    name = onnxruntime_qnn.get_ep_name()
    if not any(device.ep_name == name for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # or its idle pool spins against whatever is measured next
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    for key, size in (dims or {}).items():
        options.add_free_dimension_override_by_name(key, size)
    provider = {"backend_path": library or onnxruntime_qnn.get_qnn_htp_path(), "soc_model": "60"}
    options.add_provider_for_devices(devices, provider)
    return onnxruntime.InferenceSession(model, options)


@contextmanager
def busy_python() -> Iterator[None]:
    """Keep another thread running Python, and so competing for the GIL, during the block."""

    def spin() -> None:
        while running:
            pass

    running = True
    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()


def cpu_seconds() -> float:
    """The CPU time so far of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def kilobytes(field: str) -> int:
    """A figure for this process's memory on Linux: "VmRSS" now, or "VmHWM" at its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def report(what: str, figures: dict[str, float], target: str = "", digits: int = 2) -> None:
    shown = "  ".join(f"{name} {value:.{digits}f}" for name, value in figures.items())
    print(f"{what:<58} {shown}{f'   (target {target})' if target else ''}", flush=True)
