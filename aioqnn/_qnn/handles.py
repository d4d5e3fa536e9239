"""Making and freeing QNN's handles. Every function here may block."""

from collections.abc import Sequence

import numpy as np

from ..errors import BackendNotFoundError, DeviceFullError, ExecutionError, GraphError, ModelError
from .abi import CData, ffi
from .config import Config, packed
from .library import Library
from .status import BINARY_SUBOPTIMAL, NOT_SUPPORTED, OUT_OF_MEMORY, code_of, error_for

_PROFILE_OPTRACE = 2
_SIGNAL_ABORT, _SIGNAL_TIMEOUT = 1, 2
_CONTEXT_PRIORITY, _CONTEXT_ENABLE_GRAPHS = 1, 5


def free(library: Library, kind: str, handle: CData) -> None:
    """Free a QNN handle, unless it is NULL.

    `kind` is "log", "backend", "device", "context", "profile" or "signal". A failure is ignored:
    the backend has logged it, and nothing can be done about it.
    """
    if handle:
        library.status(f"{kind}Free", handle, *([ffi.NULL] if kind == "context" else []))


def _optional(library: Library, function: str, *args: CData, doing: str) -> CData:
    """Create a handle by calling QNN's `function` with `args`. Returns NULL if it is unsupported.

    Any other failure raises an error that says the backend "could not <doing>".
    """
    handle = ffi.new("void **")
    status = library.status(function, *args, handle)
    if status and code_of(status) != NOT_SUPPORTED:
        raise error_for(status, who=library.who, doing=doing, error=BackendNotFoundError)
    return ffi.NULL if status else handle[0]


def create_log(library: Library, callback: CData, level: int) -> CData:
    return _optional(library, "logCreate", callback, level, doing="set up its log")


def create_backend(library: Library, log: CData | None, configs: Sequence[Config] = ()) -> CData:
    with packed(configs) as array:
        return library.create(
            "backendCreate", log or ffi.NULL, array, doing="start", error=BackendNotFoundError
        )


def create_device(library: Library, log: CData | None, configs: Sequence[Config] = ()) -> CData:
    with packed(configs) as array:
        return _optional(library, "deviceCreate", log or ffi.NULL, array, doing="open its device")


def create_context(
    library: Library, backend: CData, device: CData, configs: Sequence[Config] = ()
) -> CData:
    with packed(configs) as array:
        return library.create(
            "contextCreate", backend, device, array, doing="create a context", error=ModelError
        )


def context_from_binary(
    library: Library,
    backend: CData,
    device: CData,
    binary: bytes | memoryview,
    configs: Sequence[Config] = (),
    *,
    name: str = "the model",
    profile: CData | None = None,
    signal: CData | None = None,
) -> CData:
    """Load the context `binary` on the device, and return the new QNN context's handle.

    `backend` and `device` are handles from the backend's `library`, and `configs` are the context's
    settings. `profile` is a handle that records the load's times, and `signal` is one that can
    abort the load. A binary that is refused raises `ModelError`, or `DeviceFullError` if there is
    no room for it, and `name` names the model in the message.
    """
    handle = ffi.new("void **")
    with packed(configs) as array, ffi.from_buffer(binary) as data:
        arguments = [backend, device, array, data, len(data), handle, profile or ffi.NULL]
        if signal:
            status = library.status("contextCreateFromBinaryWithSignal", *arguments, signal)
        else:
            status = library.status("contextCreateFromBinary", *arguments)
    if status and not (code_of(status) == BINARY_SUBOPTIMAL and handle[0]):
        kind = DeviceFullError if code_of(status) == OUT_OF_MEMORY else ModelError
        raise error_for(status, who=library.who, doing=f"load {name}", error=kind)
    return handle[0]


def context_binary(library: Library, context: CData) -> memoryview:
    """Serialise a QNN context, and return the bytes of its context binary."""
    doing = "save the context"
    size = ffi.new("uint64_t *")
    library.call("contextGetBinarySize", context, size, doing=doing, error=ModelError)
    binary = np.zeros(size[0], np.uint8)  # a bytearray is zeroed under the GIL
    with ffi.from_buffer(binary) as data:
        arguments = context, data, len(binary), size
        library.call("contextGetBinary", *arguments, doing=doing, error=ModelError)
    return binary.data[: size[0]]


def context_priority(priority: int) -> Config:
    return Config(_CONTEXT_PRIORITY, priority)


def only_graphs(names: tuple[str, ...]) -> Config:
    """The context setting that loads only the graphs with these `names` from a context binary."""
    return Config(_CONTEXT_ENABLE_GRAPHS, names)


def retrieve_graph(library: Library, context: CData, name: str) -> CData:
    doing = f'find graph "{name}"'
    return library.create("graphRetrieve", context, name.encode(), doing=doing, error=ModelError)


def finalize_graph(
    library: Library,
    graph: CData,
    name: str = "the graph",
    *,
    profile: CData | None = None,
    signal: CData | None = None,
) -> None:
    arguments = graph, profile or ffi.NULL, signal or ffi.NULL
    library.call("graphFinalize", *arguments, doing=f"finalize {name}", error=GraphError)


def create_profile(library: Library, backend: CData, level: int, *, optrace: bool = False) -> CData:
    """Create a QNN profile handle, which records the times of the calls that it is passed to.

    `level` is QNN's number for how much to record: basic, or detailed with each op. Returns NULL if
    the backend does not support that. `optrace` turns on QNN's option of that name, which adds the
    NPU's own trace to the profile.
    """
    profile = _optional(library, "profileCreate", backend, level, doing="create a profile")
    if optrace and profile:
        with packed([Config(_PROFILE_OPTRACE, 1)]) as array:
            if status := library.status("profileSetConfig", profile, array):
                free(library, "profile", profile)
                doing = "turn on optrace"
                raise error_for(status, who=library.who, doing=doing, error=ExecutionError)
    return profile


def create_signal(library: Library, backend: CData, timeout: float | None = None) -> CData:
    """Create a QnnSignal handle, or return NULL if the backend refuses.

    Without a `timeout`, the signal aborts a call when it is triggered. With one, it ends the call
    after that many seconds.
    """
    config = Config(_SIGNAL_ABORT) if timeout is None else _timeout_config(timeout)
    handle = ffi.new("void **")
    with packed([config]) as array:
        return ffi.NULL if library.status("signalCreate", backend, array, handle) else handle[0]


def set_signal_timeout(library: Library, signal: CData, timeout: float) -> bool:
    """Set how many seconds a call may run under `signal`, and return whether the backend agreed.

    `signal` is a QnnSignal handle that was created with a timeout. The new `timeout` replaces it.
    """
    with packed([_timeout_config(timeout)]) as array:
        return library.status("signalSetConfig", signal, array) == 0


def _timeout_config(seconds: float) -> Config:
    return Config(_SIGNAL_TIMEOUT, max(int(min(seconds, 1e9) * 1e6), 0) + 1)  # 0 would mean never
