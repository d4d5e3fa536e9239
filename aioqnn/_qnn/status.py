"""QNN's status codes, and the errors that they become."""

from ..errors import (
    AbortedError,
    DeviceFullError,
    DeviceLostError,
    QnnError,
    TimedOutError,
    UnsupportedError,
)

NOT_SUPPORTED = 1000
OUT_OF_MEMORY = 1002
RESTARTED = 1007
FATAL = 1011
CANNOT_START = 4000
BACKEND_NOT_SUPPORTED = 4003
NO_SUCH_OP = 4005
SAVER_HAS_NO_ANSWER = 4950
BINARY_SUBOPTIMAL = 5011
INVALID_ARGUMENT = 6000
ABORTED = 6031
TIMED_OUT = 6033
ALREADY_REGISTERED = 8002
SIGNAL_IDLE = 9001
INVALID_DEVICE_CONFIG = 14001

#: The codes that describe the device or its driver at that moment, whatever the model is.
DEVICE_STATES = (1003, 1005, RESTARTED, 1010, FATAL, 5012, 5013, ABORTED, TIMED_OUT, 14002)

_SEE_LOG = "The backend's log usually says more: set the aioqnn.qnn logger to DEBUG"
# `doctor` is named in sentences of its own, which that command leaves out.
_REPORT = "This is a fault in aioqnn or the backend: report it. Add the output of `aioqnn doctor`"
_SKEL = (
    "Check that the Skel libraries of this SDK are in a folder on ADSP_LIBRARY_PATH (on "
    "DSP_LIBRARY_PATH, if that is set), and that this user may open the NPU. Run `aioqnn doctor`"
)
_DRIVER = "Check that this machine has the device and its driver. Run `aioqnn doctor`"
_REBUILD = "Compile the model again with this SDK, for this backend and SoC"
_OP = "Check the op's inputs, types and parameters against the backend's op definitions"
_CUSTOM_OPS = f"If the model has custom ops, give Backend(op_packages=...). {_SEE_LOG}"
_PACKAGE = "Check the op package's path and provider name, and that it was built for this SDK"

#: code: (its name without "QNN_", the cause, the remedy)
CODES: dict[int, tuple[str, str, str]] = {
    1000: ("COMMON_ERROR_NOT_SUPPORTED", "it does not offer this", "See backend.capabilities"),
    1002: (
        "COMMON_ERROR_MEM_ALLOC",
        "it ran out of memory, or could not place an op",
        "Close other models, or look in the log for an op's name",
    ),
    1003: ("COMMON_ERROR_SYSTEM", "the driver failed", _SKEL),
    1004: ("COMMON_ERROR_INVALID_ARGUMENT", "an argument was refused", _SEE_LOG),
    1005: (
        "COMMON_ERROR_OPERATION_NOT_PERMITTED",
        "this process is not allowed to",
        "Check the process's access to the NPU's device files",
    ),
    1006: ("COMMON_ERROR_PLATFORM_NOT_SUPPORTED", "this machine lacks its hardware", _DRIVER),
    1007: ("COMMON_ERROR_SYSTEM_COMMUNICATION", "the NPU restarted", "Load the model again"),
    1008: ("COMMON_ERROR_INCOMPATIBLE_BINARIES", "its libraries are of mixed versions", _SKEL),
    1009: ("COMMON_ERROR_LOADING_BINARIES", "it cannot load its other libraries", _SKEL),
    1010: ("COMMON_ERROR_RESOURCE_UNAVAILABLE", "the device is taken", "Try again later"),
    1011: (
        "COMMON_ERROR_SYSTEM_COMMUNICATION_FATAL",
        "the NPU failed and did not come back",
        "Restart the process, or else the machine",
    ),
    1100: (
        "COMMON_ERROR_GENERAL",
        "an op failed",
        "Check the inputs' values: an index out of range is the usual cause",
    ),
    3110: ("OP_PACKAGE_ERROR_VALIDATION_FAILURE", "the op is not valid as given", _OP),
    4000: ("BACKEND_ERROR_CANNOT_INITIALIZE", "its hardware or driver is missing", _DRIVER),
    4003: ("BACKEND_ERROR_NOT_SUPPORTED", "it does not offer this", "See backend.capabilities"),
    4004: ("BACKEND_ERROR_INVALID_ARGUMENT", "an argument was refused", _SEE_LOG),
    4005: ("BACKEND_ERROR_OP_PACKAGE_NOT_FOUND", "the op package was not found", _PACKAGE),
    4006: (
        "BACKEND_ERROR_OP_PACKAGE_IF_PROVIDER_NOT_FOUND",
        "the op package has no such provider function",
        _PACKAGE,
    ),
    4007: ("BACKEND_ERROR_OP_PACKAGE_REGISTRATION_FAILED", "the package was refused", _PACKAGE),
    4008: (
        "BACKEND_ERROR_OP_PACKAGE_UNSUPPORTED_VERSION",
        "the op package is of another version",
        _PACKAGE,
    ),
    4009: ("BACKEND_ERROR_OP_PACKAGE_DUPLICATE", "another package has these ops", "Give only one"),
    4010: ("BACKEND_ERROR_INCONSISTENT_CONFIG", "the options conflict", "Check options="),
    4012: ("BACKEND_ERROR_INVALID_CONFIG", "an option was refused", "Check options="),
    5000: ("CONTEXT_ERROR_INVALID_ARGUMENT", "the binary or an option was refused", _REBUILD),
    5002: ("CONTEXT_ERROR_INVALID_HANDLE", "the context is gone", _REPORT),
    5003: (
        "CONTEXT_ERROR_NOT_FINALIZED",
        "the context holds a graph that failed or was not finalized",
        "Compose the graphs in a new context",
    ),
    5004: ("CONTEXT_ERROR_BINARY_VERSION", "the binary is of another version", _REBUILD),
    5005: ("CONTEXT_ERROR_CREATE_FROM_BINARY", "the binary is not for it", _REBUILD),
    5006: ("CONTEXT_ERROR_GET_BINARY_SIZE_FAILED", "it cannot measure the binary", _SEE_LOG),
    5007: ("CONTEXT_ERROR_GET_BINARY_FAILED", "it cannot read or write the binary", _SEE_LOG),
    5008: ("CONTEXT_ERROR_BINARY_CONFIGURATION", "the binary is for other hardware", _REBUILD),
    5010: ("CONTEXT_ERROR_INVALID_CONFIG", "an option was refused", "Check options="),
    5011: ("CONTEXT_ERROR_BINARY_SUBOPTIMAL", "the binary is tuned for another chip", _REBUILD),
    5012: ("CONTEXT_ERROR_ABORTED", "the call was aborted", "Try again"),
    5013: ("CONTEXT_ERROR_TIMED_OUT", "the call timed out", "Allow more time"),
    6000: ("GRAPH_ERROR_INVALID_ARGUMENT", "an argument or option was refused", _CUSTOM_OPS),
    6001: ("GRAPH_ERROR_INVALID_HANDLE", "the graph is gone", _REPORT),
    6002: ("GRAPH_ERROR_GRAPH_DOES_NOT_EXIST", "there is no such graph", "Check its name"),
    6003: ("GRAPH_ERROR_INVALID_NAME", "the graph's name was refused", "Choose another"),
    6004: ("GRAPH_ERROR_INVALID_TENSOR", "a tensor does not match the graph", _CUSTOM_OPS),
    6005: ("GRAPH_ERROR_INVALID_OP_CONFIG", "the op is not valid as given", _OP),
    6006: ("GRAPH_ERROR_SET_PROFILE", "it cannot profile this call", 'Pass profile="off"'),
    6007: ("GRAPH_ERROR_UNCONNECTED_NODE", "a node comes before its input", "Reorder the nodes"),
    6020: ("GRAPH_ERROR_CREATE_FAILED", "the graph could not be made", _SEE_LOG),
    6021: ("GRAPH_ERROR_OPTIMIZATION_FAILED", "the graph could not be optimised", _SEE_LOG),
    6022: ("GRAPH_ERROR_FINALIZE_FAILED", "the graph could not be prepared", _CUSTOM_OPS),
    6023: ("GRAPH_ERROR_GRAPH_NOT_FINALIZED", "the graph is not finalized", _REPORT),
    6025: ("GRAPH_ERROR_EXECUTION_ASYNC_FIFO_FULL", "its queue is full", "Lower lanes="),
    6030: ("GRAPH_ERROR_SIGNAL_IN_USE", "the signal is in use", _REPORT),
    6031: ("GRAPH_ERROR_ABORTED", "the call was aborted", "Try again"),
    6032: ("GRAPH_ERROR_PROFILE_IN_USE", "the profile is in use", _REPORT),
    6033: ("GRAPH_ERROR_TIMED_OUT", "the call timed out", "Allow more time"),
    6035: ("GRAPH_ERROR_DISABLED", "the graph was not loaded", "Load it with the context"),
    7003: ("TENSOR_ERROR_ALREADY_EXISTS", "the tensor's name is taken", "Choose another"),
    7004: ("TENSOR_ERROR_INVALID_TENSOR_PARAM", "the tensor is not valid", _SEE_LOG),
    7005: ("TENSOR_ERROR_UNSUPPORTED_TENSOR_PARAM", "it has no such tensors", _SEE_LOG),
    8000: ("MEM_ERROR_INVALID_ARGUMENT", "the memory was refused", "Check its size"),
    8002: ("MEM_ERROR_ALREADY_REGISTERED", "the memory is registered", "Share one buffer"),
    8003: ("MEM_ERROR_MAPPING", "the device cannot map the memory", "Check the descriptor"),
    8005: ("MEM_ERROR_UNSUPPORTED_MEMTYPE", "it takes no such memory", "Use ordinary arrays"),
    9001: ("SIGNAL_ERROR_SIGNAL_IDLE", "no call holds the signal", _REPORT),
    14001: (
        "DEVICE_ERROR_INVALID_CONFIG",
        "the SoC was refused, or the NPU's libraries were not found",
        f"Check soc=. {_SKEL}",
    ),
    14002: ("DEVICE_ERROR_HARDWARE_UNAVAILABLE", "the hardware is not available", _SKEL),
    30001: ("SYSTEM_COMMON_ERROR_INVALID_ARGUMENT", "the file is not a whole binary", _REBUILD),
    30002: ("SYSTEM_CONTEXT_ERROR_OPERATION_FAILED", "the file cannot be read", _REBUILD),
    30010: (
        "SYSTEM_CONTEXT_ERROR_MALFORMED_BINARY",
        "the file is damaged or is not a context binary",
        "Download or compile it again",
    ),
}

_KINDS: dict[int, type[QnnError]] = {
    NOT_SUPPORTED: UnsupportedError,
    BACKEND_NOT_SUPPORTED: UnsupportedError,
    RESTARTED: DeviceLostError,
    FATAL: DeviceLostError,
    5012: AbortedError,
    ABORTED: AbortedError,
    5013: TimedOutError,
    TIMED_OUT: TimedOutError,
}


def code_of(status: int) -> int:
    """The QNN error code in a status, without the upper bits that the backend uses for itself."""
    return status & 0xFFFF or status


def error_for(status: int, *, who: str, doing: str, error: type[QnnError]) -> QnnError:
    """Make the exception for a QNN `status`, with the code's cause and a remedy in its message.

    The message starts "<who> could not <doing>". The exception is of the class `error`, unless the
    code has a class of its own, as a timeout and an NPU restart do.
    """
    code = code_of(status)
    if code == OUT_OF_MEMORY and error is DeviceFullError:
        message = (
            f"{who} could not {doing}: the NPU is full (QNN_{CODES[code][0]}, {code}). Close other "
            "models, in this program or another, and load it again. If it is alone there, it is "
            "too large: quantize it, or give smaller dims."
        )
    elif code in CODES:
        name, cause, remedy = CODES[code]
        message = f"{who} could not {doing}: {cause} (QNN_{name}, {code}). {remedy}."
    else:
        message = f"{who} could not {doing}: it gave QNN status {code}. {_SEE_LOG}."
    return _KINDS.get(code, error)(message, code=code)
